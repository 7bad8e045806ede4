"""Findings as the engine's users know them: by the client's request id, and by the number of forwards."""

from bisect import bisect_right
from dataclasses import replace

from kvcanary.engine._groups import Block
from kvcanary.engine._results import EngineViolation
from kvcanary.engine._terms import Terms
from kvcanary.integrations.transformers._checks import Checks
from kvcanary.integrations.transformers._guards import GuardedCache
from kvcanary.integrations.transformers._requests import Requests
from kvcanary.integrations.transformers._serve import client_id


class UserTerms(Terms):
    def __init__(self, cache: GuardedCache, requests: Requests, checks: Checks) -> None:
        self._cache, self._requests, self._checks = cache, requests, checks

    def name(self, request_id: str) -> str:
        return client_id(request_id)

    def step(self, check: int) -> int:
        """Audits that are too old to be remembered count as earlier than the check, so it is never late."""
        cache = self._cache
        later_audits = len(cache.audits) - bisect_right(cache.audits, check)
        return max(cache.forwards - (cache.rank.steps - check - later_audits), 0)

    def violation(self, block: Block | None, violation: EngineViolation) -> EngineViolation:
        request_id, date = violation.request_id, violation.last_good_step
        known = {each.prefix.request_id: each.request for each in self._checks}
        request = None if request_id is None else known.get(request_id) or self._requests.live.get(request_id)
        affected = {*violation.affected, *(() if block is None else self._holders(block))}
        return replace(
            violation,
            request=None if request is None else request.number,
            request_id=request_id and self.name(request_id),
            affected=tuple(sorted(map(self.name, affected))),
            step=self.step(violation.step),
            last_good_step=date and self.step(date),
        )

    def _holders(self, block: Block) -> set[str]:
        holders = set()
        for index, group in enumerate(self._cache.groups):
            if group.pool == block.pool:
                tables = [(prefix.request_id, prefix.tables[index]) for _, prefix in self._checks]
                tables += group.allocator.block_table.items()
                holders |= {request_id for request_id, table in tables if block.id in table}
        return holders
