"""A hybrid model's recurrent states, and the slots that each forward reads and writes.

A request has one live slot. The tree's checkpoints are slots of the same pool, and a hit copies one into the live slot.
With SGLang's extra buffer a forward fills a spare slot of the request, which is then given to the tree. Without, the
scheduler copies the live slot for the tree, or gives it away at the request's end.
"""

from typing import Any

import torch
from sglang.srt.kernel_plugins.nvidia.binding import built_megakernel
from sglang.srt.mem_cache.memory_pool import MambaPool
from sglang.srt.runtime_context import get_exec, get_spec

from kvcanary._text import spans
from kvcanary.engine._states import RankStates, StateAccess, StateGroup
from kvcanary.guard._batch import Batch
from kvcanary.integrations.sglang._healing._batches import frozen
from kvcanary.integrations.sglang._healing._caches import KNOWN_DRAFTERS

STATES = 3
"""The `pool` of a Block that is a state's slot."""
_KNOWN_BACKENDS = ("Mamba2AttnBackend", "GDNAttnBackend", "ShortConvAttnBackend")
"""Those that have run with the guard. Another kernel may keep something that we would take for damage."""


def _sees_commits(scheduler: Any, backend: str) -> bool:
    """Whether the accepted draft's state is always kept by a call to the one attention backend."""
    return (
        backend != "ShortConvAttnBackend"
        and type(scheduler.draft_worker).__name__ in (*KNOWN_DRAFTERS, "NGRAMWorker")
        and getattr(scheduler.draft_worker, "_post_verify_graphs", None) is None
        and not get_spec().speculative_adaptive
        and built_megakernel(scheduler.tp_worker.model_runner.model) is None
    )


def _obstacle(scheduler: Any) -> str | None:
    """Each writes states where we do not see it."""
    storage, options = scheduler.req_to_token_pool.state, get_exec().mamba
    backend = scheduler.tp_worker.model_runner.attn_backend
    kind = type(getattr(backend, "linear_attn_backend", backend)).__name__
    found = {
        "this kind of speculation": not (
            scheduler.spec_algorithm.is_none() or _sees_commits(scheduler, kind)
        ),
        "int8 checkpoints": storage.ckpt_pool is not None,
        "multi-item scoring": get_exec().features.enable_mis,
        "ReplaySSM": options.enable_linear_replayssm or options.enable_linear_replayssm_spec,
        "states that the model keeps itself": storage.own_state is not None or storage.pool._slot_siblings,
        type(storage.pool).__name__: type(storage.pool) is not MambaPool,
        kind: kind not in _KNOWN_BACKENDS,
    }
    return next((name for name, is_there in found.items() if is_there), None)


def read_states(scheduler: Any) -> tuple[list[StateGroup], list[str]]:
    """One group or none, and what is not guarded."""
    if not scheduler.is_hybrid_ssm:
        return [], []
    storage = scheduler.req_to_token_pool.state
    if obstacle := _obstacle(scheduler):
        return [], [f"the recurrent state of layers {spans(sorted(storage.layer_map))}, with {obstacle}"]
    layers = {}
    for layer, index in storage.layer_map.items():
        state = storage.pool.mamba2_layer_cache(index)  # as the layer's kernels get it
        views = {f"conv{nth}": view for nth, view in enumerate(state.conv)} | {"temporal": state.temporal}
        layers[layer] = {f"layers.{layer}.{name}": view for name, view in views.items() if view.numel()}
    return [StateGroup(layers, reserved_blocks=(0,), pool=STATES)], []


class StateTable:
    def __init__(self, scheduler: Any) -> None:
        self._live_slots = scheduler.req_to_token_pool.req_index_to_mamba_index_mapping
        self._drafts: tuple[Batch, torch.Tensor] | None = None
        """The batch and live slots of a forward that verifies drafts, which leaves its states in scratch memory."""

    @property
    def awaits_commit(self) -> bool:
        return self._drafts is not None

    def describe(self, scheduled: Any, inputs: Any, batch: Batch) -> StateAccess:
        """Of a ScheduleBatch and its ForwardBatch. A decode step that takes no checkpoint launches one lookup.

        SGLang zeroes a new request's slot, since some kernels read it. So that is a read too, and is checked.
        """
        live = self._live_slots.index_select(0, inputs.req_pool_indices)
        takes, spare = inputs.mamba_track_mask, inputs.mamba_track_indices
        if inputs.forward_mode.is_decode():
            if takes is None or not any(scheduled.mamba_track_mask_cpu):
                return StateAccess(live, None, live)
            return StateAccess(live, None, live, live.where(takes, -1), copied_to=spare)
        assert batch.query_starts is not None
        assert batch.tokens is not None
        if inputs.forward_mode.is_target_verify():
            self._drafts = frozen(batch), live
            return StateAccess(live, None, live.new_full(batch.tokens.shape, -1))
        firsts, lasts = batch.query_starts[:-1], batch.query_starts[1:] - 1
        writes = live.new_full((len(batch.tokens),), -1).index_copy_(0, lasts, live)
        if takes is None or not any(inputs.mamba_prefill_track_mask_cpu):
            return StateAccess(live, None, writes)
        checkpoints = spare.where(takes, -1)
        tokens = torch.clamp(firsts + inputs.mamba_track_aligned_lens() - 1, firsts, lasts)
        also_writes = checkpoints.new_full(writes.shape, -1).index_copy_(0, tokens, checkpoints)
        return StateAccess(live, None, writes, checkpoints, also_writes=also_writes)

    def commit(
        self,
        states: RankStates,
        accepted: torch.Tensor,
        spare: torch.Tensor | None,
        tracked: torch.Tensor | None,
    ) -> None:
        """A live slot now has the state after the `accepted` draft, and a `spare` one that after the `tracked`."""
        assert self._drafts is not None
        (batch, live), self._drafts = self._drafts, None
        assert batch.tokens is not None
        drafts = torch.arange(len(batch.tokens) // len(live), device=live.device)
        states.record(STATES, batch, live[:, None].where(drafts == accepted[:, None], -1).flatten())
        if spare is not None and tracked is not None:
            states.record(STATES, batch, spare[:, None].where(drafts == tracked[:, None], -1).flatten())
            states.checkpoint(STATES, spare.where(tracked >= 0, -1))
