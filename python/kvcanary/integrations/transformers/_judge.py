"""Has each report judged before its step's tokens are taken, and carries out the decision."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kvcanary.engine._fuse import Fuse
from kvcanary.engine._groups import Block
from kvcanary.engine._report import Report, merge
from kvcanary.engine._results import HandlerError
from kvcanary.engine._supervisor import Decision
from kvcanary.guard._results import Damage
from kvcanary.integrations.transformers import _recovery
from kvcanary.integrations.transformers._checks import Checks
from kvcanary.integrations.transformers._guards import GuardedCache
from kvcanary.integrations.transformers._layout import engine_class
from kvcanary.integrations.transformers._ranks import Ranks
from kvcanary.integrations.transformers._requests import Request, Requests
from kvcanary.integrations.transformers._terms import UserTerms

EVERYTHING = sys.maxsize


@dataclass
class Held:
    """A finished request whose final result waits for its audit."""

    state: Any
    output: Any = None


class Judge:
    def __init__(self, processor: Any, cache: GuardedCache, requests: Requests, checks: Checks) -> None:
        self._processor, self._cache, self._requests, self._checks = processor, cache, requests, checks
        self._supervisor, self._terms = cache.supervisor, UserTerms(cache, requests, checks)
        self._fuse = Fuse(cache.supervisor.mode)
        self._deliver: Callable[[list[Any]], None] = processor.output_router.deliver_batch
        self.ranks = Ranks(processor)
        self.held: dict[str, Held] = {}
        self.counts: Counter[str] = Counter()
        self.last_taken = 0
        """The last step whose tokens the engine has taken."""
        self.has_dropped = self.is_dropping = False

    def admit(self, state: Any, cached: int) -> Request:
        """The request, which may be new to the cache."""
        request = self._requests.live.get(state.request_id)
        if request is None or request.state is not state:
            request = self._requests.add(state, cached)
            self._supervisor.admit(state.request_id, self._cache.rank.steps + 1, cached)
        return request

    def catch_up(self, through: int) -> None:
        """Judges the checks up to a step. For EVERYTHING it waits for the device. Raises what stops the engine."""
        cache = self._cache
        if cache.is_off or self.ranks.have_parted:
            return
        try:
            mine, last = cache.fuse.run(self._read, through) or ([], 0)
            reports, audits = self._from_all_ranks(mine), []
            # Only what all ranks have been told may decide whether they meet again.
            if self._supervisor.acts and any(report.requests for report in reports):
                audits = self._from_all_ranks(cache.fuse.run(self._look_closer, reports) or [])
            if self.ranks.have_parted:
                return
            fault = next((report.fault for report in reports + audits if report.fault), None)
            if fault is None:
                self._fuse.run(self._judge_all, reports, audits, last, through == EVERYTHING)
            if (fault := fault or self._fuse.fault) is not None:
                self._switch_off(fault)
        except HandlerError as error:
            raise error.__cause__ or error from None

    def fail_held(self, error: Exception) -> None:
        outputs = [held.output or held.state.to_generation_output() for held in self.held.values()]
        for output in outputs:
            output.status, output.error = engine_class("requests.RequestStatus").FAILED, str(error)
        for request_id in self.held:
            self._supervisor.forget(request_id)
        self.held.clear()
        self._deliver(outputs)

    def _read(self, through: int) -> tuple[list[Report], int]:
        by_step = self._checks.read(through)
        reports = [report for report in by_step.values() if report is not None]
        if through == EVERYTHING:
            with self._cache.on_stream():
                reports.append(self._cache.rank.settle())
            if (weights := self._cache.weights) and (news := weights.news()):
                reports[-1].weights.append(news)
        return reports, max(by_step, default=0)

    def _from_all_ranks(self, mine: list[Report]) -> list[Report]:
        fault = self._cache.fuse.fault
        return self.ranks.gather(mine if fault is None else [Report(fault=fault)])

    def _look_closer(self, reports: list[Report]) -> list[Report]:
        """Waits for a whole audit of each request that is about to be dropped. That is judged in its turn too."""
        names = {name for report in reports for name in self._supervisor.unaudited(report)}
        names |= {state.request_id for report in reports for state, _ in self._sharers(report)}
        for request_id in sorted(names & self._requests.live.keys()):
            request = self._requests.live[request_id]
            self._checks.audit(request, self._cache.tables(request_id), request.written, leaving=True)
        self._checks.send_audits()
        return [
            check.changed_bytes()
            for check, audited in self._checks.running
            if any(prefix.request_id in names for _, prefix in audited)
        ]

    def _judge_all(self, reports: list[Report], audits: list[Report], last: int, settles: bool) -> None:
        running, findings = self._checks.running, self._supervisor.findings
        if reports:
            findings.count(self.counts)
            self.counts.clear()
        while running and (step := running[0].check.step) <= last:
            if reports:
                self._judge(merge(report for report in reports if report.step == step), audits)
                reports = [report for report in reports if report.step != step]
            for _, prefix in running.popleft().audited:
                if prefix.looks_back:
                    self._supervisor.audited(prefix.request_id, step)
        if settles:
            self._judge(merge(reports), audits)
            findings.report([], last=True)
        if self.held:
            self._release({prefix.request_id for _, prefix in self._checks})

    def _judge(self, report: Report | None, audits: list[Report]) -> None:
        if report is None:
            return
        if report.requests and self._supervisor.acts:
            date = min(damage.last_good_step for damage in report.requests.values())
            for state, position in list(self._sharers(report)):
                self.admit(state, state.position_offset)
                report.add_damage(state.request_id, Damage(position, date))
            for audit in audits:
                report.backdate(audit)
        if decision := self._supervisor.judge(report, self._cache.rank.steps, self._blocks_of, self._terms):
            self.has_dropped = self.is_dropping = True
            try:
                self._carry_out(decision)
            finally:
                self.is_dropping = False

    def _sharers(self, report: Report) -> Iterator[tuple[Any, int]]:
        """A verdict knows only its own batch. Any other request that kept an evicted block would publish it again."""
        layout, cache = self._cache.layout, self._processor.cache
        # One that is not published may have been freed, and have a new owner by now.
        shared = {block for block in report.blocks if layout.is_published(cache, block)}
        for request_id, state in self._processor.scheduler.active_requests.items():
            if request_id in report.requests:
                continue
            if ends := [
                end for end, block in self._with_ends(self._cache.tables(request_id)) if block in shared
            ]:
                yield state, min(ends) - self._cache.groups[0].page_size

    def _with_ends(self, tables: Sequence[Any]) -> Iterator[tuple[int, Block]]:
        for group, table in zip(self._cache.groups, tables, strict=True):
            for number, page in enumerate(table, 1):
                yield EVERYTHING if group.ring_size else number * group.page_size, group.block_of(page)

    def _blocks_of(self, request_id: str) -> Iterator[tuple[int, Block]]:
        yield from self._with_ends(self._cache.tables(request_id))
        for _, prefix in self._checks:
            if prefix.request_id == request_id:
                yield from self._with_ends(prefix.tables)

    def _carry_out(self, decision: Decision) -> None:
        processor, layout = self._processor, self._cache.layout
        # Each goes to the front of the queue, so the last goes first.
        for request_id in reversed(decision.positions):
            if request_id in decision.trusted_through:
                state = self._take_back(request_id, decision.trusted_through[request_id])
                if request_id in decision.fail:
                    _recovery.fail(processor, state, RuntimeError(decision.fail[request_id]))
                    self._supervisor.forget(request_id)
                else:
                    _recovery.queue_first(processor, state)
            _recovery.drop_tokens_in_flight(processor, request_id)
        # In order, so that all ranks free them alike.
        for block in sorted(decision.evict):
            if layout.is_published(processor.cache, block):
                layout.evict(processor.cache, block)
        for block in sorted(decision.retire):
            self._supervisor.events.worn_out(block, retired=False)

    def _take_back(self, request_id: str, trusted_through: int) -> Any:
        if (request := self._requests.remove(request_id)) is not None:
            # Freeing a page that is in the table by mistake would free it twice.
            for index, allocated in request.allocated.items():
                self._cache.groups[index].table(request_id)[: len(allocated)] = allocated
        held, scheduler = self.held.get(request_id), self._processor.scheduler
        queued = scheduler.waiting_requests.get(request_id) or scheduler.active_requests.get(request_id)
        state = queued if held is None else held.state
        # A stream's tokens have left, but for a last one. Others have not, and a step makes at most one.
        doubtful = 0 if state.streaming else self.last_taken - trusted_through
        new_state = _recovery.rewound(state, max(doubtful, held is not None))
        # Last, so that a fault of ours before this loses no request.
        self.held.pop(request_id, None)
        _recovery.withdraw(self._processor, request_id)
        return new_state

    def _release(self, waiting: set[str]) -> None:
        ready = [name for name, held in self.held.items() if name not in waiting and held.output is not None]
        for request_id in ready:
            self._supervisor.forget(request_id)
        if ready:
            self._deliver([self.held.pop(request_id).output for request_id in ready])

    def _switch_off(self, fault: str) -> None:
        """What was waiting for an audit leaves without one."""
        if self._supervisor.mode == "raise":
            raise RuntimeError(f"a fault in kvcanary itself: {fault}")
        self._cache.is_off, self._cache.fuse.fault = True, fault
        self._supervisor.findings.count({"faults": 1})
        self._supervisor.events.switched_off(fault)
        self._release(waiting=set())
