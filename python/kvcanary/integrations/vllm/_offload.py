"""Follows vLLM's CPU offloading by the place that each block gets on the host.

A block's hash would not do: what a tier has under it may be another computation of the same tokens.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.core.kv_cache_utils import get_group_id

from kvcanary.integrations.vllm._wire import Move, Moves

_NO_GROUP = -1


class Copy(NamedTuple):
    group: int
    """vLLM's number, or _NO_GROUP."""
    block: int
    place: int


class Copies(NamedTuple):
    """Those that one step starts."""

    stores_before: list[Copy]
    """Their blocks get new owners in this very step."""
    stores_after: list[Copy]
    loads: list[Copy]


class Tier(NamedTuple):
    places: int
    read: Callable[[Any], Copies]
    """Takes the connector's metadata for a step."""


def chunked_tier(connector: Any, _: Any) -> Tier | None:
    """OffloadingConnector. Its other specs fill the host from elsewhere, and so may ranks that share a copy."""
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import build_offloading_config

    config = build_offloading_config(connector._vllm_config, connector._kv_cache_config)
    if config.extra_config.get("spec_name", "CPUOffloadingSpec") != "CPUOffloadingSpec":
        return None
    if config.parallel.world_size > 1 and (config.replicated_layout or config.canonical_layout):
        return None
    half = connector.connector_scheduler
    groups, per_chunk = (
        [each.group_idx for each in half.config.kv_group_configs],
        half.config.blocks_per_chunk,
    )

    def copies(device: Any, host: Any) -> Iterator[Copy]:
        blocks, chunks = iter(device.block_ids.tolist()), iter(host.block_ids.tolist())
        for group, count, first in zip(groups, device.group_sizes, device.block_indices, strict=True):
            for number in range(first, first + count):
                if number == first or number % per_chunk == 0:
                    chunk = next(chunks)
                yield Copy(group, next(blocks), chunk * per_chunk + number % per_chunk)

    def read(metadata: Any) -> Copies:
        found = Copies([], [], [])
        for number, job in metadata.store_jobs.items():
            stores = found.stores_before if number in (metadata.jobs_to_flush or ()) else found.stores_after
            stores.extend(copies(job.src_spec, job.dst_spec))
        for job in metadata.load_jobs.values():
            found.loads.extend(copies(job.dst_spec, job.src_spec))
        return found

    return Tier(half.manager._num_chunks * per_chunk, read)


def simple_tier(connector: Any, scheduler: Any) -> Tier | None:
    """SimpleCPUOffloadConnector. It does not say which group a block is of, but the block's hash does."""
    if connector.scheduler_manager is None:
        return None
    pool = scheduler.kv_cache_manager.block_pool.blocks

    def copies(blocks: list[int], places: list[int]) -> list[Copy]:
        return [
            Copy(_NO_GROUP if (key := pool[block].block_hash) is None else get_group_id(key), block, place)
            for block, place in zip(blocks, places, strict=True)
        ]

    def read(metadata: Any) -> Copies:
        stores = copies(metadata.store_gpu_blocks, metadata.store_cpu_blocks)
        return Copies([], stores, copies(metadata.load_gpu_blocks, metadata.load_cpu_blocks))

    return Tier(connector.scheduler_manager.num_cpu_blocks, read)


def _moves(copies: Iterable[Copy], guarded: Sequence[int]) -> list[Move]:
    lists: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for group, block, place in copies:
        lists[group][0].append(block)
        lists[group][1].append(place)
    return [Move(nth, *lists[group]) for nth, group in enumerate(guarded) if group in lists]


class Offload:
    """The scheduler's half. The places of all tiers are numbered through, and the first `capacity` keep records."""

    def __init__(self, tiers: dict[int, Tier], guarded: Sequence[int], capacity: int) -> None:
        """`tiers` are by their connector's place among all."""
        self._tiers, self._guarded = tiers, list(guarded)
        self._group_at = np.full(capacity, _NO_GROUP, np.int16)
        """For each place, the group whose records it has."""
        self._stored_late: list[Copy] = []
        self.restored: set[int] = set()
        """The blocks whose latest load has brought records."""

    def follow(self, metadata: Sequence[Any]) -> Moves | None:
        """What a step's workers are to do first. Records are whole only after a step, so its own stores wait."""
        stores, self._stored_late, first = self._stored_late, [], 0
        loads: list[Copy] = []
        for nth, tier in self._tiers.items():
            copies = tier.read(metadata[nth])
            loads += self._loading(copies.loads, first)
            stores += self._storing(copies.stores_before, first)
            self._stored_late += self._storing(copies.stores_after, first)
            first += tier.places
        latest = {copy.place: copy for copy in stores}.values()  # a reset frees places at once
        return Moves(_moves(latest, self._guarded), _moves(loads, self._guarded)) if stores or loads else None

    def _storing(self, copies: list[Copy], first: int) -> Iterator[Copy]:
        for group, block, place in copies:
            if (place := first + place) < len(self._group_at):
                self._group_at[place] = group if group in self._guarded else _NO_GROUP
                if group in self._guarded:
                    yield Copy(group, block, place)

    def _loading(self, copies: list[Copy], first: int) -> Iterator[Copy]:
        for _, block, place in copies:
            if (place := first + place) < len(self._group_at) and self._group_at[place] != _NO_GROUP:
                self.restored.add(block)
                yield Copy(int(self._group_at[place]), block, place)
