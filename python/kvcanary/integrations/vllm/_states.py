"""A hybrid model's recurrent states, and the blocks that each forward reads and writes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata

from kvcanary.engine._states import StateAccess, StateGroup
from kvcanary.guard._batch import Batch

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
    """With a prefix cache, the state after n tokens is in the column of token n - 1. Without, in the only one."""

    def __init__(self, runner: Any, indices: Sequence[int]) -> None:
        groups = runner.kv_cache_config.kv_cache_groups
        self._groups = [
            (
                runner.block_tables.input_block_tables[index],
                groups[index].block_size,
                groups[index].layer_names[0],
            )
            for index in indices
        ]
        self._caches_prefixes = runner.cache_config.enable_prefix_caching
        self._hash_block_size = runner.cache_config.hash_block_size

    def describe(self, batch: Batch, metadata: Mapping[str, Any]) -> list[StateAccess]:
        """`metadata` is what the layers' kernels are told, by layer."""
        assert batch.query_starts is not None
        assert batch.tokens is not None
        starts, before = batch.query_starts.long(), batch.prefix_lens.long()
        after, has_state = before + starts.diff(), before > 0
        accesses = []
        for table, size, layer in self._groups:
            if self._caches_prefixes:
                columns = (torch.stack([before, after], 1) - 1).clamp(min=0) // size
                previous, live = table[: len(before)].gather(1, columns).unbind(1)
                copied_from = previous.where(has_state & (columns[:, 0] != columns[:, 1]), -1)
                checkpoints = live.where(after % self._hash_block_size == 0, -1)
            else:
                live = table[: len(before), 0]
                copied_from, checkpoints = None, live[:0]
            writes = live.new_full((len(batch.tokens),), -1)
            writes[starts[1:] - 1] = live
            for inner in vars(metadata[layer]).values():
                # The kernel also keeps the state from the middle of some prompts. An offset of 0 is none.
                if isinstance(inner, MambaPrefillCheckpointMetadata):
                    offsets = inner.checkpoint_offsets
                    blocks = inner.state_indices.to(writes.dtype).where(offsets > 0, -1)
                    tokens = starts[inner.request_rows] + (offsets - 1).clamp(min=0)
                    writes.scatter_reduce_(0, tokens, blocks, "amax")
                    checkpoints = torch.cat([checkpoints, blocks])
            accesses.append(StateAccess(live.where(has_state, -1), copied_from, writes, checkpoints))
        return accesses
