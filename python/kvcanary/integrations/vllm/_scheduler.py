"""The hooks in the scheduler: they number the checks, have each report judged, and carry out the decision."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.request import RequestStatus

from kvcanary.engine._events import Events
from kvcanary.engine._fuse import Fuse
from kvcanary.engine._groups import Block
from kvcanary.engine._hooks import Hooks
from kvcanary.engine._prefixes import Load, Prefix
from kvcanary.engine._report import Report
from kvcanary.engine._results import Findings
from kvcanary.engine._supervisor import Decision, Supervisor
from kvcanary.engine._tally import Totals
from kvcanary.integrations.vllm import _requests
from kvcanary.integrations.vllm._blocks import Blocks
from kvcanary.integrations.vllm._connector import ConnectorWatch
from kvcanary.integrations.vllm._exits import Exit, Exits, Held
from kvcanary.integrations.vllm._handoff import withdraw_manifest
from kvcanary.integrations.vllm._identity import content_of, identity_of
from kvcanary.integrations.vllm._stop_strings import StopStrings
from kvcanary.integrations.vllm._terms import ClientTerms
from kvcanary.integrations.vllm._wire import Arrival, Orders, ReportingOutput

Original = Callable[..., Any]
Outputs = dict[int, Any]
"""EngineCoreOutputs by client."""


class SchedulerGuard:
    def __init__(
        self, scheduler: Any, executor: Any, mode: str, events: Events, guarded: Sequence[int]
    ) -> None:
        self._scheduler, self._events, self._fuse = scheduler, events, Fuse(mode)
        self.findings = Findings(lambda _: None)
        self._supervisor, self._terms = Supervisor(mode, self.findings, events), ClientTerms()
        self._blocks, self._exits = Blocks(scheduler, guarded), Exits(executor)
        self._checks = self._last_forward = self._uncounted_forwards = 0
        self._in_flight: deque[Any] = deque()
        self._audit_due: set[str] = set()
        """The requests that have run since their last audit."""
        self._with_stop_strings: set[str] = set()
        self._stop_strings = StopStrings(getattr(scheduler.structured_output_manager, "tokenizer", None))
        self._leaving: list[tuple[Any, Any]] = []
        """Requests and outputs that go out with the next update."""
        self._hooks = Hooks()
        wrap = self._hooks.wrap
        wrap(scheduler, "schedule", self._schedule)
        wrap(scheduler, "update_from_output", self._update)
        wrap(scheduler, "_preempt_request", self._preempt)
        wrap(scheduler, "_handle_stopped_request", self._stop)
        wrap(scheduler, "_free_request", self._free)
        wrap(scheduler, "reset_prefix_cache", self._reset)
        wrap(scheduler, "shutdown", self._shutdown)
        wrap(scheduler, "has_unfinished_requests", self._has_unfinished)
        self.connector = None
        if scheduler.connector is not None:
            self.connector = ConnectorWatch(
                scheduler,
                executor,
                self._blocks,
                self._fuse,
                events,
                before_load=self._finish_audits_of,
                digest=self._send_digests,
                judge_arrival=self._judge_arrival,
            )

    def totals(self) -> Totals:
        self._count_forwards()
        return self._events.tally.totals(self.findings.stats())

    def _schedule(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        scheduled = original(*args, **kwargs)
        self._fuse.run(self._give_orders, scheduled)
        return scheduled

    def _update(self, original: Original, scheduled: Any, result: Any) -> Outputs:
        self._fuse.run(self._before_update, scheduled, result)
        outputs: Outputs = original(scheduled, result)
        self._fuse.run(self._after_update, scheduled, outputs)
        if self._fuse.fault is not None:
            self._switch_off()
        if self._leaving:
            self._send(outputs)
        return outputs

    def _preempt(self, original: Original, request: Any, *args: Any, **kwargs: Any) -> None:
        self._fuse.run(self._audit, request)
        original(request, *args, **kwargs)

    def _stop(self, original: Original, request: Any) -> Any:
        self._fuse.run(self._audit_and_hold, request)
        return original(request)

    def _free(self, original: Original, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._fuse.run(self._forget_unless_held, request)
        return original(request, *args, **kwargs)

    def _reset(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with self._blocks.none_retired():
            result = original(*args, **kwargs)
        # Sleep follows, and takes the cache's memory away.
        self._fuse.run(self._finish_audits_of, None)
        return result

    def _has_unfinished(self, original: Original) -> bool:
        """One that is held may yet be recomputed, for which data-parallel peers must still be stepping."""
        return original() or bool(self._exits.held)

    def _shutdown(self, original: Original) -> None:
        self._hooks.remove()
        self._count_forwards()
        self._events.stopped(self.findings.stats())
        original()

    def _give_orders(self, scheduled: Any) -> None:
        # Audits go first, since this step may write to the blocks that their requests have given up.
        self._send_audits()
        loads, moves = self.connector.take_orders(scheduled) if self.connector else ([], None)
        self._checks += len(loads)
        if scheduled.total_num_scheduled_tokens:
            self._checks = self._last_forward = self._checks + 1
            self._uncounted_forwards += 1
        arrivals = {}
        for new in scheduled.scheduled_new_reqs:
            request = self._scheduler.requests[new.req_id]
            self._admit(request, new.num_computed_tokens)
            if any(arrival := Arrival(identity_of(request), content_of(request))):
                arrivals[new.req_id] = arrival
        self._in_flight.append(scheduled)
        scheduled.kvcanary = Orders(self._checks, arrivals, loads, moves)

    def _admit(self, request: Any, cached: int) -> None:
        self._supervisor.admit(request.request_id, self._checks, cached)
        self._audit_due.add(request.request_id)
        if cached:
            self.findings.count({"hits_audited": 1})
        if request.sampling_params is not None and request.sampling_params.stop:
            self._with_stop_strings.add(request.request_id)

    def _audit(self, request: Any, *, goes_on: bool = False) -> None:
        if request.request_id not in self._audit_due:
            return
        if not goes_on:
            self._audit_due.remove(request.request_id)
        # Tokens in flight may be drafts that are yet to be rejected. Stale ones are from before a preemption.
        in_flight = request.num_in_flight_tokens - request.num_stale_output_tokens
        if (length := request.num_computed_tokens - in_flight) > 0:
            tables = self._blocks.tables(request.request_id)
            self._exits.unsent.append(Exit(request, tables, self._blocks.prefix(request, tables, length)))

    def _audit_and_hold(self, request: Any, *, goes_on: bool = False) -> None:
        self._audit(request, goes_on=goes_on)
        self._exits.held.setdefault(request.request_id, Held(request))

    def _forget_unless_held(self, request: Any) -> None:
        """An abort is audited too, for the sake of the blocks that it leaves in the prefix cache."""
        self._audit(request)
        self._with_stop_strings.discard(request.request_id)
        if self.connector:
            self.connector.forget(request.request_id)
        if request.status in (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_IGNORED):
            self._exits.held.pop(request.request_id, None)
        if request.request_id not in self._exits.held:
            self._supervisor.forget(request.request_id)

    def _send_audits(self, *, are_exits: bool = True) -> None:
        if self._exits.unsent:
            self._checks += 1
            if are_exits:
                self.findings.count({"exits_audited": len(self._exits.unsent)})
            self._exits.send(self._checks, self._last_forward)

    def _send_digests(self, subject: Prefix | Load, then: Callable[[Report], None]) -> None:
        self._checks += isinstance(subject, Load)  # its adoption
        self._exits.send_digests(self._checks, self._last_forward, subject, then)

    def _finish_audits_of(self, blocks: set[int] | None) -> None:
        """Waits for the audits that read any of these blocks, or for all. They are judged in their turn."""
        if blocks is None or any(
            not blocks.isdisjoint(table) for each in self._exits for table in each.tables
        ):
            self._send_audits()
            for sent in self._exits.running:
                self._exits.wait(sent)

    def _before_update(self, scheduled: Any, result: Any) -> None:
        """Judges all that has run up to this step and right after it, before its tokens are taken."""
        step = scheduled.kvcanary.step
        for report in result.reports if type(result) is ReportingOutput else ():
            self._judge_audits(before=report.step)
            self._judge(report)
        while self._exits.running and self._exits.running[0].after_step <= step:
            self._judge_audits(before=self._exits.running[0].step + 1)
        while self._in_flight.popleft() is not scheduled:
            pass

    def _after_update(self, scheduled: Any, outputs: Outputs) -> None:
        step, held = scheduled.kvcanary.step, self._exits.held
        for of_client in outputs.values():
            if self._with_stop_strings:
                self._foresee_stop_strings(of_client.outputs)
            if held:
                for output in of_client.outputs:
                    if output.request_id in held:
                        held[output.request_id].outputs.append((step, output))
                of_client.outputs = [output for output in of_client.outputs if output.request_id not in held]
                if of_client.finished_requests:  # a load balancer forgets where these run
                    of_client.finished_requests -= held.keys()
            self._supervisor.sent([output.request_id for output in of_client.outputs], step)
        self._send_audits()
        scheduler = self._scheduler
        # With no step to come, an audit delays nothing but its own requests.
        if not self._in_flight and (not scheduler.running or scheduler.pause_state == PauseState.PAUSED_ALL):
            self._judge_audits(before=self._checks + 1)
        if held:
            self._release_audited()

    def _foresee_stop_strings(self, outputs: Iterable[Any]) -> None:
        for output in outputs:
            if output.request_id in self._with_stop_strings and output.new_token_ids:
                request = self._scheduler.requests[output.request_id]
                if self._stop_strings.reached(request, output.new_token_ids):
                    self._audit_and_hold(request, goes_on=True)

    def _judge_audits(self, before: int) -> None:
        running = self._exits.running
        while running and running[0].step < before:
            if report := self._exits.wait(running[0]):
                self._judge(report)
                if running[0].then:
                    running[0].then(report)
            sent = running.popleft()
            for each in sent.exits:
                self._supervisor.audited(each.request.request_id, sent.step)
            self._release_audited()

    def _release_audited(self) -> None:
        waiting = {each.request.request_id for each in self._exits}
        for request_id in self._exits.held.keys() - waiting:
            held = self._exits.held.pop(request_id)
            for step, output in held.outputs:
                self._leaving.append((held.request, output))
                self._supervisor.sent([request_id], step)
            if held.request.is_finished():
                self._supervisor.forget(request_id)

    def _judge(self, report: Report) -> None:
        if report.fault is not None:
            raise RuntimeError(report.fault)
        self._count_forwards()
        if names := self._supervisor.unaudited(report):
            self._look_closer(report, names)
        for request_id, held in self._exits.held.items():
            if request_id not in report.requests:
                continue
            for _, output in held.outputs:
                withdraw_manifest(output)
            if not _requests.can_take_back(self._scheduler, held.request):
                self._supervisor.forbid_recompute(request_id)
        if decision := self._supervisor.judge(
            report, self._checks + bool(self._exits.unsent), self._blocks_of, self._terms
        ):
            self._carry_out(decision)

    def _look_closer(self, report: Report, names: Sequence[str]) -> None:
        """Waits for a whole audit of each request that is about to be dropped. That is judged in its turn too."""
        self._send_audits()
        for request_id in names:
            if request := self._scheduler.requests.get(request_id):
                self._audit(request, goes_on=True)
        self._send_audits(are_exits=False)
        for sent in self._exits.running:
            if any(each.request.request_id in names for each in sent.exits) and (
                audit := self._exits.wait(sent)
            ):
                report.backdate(audit)

    def _judge_arrival(self, request: Any, start: int, report: Report) -> None:
        decision = self._supervisor.judge_arrival(request.request_id, start, report, self._terms)
        if decision.heal or decision.fail:  # one that ends would otherwise offer its blocks to the caches
            _requests.drop_load(self._scheduler, request)
        if decision.fail:
            self._leaving.append((request, _requests.fail(self._scheduler, request)))

    def _count_forwards(self) -> None:
        counts = {"steps": self._uncounted_forwards}
        self._uncounted_forwards = 0
        if self.connector:
            counts["pages_unverified"], self.connector.pages_adopted = self.connector.pages_adopted, 0
        self.findings.count(counts)

    def _find(self, request_id: str) -> Any:
        exits = (each.request for each in self._exits if each.request.request_id == request_id)
        return self._scheduler.requests.get(request_id) or next(exits, None)

    def _blocks_of(self, request_id: str) -> Iterable[tuple[int, Block]]:
        if request_id in self._audit_due:
            return self._blocks.with_ends(self._blocks.tables(request_id))
        left = [each.tables for each in self._exits if each.request.request_id == request_id]
        return [pair for tables in left for pair in self._blocks.with_ends(tables)]

    def _carry_out(self, decision: Decision) -> None:
        requests = {name: request for name in decision.positions if (request := self._find(name)) is not None}
        hashes = [
            self._blocks.hashes_from(request, decision.positions[name]) for name, request in requests.items()
        ]
        for request_id in [*decision.heal, *decision.fail]:
            request, held = requests[request_id], self._exits.held.pop(request_id, None)
            self._audit_due.discard(request_id)
            if request_id in decision.fail:
                self._leaving.append((request, _requests.fail(self._scheduler, request)))
                self._supervisor.forget(request_id)
                continue
            in_flight = sum(
                scheduled.num_scheduled_tokens.get(request_id, 0) for scheduled in self._in_flight
            )
            _requests.recompute(
                self._scheduler, request, [output for _, output in held.outputs] if held else [], in_flight
            )
        # Last, since a request may still publish blocks as it frees them.
        self._blocks.evict(decision.evict, [each for of_request in hashes for each in of_request])
        if self.connector and any(hashes):
            self.connector.purge(each[0] for each in hashes if each)
        for block in decision.retire:
            self._events.worn_out(block, retired=self._blocks.retire(block))

    def _switch_off(self) -> None:
        """What was waiting for an audit leaves without one."""
        for held in self._exits.held.values():
            self._leaving += [(held.request, output) for _, output in held.outputs]
        self._exits.held.clear()
        if not self.findings.stats().faults:
            self.findings.count({"faults": 1})
            self._events.switched_off(str(self._fuse.fault))

    def _send(self, outputs: Outputs) -> None:
        """Ahead of this step's own, which may be later tokens of the same requests."""
        for request, output in reversed(self._leaving):
            if request.client_index not in outputs:
                outputs[request.client_index] = EngineCoreOutputs()
            of_client = outputs[request.client_index]
            of_client.outputs.insert(0, output)
            if output.finished and self._scheduler.finished_req_ids_dict is not None:
                of_client.finished_requests = {output.request_id, *(of_client.finished_requests or ())}
        self._leaving.clear()
