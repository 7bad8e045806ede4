"""Recurrent states under speculation, where only the device knows how many drafts each request has kept.

A forward leaves the temporal state after its i-th token i columns past the running block. The running block has one
convolution state for all of them, which the next forward reads at an offset. So states are recorded after sampling,
as those of the token that the next forward is told to go on from.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvcanary.engine._states import StateAccess
from kvcanary.integrations.vllm._states import StatePart, mark_inner_checkpoints


class _Step(NamedTuple):
    inputs: Any
    before: Tensor
    running: Tensor
    """[R]: the running block's column."""
    tables: Tensor
    """[groups, R, columns]"""
    metadata: Mapping[str, Any]


def _blocks(tables: Tensor, *columns: Tensor) -> Tensor:
    """[columns, groups, R]"""
    index = torch.stack(columns, 1).long().clamp_(0, tables.shape[2] - 1)
    return tables.gather(2, index.expand(len(tables), -1, -1)).permute(2, 0, 1).contiguous()


class DraftedStates:
    def __init__(self, runner: Any, parts: Sequence[StatePart]) -> None:
        numbers = sorted({part.number for part in parts})
        groups, state = runner.kv_cache_config.kv_cache_groups, runner.model_state
        self._parts = [(int(part.is_temporal), numbers.index(part.number)) for part in parts]
        self._tables = [runner.block_tables.input_block_tables[number] for number in numbers]
        self._layers = [groups[number].layer_names[0] for number in numbers]
        self._lengths, self._kept = runner.req_states.num_computed_tokens.gpu, state.num_accepted_tokens_gpu
        self._moves = None
        """With a prefix cache: the running column, the last step's, and the drafts that it has kept there."""
        if runner.cache_config.enable_prefix_caching:
            self._moves = state._mamba_state_idx_gpu, state._mamba_src_col_gpu, state._mamba_src_off_gpu
        self._block_size, self._hash_block_size = (
            groups[numbers[0]].block_size,
            runner.cache_config.hash_block_size,
        )
        self._step: _Step | None = None

    def describe(self, inputs: Any, metadata: Mapping[str, Any]) -> tuple[StateAccess, ...]:
        """What they read. `commit` gives what they write."""
        rows, count = inputs.idx_mapping, inputs.num_reqs
        tables = torch.stack([table[:count] for table in self._tables])
        before, drafts = self._lengths[rows], self._kept[rows] - 1
        if self._moves is None:
            running, sources = torch.zeros_like(before), None
            reads = _blocks(tables, running, drafts)
        else:
            running, last, last_drafts = (each[rows] for each in self._moves)
            has_moved = last != running
            # A convolution state that is shifted as it moves has other bytes, so it is checked where it was.
            convolution = last.where(has_moved & (last_drafts > 0), running)
            reads, sources = _blocks(tables, convolution, running + drafts, last, last + last_drafts).chunk(2)
        reads = reads.where(before > 0, -1)
        self._step = _Step(inputs, before, running, tables, metadata)
        return tuple(
            StateAccess(reads[place], None if sources is None else sources[place], None)
            for place in self._parts
        )

    def commit(self) -> tuple[StateAccess, ...]:
        """Once the runner has counted the tokens that each request keeps, and copied states at the ends of blocks."""
        assert self._step is not None
        (inputs, before, running, tables, metadata), self._step = self._step, None
        rows, count, size = inputs.idx_mapping, inputs.num_reqs, self._block_size
        starts, drafts = inputs.query_start_loc[: count + 1], self._kept[rows] - 1
        firsts, lasts = starts[:-1], starts[1:] - 1
        certain = lasts + 1 - inputs.cu_num_logits[: count + 1].diff()  # its last token that is no draft
        tokens, after = certain + drafts, self._lengths[rows]
        whole = after // size
        blocks = _blocks(tables, running, running + drafts, whole - 1)
        live, full = blocks[:2], blocks[2]
        # The live convolution states, the live temporal ones, and checkpoints elsewhere.
        writes = tables.new_full((3, len(tables), inputs.num_tokens), -1)
        if self._moves is None:
            writes[:2].index_copy_(2, tokens.clamp(firsts, lasts).long(), live)
            return tuple(StateAccess(live[place], None, writes[place]) for place in self._parts)
        boundary = firsts + whole * size - before - 1
        # A state that ends the running block is moved to its start, and `_kept` is 1 again.
        is_in_place = whole == running + 1
        is_copied = (boundary >= certain) & ~is_in_place
        writes[:2].index_copy_(2, boundary.where(is_in_place, tokens).clamp(firsts, lasts).long(), live)
        writes[2].index_copy_(1, boundary.clamp(firsts, lasts).long(), full.where(is_copied, -1))
        may_be_cached = (after % self._hash_block_size == 0) & (drafts == 0)
        checkpoints = list(full.where(is_copied, live[0].where(may_be_cached, -1)))
        for nth, layer in enumerate(self._layers if inputs.has_prefill else ()):
            if (inner := mark_inner_checkpoints(writes[2, nth], firsts, metadata[layer])) is not None:
                checkpoints[nth] = torch.cat([checkpoints[nth], inner])
        return tuple(
            StateAccess(live[part, nth], None, writes[part, nth], checkpoints[nth], writes[2, nth])
            for part, nth in self._parts
        )
