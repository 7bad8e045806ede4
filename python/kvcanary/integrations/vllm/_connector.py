"""Follows a user's KV connector: which pages it fills, whether records come too, and what it may not bring back."""

from collections.abc import Callable, Iterable
from typing import Any

from kvcanary.engine._events import Events
from kvcanary.engine._fuse import Fuse
from kvcanary.engine._hooks import Hooks
from kvcanary.engine._prefixes import Load
from kvcanary.integrations.vllm._blocks import Blocks
from kvcanary.integrations.vllm._carrier import start_carrier
from kvcanary.integrations.vllm._handoff import Digest, Handoffs, JudgeArrival
from kvcanary.integrations.vllm._offload import Offload, chunked_tier, simple_tier
from kvcanary.integrations.vllm._wire import Moves

Original = Callable[..., Any]

# Only these very classes are known to deliver the bytes that they were given. A subclass may quantise them.
_V1 = "vllm.distributed.kv_transfer.kv_connector.v1"
_TIERS = {
    f"{_V1}.offloading_connector.OffloadingConnector": chunked_tier,
    f"{_V1}.simple_cpu_offload_connector.SimpleCPUOffloadConnector": simple_tier,
}
_FROM_A_PEER = {f"{_V1}.nixl.connector.NixlPullConnector"}
_MULTI = f"{_V1}.multi_connector"


def _kind(connector: Any) -> str:
    return f"{type(connector).__module__}.{type(connector).__name__}"


def _leaves(whole: Any, field: str) -> list[Any]:
    """The parts of a MultiConnector, or of its metadata."""
    if type(whole).__module__ != _MULTI:
        return [whole]
    return [leaf for part in getattr(whole, field) for leaf in _leaves(part, field)]


class ConnectorWatch:
    def __init__(
        self,
        scheduler: Any,
        executor: Any,
        blocks: Blocks,
        fuse: Fuse,
        events: Events,
        *,
        before_load: Callable[[set[int]], None],
        digest: Digest,
        judge_arrival: JudgeArrival,
    ) -> None:
        """`before_load` gets the blocks that a load is about to fill, in no order with the device's other work."""
        self._scheduler, self._blocks, self._fuse, self._before_load = scheduler, blocks, fuse, before_load
        self._events = events
        self._offers: dict[str, tuple[int, bool]] = {}
        """By request, where its load would start, and whether it would run beside the steps."""
        self._loads: list[tuple[Any, Load]] = []
        self.pages_adopted = 0
        self._banned: set[bytes] = set()
        self._to_purge: set[bytes] = set()
        self._has_unsent_loads = False
        self._hooks = Hooks()
        self._hooks.wrap(scheduler.connector, "get_num_new_matched_tokens", self._match)
        self._hooks.wrap(scheduler.connector, "update_state_after_alloc", self._allocated)
        self._hooks.wrap(scheduler, "_update_waiting_for_remote_kv", self._arrived)

        leaves = _leaves(scheduler.connector, "_connectors")
        tiers = {
            nth: tier
            for nth, leaf in enumerate(leaves)
            if _kind(leaf) in _TIERS and (tier := _TIERS[_kind(leaf)](leaf, scheduler))
        }
        peers = [leaf for leaf in leaves if _kind(leaf) in _FROM_A_PEER]
        self._keepers = [leaf for leaf in leaves if leaf not in peers]
        places = sum(tier.places for tier in tiers.values())
        ranks = executor.collective_rpc(start_carrier, args=(blocks.guarded, places))
        capacity = min(rank.capacity for rank in ranks)
        self._offload = Offload(tiers, blocks.guarded, capacity) if tiers else None
        self._handoffs = None
        if peers:
            self._handoffs = Handoffs(
                scheduler, peers, ranks, blocks, fuse, self._start_of, digest, judge_arrival
            )
        self.nbytes: int = ranks[0].nbytes
        self.unguarded = []
        if capacity < places:
            self.unguarded.append(f"{places - capacity} of {places} offloaded blocks, while they are away")
        if peers:
            self.unguarded.append("pages on their way from a peer that sends no manifest")
        if len(tiers) + len(peers) < len(leaves):
            self.unguarded.append("pages on their way through the connector, which are taken as they come")

    def take_orders(self, scheduled: Any) -> tuple[list[Load], Moves | None]:
        """The loads that are to be adopted, and the records that go to the host or come back."""
        moves = None
        if self._offload:
            moves = self._offload.follow(_leaves(scheduled.kv_connector_metadata, "metadata"))
        self._has_unsent_loads = False
        if self._to_purge:
            self.purge(())
        return self._take_loads(scheduled), moves

    def forget(self, request_id: str) -> None:
        self._offers.pop(request_id, None)
        if self._handoffs:
            self._handoffs.take(request_id)

    def purge(self, first_hashes: Iterable[bytes]) -> None:
        """Connectors can only drop everything. One that cannot is not asked again for prefixes with these hashes."""
        self._to_purge.update(first_hashes)
        if self._has_unsent_loads:  # OffloadingConnector cannot be reset until they are in a step
            return
        for keeper in self._keepers:
            if not keeper.reset_cache():
                self._banned |= self._to_purge
                self._events.kept_outside(type(keeper).__name__)
        self._to_purge.clear()

    def _take_loads(self, scheduled: Any) -> list[Load]:
        loads, self._loads = self._loads, []
        if self._offload:
            loads = [
                (tables, load)
                for tables, load in loads
                if not self._offload.restored.issuperset(
                    self._blocks.between(tables, load.start, load.prefix.length)
                )
            ]
        if not loads:
            return []
        # A load's chain starts from the position before it. If this very step computes that, it has no record
        # yet, so those pages are adopted too, and then recorded again by the step.
        written = set()
        for request_id, count in scheduled.num_scheduled_tokens.items():
            end = self._scheduler.requests[request_id].num_computed_tokens
            written.update(self._blocks.between(self._blocks.tables(request_id), end - count, end))
        extended = []
        for tables, load in loads:
            start = load.start
            self.pages_adopted += len(self._blocks.between(tables, start, load.prefix.length))
            while start and not written.isdisjoint(self._blocks.between(tables, start - 1, start)):
                start -= 1
            extended.append(load._replace(start=start))
        return extended

    def _match(self, original: Original, request: Any, num_local: int) -> tuple[int | None, bool]:
        count, beside_steps = original(request, num_local)
        if count and any(
            bad and not bad.isdisjoint(request.block_hashes) for bad in (self._banned, self._to_purge)
        ):
            return 0, False
        if self._fuse.fault is None:
            self._offers[request.request_id] = num_local, beside_steps
        return count, beside_steps

    def _allocated(self, original: Original, request: Any, blocks: Any, count: int) -> Any:
        if count:
            self._fuse.run(self._start_load, request, count)
        return original(request, blocks, count)

    def _start_of(self, request_id: str) -> int:
        return self._offers[request_id][0]

    def _start_load(self, request: Any, count: int) -> None:
        start, beside_steps = self._offers[request.request_id]
        filled = set(self._blocks.between(self._blocks.tables(request.request_id), start, start + count))
        self._before_load(filled)
        self._has_unsent_loads = True
        if self._offload:
            self._offload.restored -= filled
        if not beside_steps:
            self._adopt(request, start + count)

    def _arrived(self, original: Original, request: Any) -> None:
        # Before vLLM takes back the last token of a prompt that was loaded whole, though it caches that page.
        if not (self._handoffs and self._handoffs.take(request.request_id)):
            self._fuse.run(self._adopt, request, request.num_computed_tokens)
        original(request)

    def _adopt(self, request: Any, end: int) -> None:
        if end > (start := self._start_of(request.request_id)):
            tables = self._blocks.tables(request.request_id)
            self._loads.append((tables, self._blocks.load(request, tables, start, end)))
