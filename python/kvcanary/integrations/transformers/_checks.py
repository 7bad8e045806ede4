"""The checks that are yet to be launched, or to be judged."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kvcanary.engine._check import Check
from kvcanary.engine._prefixes import Prefix
from kvcanary.engine._report import Report
from kvcanary.guard._batch import Batch
from kvcanary.integrations.transformers._guards import GuardedCache
from kvcanary.integrations.transformers._requests import Request


class Audited(NamedTuple):
    request: Request
    prefix: Prefix


class Running(NamedTuple):
    check: Check
    audited: Sequence[Audited]
    """Empty for a forward."""


class Checks:
    def __init__(self, cache: GuardedCache) -> None:
        self._cache = cache
        self.unsent: list[Audited] = []
        """They go out as one check, before anything writes to the cache again."""
        self.running: deque[Running] = deque()
        self._forwards: deque[tuple[Any, int]] = deque(maxlen=2)
        """The last forwards' scheduled requests, and their checks. No more can be in flight."""

    def __iter__(self) -> Iterator[Audited]:
        for running in self.running:
            yield from running.audited
        yield from self.unsent

    def audit(self, request: Request, tables: list[list[int]], length: int, *, leaving: bool) -> None:
        if length > 0:
            prefix = Prefix(request.state.request_id, tables, length, looks_back=leaving)
            self.unsent.append(Audited(request, prefix))

    def send_audits(self) -> None:
        if self.unsent:
            with self._cache.on_stream():
                check = self._cache.rank.audit([each.prefix for each in self.unsent])
            self.running.append(Running(check, self.unsent))
            self._cache.audits.append(check.step)
            self.unsent = []

    def add_forward(self, scheduled: Sequence[Any], batches: Sequence[Batch]) -> None:
        check = self._cache.rank.begin([entry.state.request_id for entry in scheduled], batches, None)
        check.logits = self._cache.logits.reading(scheduled)
        self.running.append(Running(check.end().done(), ()))
        self._forwards.append((scheduled, check.step))
        self._cache.forwards += 1

    def step_of(self, scheduled: Any) -> int:
        """0 if no forward has run for them."""
        for entries, step in self._forwards:
            if entries is scheduled:
                return step
        return 0

    def read(self, through: int) -> dict[int, Report | None]:
        """By step, the reports up to that one and of the audits right after it. No later forward is waited for."""
        self.send_audits()
        reports = {}
        for check, audited in self.running:
            if check.step > through and not audited:
                break
            reports[check.step] = check.report(counts=bool(audited))
        return reports
