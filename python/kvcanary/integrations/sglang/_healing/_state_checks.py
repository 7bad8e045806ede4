"""The slots of recurrent state that each forward reads and writes, and their copies between forwards.

A request has one live slot. The tree's checkpoints are slots of the same pool, and a hit copies one into the live slot.
With SGLang's extra buffer a forward fills a spare slot of the request, which is then given to the tree. Without, the
scheduler copies the live slot for the tree, or gives it away at the request's end.
"""

from collections.abc import Mapping
from typing import Any

import torch

from kvcanary.engine._check import Check
from kvcanary.engine._states import RankStates, StateAccess
from kvcanary.guard._batch import Batch
from kvcanary.integrations.sglang._healing._states import STATES
from kvcanary.integrations.sglang._healing._streams import Streams, kept


class StateChecks:
    def __init__(self, scheduler: Any, states: RankStates, streams: Streams) -> None:
        self._states, self._streams = states, streams
        self._live_slots = scheduler.req_to_token_pool.req_index_to_mamba_index_mapping
        self._open: Check | None = None
        self._unverified: StateAccess | None = None
        self._drafts: tuple[Batch, torch.Tensor] | None = None
        """The batch and live slots of a forward that verifies drafts, which leaves its states in scratch memory."""

    def begin(self, check: Check | None, scheduled: Any, inputs: Any, batch: Batch) -> None:
        self._open, self._unverified = check, self._describe(scheduled, inputs, batch)
        if inputs.forward_mode.is_decode() or inputs.forward_mode.is_target_verify():
            self.verify()

    def verify(self) -> None:
        """Once they are in place: a prefill's forward begins by zeroing some, and by copying checkpoints to others."""
        if self._unverified is not None and self._open is not None:
            self._open.verify_states((self._unverified,))
            self._unverified = None

    def end(self) -> None:
        if self._unverified is not None:
            raise RuntimeError("a prefill has run without the call that puts its recurrent states in place")
        self._open = None

    def commit(self, told: Mapping[str, Any]) -> None:
        """A live slot now has the state after the accepted draft, and a spare one that after the tracked one."""
        assert self._drafts is not None
        (batch, live), self._drafts = self._drafts, None
        assert batch.tokens is not None
        drafts = torch.arange(len(batch.tokens) // len(live), device=live.device)

        def record(slots: torch.Tensor, chosen: torch.Tensor) -> None:
            self._states.record(STATES, batch, slots[:, None].where(drafts == chosen[:, None], -1).flatten())

        record(live, told["last_correct_step_indices"])
        spare, tracked = told["mamba_track_indices"], told["mamba_steps_to_track"]
        if spare is not None and tracked is not None:
            record(spare, tracked)
            self._states.checkpoint(STATES, spare.where(tracked >= 0, -1))

    def end_drafting(self) -> None:
        if self._drafts is not None:
            raise RuntimeError("drafts were verified without the call that keeps the accepted ones' states")

    def keep(self, slots: torch.Tensor) -> None:
        """Between forwards, as the tree takes these states or copies of them."""
        with self._streams.in_turn():
            self._states.checkpoint(STATES, kept(slots))

    def follow_copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        if self._open is not None:  # from a checkpoint, as a forward begins
            self._states.copy(STATES, kept(source), kept(target))
            return
        self.keep(source)
        with self._streams.in_turn():
            self._states.copy(STATES, source, kept(target))

    def _describe(self, scheduled: Any, inputs: Any, batch: Batch) -> StateAccess:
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
            self._drafts = batch, live
            return StateAccess(live, None, None)
        firsts, lasts = batch.query_starts[:-1], batch.query_starts[1:] - 1
        writes = live.new_full((len(batch.tokens),), -1).index_copy_(0, lasts, live)
        if takes is None or not any(inputs.mamba_prefill_track_mask_cpu):
            return StateAccess(live, None, writes)
        checkpoints = spare.where(takes, -1)
        tokens = torch.clamp(firsts + inputs.mamba_track_aligned_lens() - 1, firsts, lasts)
        also_writes = checkpoints.new_full(writes.shape, -1).index_copy_(0, tokens, checkpoints)
        return StateAccess(live, None, writes, checkpoints, also_writes=also_writes)
