"""HiCache: records go to the host and back with their pages, and bad copies are dropped."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestOutcome
from sglang.srt.mem_cache.hicache_storage import PoolName
from torch import Tensor

from kvcanary.engine._fuse import Fuse
from kvcanary.engine._hooks import Hooks
from kvcanary.engine._host_records import HostRecords
from kvcanary.engine._prefixes import Load
from kvcanary.integrations.sglang._healing._checks import Checks
from kvcanary.integrations.sglang._healing._streams import kept

Original = Callable[..., Any]
_MILLISECONDS_FOR_STORAGE = 5000


def _transfers(operations: Sequence[Any], pools: Sequence[PoolName]) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The group, host slots and device slots of each. `pools` has each group's."""
    for operation, (index, name) in itertools.product(operations, enumerate(pools)):
        others = (each for each in operation.pool_transfers or () if each.name == name)
        for part in [operation] if name == PoolName.KV else others:
            if part.host_indices is not None and len(part.host_indices):
                yield index, part.host_indices.cpu(), part.device_indices


class HiCache:
    """A host slot has no record if it was filled from storage. Such pages are adopted when they are loaded."""

    def __init__(self, tree: Any, checks: Checks, hooks: Hooks, fuse: Fuse) -> None:
        self._tree, self._controller, self._checks, self._fuse = tree, tree.cache_controller, checks, fuse
        self._rank = rank = checks.rank
        # A drafter's pages go wherever the target's do.
        self._pools = [PoolName.SWA if group.window else PoolName.KV for group in rank.groups]
        pools = list(map(tree.host_pool_group.get_pool, self._pools))
        tables = [rank.new_records(index, pool.size, "cpu") for index, pool in enumerate(pools)]
        self._records = HostRecords(rank, tables)
        checks.nbytes += sum(table.nbytes for table in tables)
        self._follows_layers = len(rank.groups[checks.targets]) == 1
        if self._follows_layers:
            hooks.wrap(self._controller.layer_done_counter, "wait_until", self._wait)
        else:
            checks.unguarded.append("a layer that reads a page before HiCache has loaded it")
        self._known = [torch.zeros(pool.size, dtype=torch.bool, device="cpu") for pool in pools]
        for pool, known in zip(pools, self._known, strict=True):
            hooks.wrap(pool, "alloc", self._forgetting(known))
        hooks.wrap(self._controller, "start_writing", self._write)
        hooks.wrap(self._controller, "start_loading", self._load)
        hooks.wrap(tree, "init_load_back", self._plan_load)

    def settle(self) -> None:
        """Ends all transfers, which lock their nodes."""
        tree = self._tree
        tree.writing_check(write_back=True)
        tree.wait_fenced_writes()
        tree.loading_check(len(self._controller.ack_load_queue))
        for request in list(tree.ongoing_prefetch):
            tree.finish(request, CacheRequestOutcome.ABORT)
        # Counted, not timed, so that all ranks give up together.
        for _ in range(_MILLISECONDS_FOR_STORAGE):
            if not tree.ongoing_backup:
                break
            tree.drain_storage_control_queues()
            time.sleep(0.001)

    def drop_host_copies(self) -> None:
        """Of all nodes that are not on the device. SGLang cannot be asked to drop certain ones."""
        self._tree.evict_host(len(self._known[0]))

    def drop_storage(self) -> bool:
        tree = self._tree
        return not tree.enable_storage or (tree.clear_storage_backend() and not tree.ongoing_backup)

    def _forgetting(self, known: Tensor) -> Callable[..., Any]:
        def allocate(original: Original, *args: Any, **kwargs: Any) -> Any:
            if (slots := original(*args, **kwargs)) is not None:
                self._fuse.run(known.index_fill_, 0, slots.cpu(), False)
            return slots

        return allocate

    def _write(self, original: Original) -> Any:
        if self._controller.write_queue:
            self._fuse.run(self._copy_out)
        return original()

    def _load(self, original: Original) -> Any:
        if not self._controller.load_queue:
            return original()
        slots = self._fuse.run(self._copy_in)
        number = original()
        self._checks.landings.expected[number] = slots
        return number

    def _wait(self, original: Original, layer: int) -> None:
        original(layer)
        self._fuse.run(self._checks.landings.compare, layer)

    def _plan_load(self, original: Original, parameters: Any) -> Any:
        queued = len(self._controller.load_queue)
        result = original(parameters)
        self._fuse.run(self._note_unknown, parameters, self._controller.load_queue[queued:])
        return result

    def _copy_out(self) -> None:
        with self._checks.streams.in_turn():
            for index, host, device in _transfers(self._controller.write_queue, self._pools):
                self._records.keep(index, host, kept(device))
                self._known[index][host] = True

    def _copy_in(self) -> Tensor | None:
        """Returns the slots whose layers can be compared as they land."""
        # The load waits for the stream of the forwards, and may fill slots that are yet to be audited.
        self._checks.send_audits()
        with self._checks.streams.in_turn():
            recorded = []
            for index, host, device in _transfers(self._controller.load_queue, self._pools):
                known = self._known[index][host]
                self._rank.restore_records(index, kept(device), self._records.rows(index, host), known)
                if index == 0 and self._follows_layers and known.all():
                    recorded.append(device.to(self._rank.device))
            return torch.cat(recorded) if recorded else None

    def _note_unknown(self, parameters: Any, operations: Sequence[Any]) -> None:
        unknown = [
            (index, device.cpu()[missing])
            for index, host, device in _transfers(operations, self._pools)
            if (missing := ~self._known[index][host]).any()
        ]
        if not unknown:
            return
        request = parameters.req
        prefix = self._checks.prefix(request, self._tree.path_device_indices(parameters.best_match_node))
        tables = [torch.as_tensor(table).cpu() for table in prefix.tables]
        sizes = [cache.page_size for cache in self._checks.caches]
        start = min(
            sizes[index] * int(torch.isin(tables[index], slots // sizes[index]).nonzero()[0])
            for index, slots in unknown
        )
        tokens = request.full_untruncated_fill_ids[: prefix.length]
        self._checks.loads.append(Load(prefix._replace(tables=tables), start, tokens))
        self._checks.counts["pages_unverified"] += (prefix.length - start) // self._tree.page_size
