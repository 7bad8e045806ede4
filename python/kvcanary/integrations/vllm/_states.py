"""A hybrid model's recurrent states, and the blocks that each forward reads and writes."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata

from kvcanary.engine._states import StateAccess, StateGroup
from kvcanary.engine._upload import upload

_KNOWN_KINDS = ("SHORT_CONV",)
"""Those that have run with the guard. Another kernel may keep something that we would take for damage."""


def _are_followed(runner: Any, groups: Sequence[Any]) -> bool:
    """Drafts, replays, connectors and a model's own bookkeeping all write states where we do not see it."""
    config = runner.vllm_config
    return (
        type(runner.model_state).__name__ == "MambaHybridModelState"
        and config.speculative_config is None
        and config.kv_transfer_config is None
        and not (config.cache_config.use_replayssm or config.cache_config.use_kda_recoverssm)
        and not config.parallel_config.use_ubatching
        and all(
            spec.mamba_type.name in _KNOWN_KINDS for group in groups for spec in group.kv_cache_specs.values()
        )
    )


def read_states(runner: Any, layers: Mapping[int, Mapping[str, int]]) -> dict[int, StateGroup]:
    """`layers` has, by vLLM's number of each recurrent group, its layers' numbers. Empty if we cannot follow them."""
    groups = runner.kv_cache_config.kv_cache_groups
    if not layers or not _are_followed(runner, [groups[index] for index in layers]):
        return {}
    modules = runner.compilation_config.static_forward_context
    found = {}
    for index, numbers in layers.items():
        views: dict[int, dict[str, Tensor]] = {}
        for name, number in numbers.items():
            for nth, state in enumerate(modules[name].kv_cache):
                views.setdefault(number, {})[f"{name}.state{nth}"] = state
        found[index] = StateGroup(views, reserved_blocks=(0,))
    return found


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
            by_block = StateAccess(live.where(lengths > 0, -1), previous, writes, checkpoints)
            accesses.append(_with_inner_checkpoints(by_block, firsts, metadata[layer]))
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


def _with_inner_checkpoints(access: StateAccess, firsts: Tensor, metadata: Any) -> StateAccess:
    """The kernel also keeps the state from the middle of some prompts. `firsts` is each request's first token."""
    for inner in vars(metadata).values():
        if isinstance(inner, MambaPrefillCheckpointMetadata):
            offsets = inner.checkpoint_offsets  # 0 is none
            blocks = inner.state_indices.to(access.writes.dtype).where(offsets > 0, -1)
            tokens = firsts[inner.request_rows] + (offsets - 1).clamp(min=0)
            access.writes.scatter_reduce_(0, tokens, blocks, "amax")
            if access.checkpoints is not None:
                blocks = torch.cat([access.checkpoints, blocks])
            access = access._replace(checkpoints=blocks)
    return access
