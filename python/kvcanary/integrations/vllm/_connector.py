"""Follows a user's KV connector: which pages it fills, and what it may not bring back."""

from collections.abc import Callable, Iterable
from typing import Any

from kvcanary.engine._fuse import Fuse
from kvcanary.engine._hooks import Hooks
from kvcanary.engine._prefixes import Load
from kvcanary.integrations.vllm._blocks import Blocks
from kvcanary.integrations.vllm._identity import content_of

Original = Callable[..., Any]


class ConnectorWatch:
    def __init__(
        self, scheduler: Any, blocks: Blocks, fuse: Fuse, before_load: Callable[[set[int]], None]
    ) -> None:
        """`before_load` gets the blocks that a load is about to fill, in no order with the device's other work."""
        self._scheduler, self._blocks, self._fuse, self._before_load = scheduler, blocks, fuse, before_load
        self._offers: dict[str, tuple[int, bool]] = {}
        """By request, where its load would start, and whether it would run beside the steps."""
        self._loads: list[tuple[Any, Load]] = []
        self.pages_adopted = 0
        self._banned: set[bytes] = set()
        self._hooks = Hooks()
        self._hooks.wrap(scheduler.connector, "get_num_new_matched_tokens", self._match)
        self._hooks.wrap(scheduler.connector, "update_state_after_alloc", self._allocated)
        self._hooks.wrap(scheduler, "_update_waiting_for_remote_kv", self._arrived)

    def take_loads(self, scheduled: Any) -> list[Load]:
        loads, self._loads = self._loads, []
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

    def forget(self, request_id: str) -> None:
        self._offers.pop(request_id, None)

    def purge(self, first_hashes: Iterable[bytes]) -> bool:
        """Connectors can only drop everything. One that cannot is not asked again for prefixes with these hashes."""
        if self._scheduler.connector.reset_cache():
            return True
        self._banned.update(first_hashes)
        return False

    def _match(self, original: Original, request: Any, num_local: int) -> tuple[int | None, bool]:
        count, beside_steps = original(request, num_local)
        if count and self._banned and not self._banned.isdisjoint(request.block_hashes):
            return 0, False
        if self._fuse.fault is None:
            self._offers[request.request_id] = num_local, beside_steps
        return count, beside_steps

    def _allocated(self, original: Original, request: Any, blocks: Any, count: int) -> Any:
        if count:
            self._fuse.run(self._start_load, request, count)
        return original(request, blocks, count)

    def _start_load(self, request: Any, count: int) -> None:
        start, beside_steps = self._offers[request.request_id]
        tables = self._blocks.tables(request.request_id)
        self._before_load(set(self._blocks.between(tables, start, start + count)))
        if not beside_steps:
            self._adopt(request, start + count)

    def _arrived(self, original: Original, request: Any) -> None:
        # Before vLLM takes back the last token of a prompt that was loaded whole, though it caches that page.
        self._fuse.run(self._adopt, request, request.num_computed_tokens)
        original(request)

    def _adopt(self, request: Any, end: int) -> None:
        start, _ = self._offers[request.request_id]
        if end > start:
            tables = self._blocks.tables(request.request_id)
            tokens = list((content_of(request) or request.all_token_ids)[:end])
            self._loads.append((tables, Load(self._blocks.prefix(request, tables, end), start, tokens)))
