"""A hybrid model's recurrent states, and the blocks that each forward reads and writes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata

from kvcanary.engine._states import StateAccess, StateGroup, StateStep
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


class StateTables:
    """With a prefix cache, the state after n tokens is in the column of token n - 1. Without, in the only one.

    With no drafts the host knows every length, so it finds the cells, and a decode step launches one lookup a group.
    """

    def __init__(self, runner: Any, indices: Sequence[int]) -> None:
        groups = runner.kv_cache_config.kv_cache_groups
        self._tables = [runner.block_tables.input_block_tables[index] for index in indices]
        self._shapes = [
            (table.shape[1], groups[index].block_size)
            for table, index in zip(self._tables, indices, strict=True)
        ]
        self._layers = [groups[index].layer_names[0] for index in indices]
        self._caches_prefixes = runner.cache_config.enable_prefix_caching
        self._hash_block_size = runner.cache_config.hash_block_size
        self._uploaded: list[tuple[bytes, Tensor] | None] = [None] * len(indices)

    def describe(self, inputs: Any) -> Iterator[StateAccess]:
        """`inputs` is the runner's InputBatch."""
        before, counts = inputs.num_computed_tokens_np, inputs.num_scheduled_tokens
        cells = {shape: self._cells(before, before + counts, *shape) for shape in set(self._shapes)}
        for nth, (table, shape) in enumerate(zip(self._tables, self._shapes, strict=True)):
            flat, sizes = cells[shape]
            if (kept := self._uploaded[nth]) is None or kept[0] != flat.tobytes():
                kept = self._uploaded[nth] = flat.tobytes(), upload([flat], table.device)[0]
            live, previous, checkpoints = table.take(kept[1]).split_with_sizes(sizes)
            reads = writes = live
            if inputs.has_prefill:
                lengths, ends = upload([before, np.cumsum(counts) - 1], table.device)
                reads = live.where(lengths > 0, -1)
                writes = live.new_full((inputs.num_tokens,), -1).index_copy_(0, ends, live)
            yield StateAccess(reads, previous if sizes[1] else None, writes, checkpoints)

    def with_inner_checkpoints(self, step: StateStep, metadata: Mapping[str, Any]) -> list[StateAccess]:
        """The kernel also keeps the state from the middle of some prompts. `metadata` is what it is told, by layer."""
        assert step.batch.query_starts is not None
        accesses = []
        for access, layer in zip(step.accesses, self._layers, strict=True):
            for inner in vars(metadata[layer]).values():
                if isinstance(inner, MambaPrefillCheckpointMetadata):
                    offsets = inner.checkpoint_offsets  # 0 is none
                    blocks = inner.state_indices.to(access.writes.dtype).where(offsets > 0, -1)
                    tokens = step.batch.query_starts.long()[inner.request_rows] + (offsets - 1).clamp(min=0)
                    access.writes.scatter_reduce_(0, tokens, blocks, "amax")
                    access = access._replace(checkpoints=torch.cat([access.checkpoints, blocks]))
            accesses.append(access)
        return accesses

    def _cells(self, before: Any, after: Any, width: int, block_size: int) -> tuple[Any, list[int]]:
        """The live states, where they were if any has just been copied, and the checkpoints, with their counts."""
        rows = np.arange(0, len(before) * width, width)
        if not self._caches_prefixes:
            return rows, [len(rows), 0, 0]
        live = rows + (after - 1) // block_size
        previous = np.where(before > 0, rows + (before - 1) // block_size, live)
        parts = [
            live,
            previous if (previous != live).any() else live[:0],
            live[after % self._hash_block_size == 0],
        ]
        return np.concatenate(parts), list(map(len, parts))
