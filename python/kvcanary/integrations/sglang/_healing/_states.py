"""A hybrid model's recurrent states, and whether we can follow them."""

from typing import Any

from sglang.srt.kernel_plugins.nvidia.binding import built_megakernel
from sglang.srt.mem_cache.memory_pool import MambaPool
from sglang.srt.runtime_context import get_exec, get_spec

from kvcanary._text import spans
from kvcanary.engine._states import StateGroup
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
