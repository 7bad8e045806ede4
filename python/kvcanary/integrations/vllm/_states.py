"""A hybrid model's recurrent states, and the blocks that each forward reads and writes."""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata

from kvcanary.engine._states import StateAccess, StateGroup
from kvcanary.engine._upload import upload

_KNOWN_KINDS = ("ShortConv", "MambaMixer2", "QwenGatedDeltaNetAttention")
"""Those that have run with the guard. Another kernel may keep something that we would take for damage."""


class StatePart(NamedTuple):
    """All that one of vLLM's groups keeps. Under speculation, its convolution or its temporal states."""

    number: int
    is_temporal: bool
    group: StateGroup


def states_obstacle(runner: Any, layers: Iterable[str]) -> str | None:
    """Each writes states where we do not see it."""
    config, modules = runner.vllm_config, runner.compilation_config.static_forward_context
    kinds = [type(modules[name]).__name__ for name in layers]
    found = {
        "states that the model keeps itself": type(runner.model_state).__name__ != "MambaHybridModelState",
        "this kind of speculation": config.speculative_config is not None
        and (runner.speculator is None or runner.adaptive_verification is not None),
        "a KV connector": config.kv_transfer_config is not None,
        "ReplaySSM": config.cache_config.use_replayssm or config.cache_config.use_kda_recoverssm,
        "micro-batches": config.parallel_config.use_ubatching,
    } | {kind: kind not in _KNOWN_KINDS for kind in kinds}
    return next((name for name, is_there in found.items() if is_there), None)


def read_states(runner: Any, layers: Mapping[int, Mapping[str, int]]) -> list[StatePart]:
    """`layers` has, by vLLM's number of each recurrent group, its layers' numbers."""
    modules = runner.compilation_config.static_forward_context
    views: dict[tuple[int, bool], dict[int, dict[str, Tensor]]] = {}
    for index, numbers in layers.items():
        for name, number in numbers.items():
            for nth, state in enumerate(modules[name].kv_cache):
                part = views.setdefault((index, nth > 0 and runner.speculator is not None), {})
                part.setdefault(number, {})[f"{name}.state{nth}"] = state
    return [StatePart(*key, StateGroup(part, reserved_blocks=(0,))) for key, part in views.items()]


class _Cells(NamedTuple):
    """Places in a flat block table."""

    live: list[int]
    previous: list[int]
    """Where each live state was, if any has just been copied."""
    checkpoints: list[int]


class StateTables:
    """With a prefix cache, the state after n tokens is in the column of token n - 1. Without, in the only one.

    With no drafts the host knows every length, so it finds the cells. A decode step launches nothing, but for a copy
    of those if they have changed.
    """

    def __init__(self, runner: Any, indices: Sequence[int]) -> None:
        groups = runner.kv_cache_config.kv_cache_groups
        tables = [runner.block_tables.input_block_tables[index] for index in indices]
        self._tables = [table.view(-1) for table in tables]
        shapes = [
            (table.shape[1], groups[index].block_size) for table, index in zip(tables, indices, strict=True)
        ]
        self._shapes = list(set(shapes))
        self._shape_of_group = list(map(self._shapes.index, shapes))
        self._layers = [groups[index].layer_names[0] for index in indices]
        self._caches_prefixes = runner.cache_config.enable_prefix_caching
        self._hash_block_size = runner.cache_config.hash_block_size
        self._cells: list[_Cells] = []
        self._by_cell: tuple[StateAccess, ...] = ()

    def describe(self, inputs: Any, metadata: Mapping[str, Any]) -> tuple[StateAccess, ...]:
        """`inputs` is the runner's InputBatch, and `metadata` what the kernels are told, by layer."""
        before, counts = inputs.num_computed_tokens_np.tolist(), inputs.num_scheduled_tokens.tolist()
        after = list(map(operator.add, before, counts))
        cells = [self._find_cells(before, after, *shape) for shape in self._shapes]
        if cells != self._cells:
            self._cells, self._by_cell = cells, self._upload(cells)
        if not inputs.has_prefill:
            return self._by_cell
        ends = list(itertools.accumulate(counts))
        lengths, firsts, ends_ = upload([before, [0, *ends[:-1]], ends], self._tables[0].device)
        accesses = []
        for access, table, layer in zip(self._by_cell, self._tables, self._layers, strict=True):
            live, previous, checkpoints = (
                None if each is None else table.take(each)
                for each in (access.reads, access.copied_from, access.checkpoints)
            )
            assert live is not None
            writes = live.new_full((inputs.num_tokens,), -1).index_copy_(0, ends_ - 1, live)
            if (inner := mark_inner_checkpoints(writes, firsts, metadata[layer])) is not None:
                checkpoints = inner if checkpoints is None else torch.cat([checkpoints, inner])
            accesses.append(StateAccess(live.where(lengths > 0, -1), previous, writes, checkpoints))
        return tuple(accesses)

    def _find_cells(self, before: list[int], after: list[int], width: int, block_size: int) -> _Cells:
        rows = range(0, len(before) * width, width)
        if not self._caches_prefixes:
            return _Cells(list(rows), [], [])
        live = [row + (end - 1) // block_size for row, end in zip(rows, after, strict=True)]
        previous = [
            row + (start - 1) // block_size if start else cell
            for row, start, cell in zip(rows, before, live, strict=True)
        ]
        checkpoints = [
            cell for cell, end in zip(live, after, strict=True) if end % self._hash_block_size == 0
        ]
        return _Cells(live, [] if previous == live else previous, checkpoints)

    def _upload(self, cells: Sequence[_Cells]) -> tuple[StateAccess, ...]:
        parts = upload([part for each in cells for part in each], self._tables[0].device)
        accesses = []
        for table, shape in zip(self._tables, self._shape_of_group, strict=True):
            live, previous, checkpoints = parts[3 * shape : 3 * shape + 3]
            accesses.append(
                StateAccess(
                    live,
                    previous if cells[shape].previous else None,
                    live,
                    checkpoints if cells[shape].checkpoints else None,
                    table=table,
                )
            )
        return tuple(accesses)


def mark_inner_checkpoints(writes: Tensor, firsts: Tensor, metadata: Any) -> Tensor | None:
    """The kernel also keeps the state from the middle of some prompts. `firsts` is each request's first token.

    Enters those blocks in `writes`, and returns them.
    """
    for inner in vars(metadata).values():
        if isinstance(inner, MambaPrefillCheckpointMetadata):
            offsets = inner.checkpoint_offsets  # 0 is none
            blocks: Tensor = inner.state_indices.to(writes.dtype).where(offsets > 0, -1)
            tokens = firsts[inner.request_rows] + (offsets - 1).clamp(min=0)
            writes.scatter_reduce_(0, tokens.long(), blocks, "amax")
            return blocks
    return None
