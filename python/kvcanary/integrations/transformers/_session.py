"""The hooks in one run of the engine's loop. All of them run on its thread, and launch on its compute stream."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from kvcanary.engine._hooks import Hooks
from kvcanary.integrations.transformers import _recovery
from kvcanary.integrations.transformers._checks import Checks
from kvcanary.integrations.transformers._guards import Exports, GuardedCache
from kvcanary.integrations.transformers._inputs import add_new_tokens
from kvcanary.integrations.transformers._judge import EVERYTHING, Held, Judge
from kvcanary.integrations.transformers._layout import engine_class
from kvcanary.integrations.transformers._requests import Request, Requests
from kvcanary.integrations.transformers._weights import Driver

Original = Callable[..., Any]


def _reaches_limit(request: Request) -> bool:
    """Whether its newest forward gives the last token that it may have."""
    return bool(request.written + 1 - len(request.state.initial_tokens) == request.state.max_new_tokens)


class Session:
    def __init__(self, processor: Any, cache: GuardedCache, driver: Driver) -> None:
        self._processor, self._cache, self._supervisor = processor, cache, cache.supervisor
        self._try = cache.fuse.run
        self._checks = Checks(cache)
        self._weights, self._driver = cache.weights if driver else None, driver
        with cache.on_stream():
            self._requests = Requests(cache.groups, cache.rank.device)
        self._judge = Judge(processor, cache, self._requests, self._checks)
        self._finished = engine_class("requests.RequestStatus").FINISHED
        # Ranks meet when these say so. They follow the engine's calls alone, so a fault of ours cannot part them.
        self._stepped = self._freed = self._unsettled = False
        self._preempted: list[tuple[Request, list[list[int]]]] | None = None
        self._offloaded: dict[str, tuple[Exports, int]] = {}
        self._hooks = Hooks()
        wrap = self._hooks.wrap
        wrap(processor.model_runner, "compute_batch", self._step)
        wrap(processor.inputs_and_outputs, "prepare_batch_update", self._take_tokens)
        wrap(processor.cache, "free_blocks", self._free)
        wrap(processor.cache, cache.layout.copy_method, self._fork)
        wrap(processor.cache, cache.layout.merge_method, self._merge)
        wrap(processor.offloading_manager, "offload_requests", self._offload)
        wrap(processor.offloading_manager, "restore_scheduled_requests", self._restore)
        wrap(processor.output_router, "deliver_batch", self._deliver)
        wrap(processor, "fail_all_requests", self._end)
        if hasattr(processor.background_thread_status, "pause_and_wait"):
            wrap(processor.background_thread_status, "pause_and_wait", self._pause)
        if hasattr(processor.cache, "restore_memory"):
            wrap(processor.cache, "restore_memory", self._resume)

    def turn(self, original: Original, bootstrapping: bool) -> bool:
        """One pass of the loop. Returns whether there is to be another."""
        processor, status = self._processor, self._processor.background_thread_status
        self._stepped = self._freed = False
        goes_on: bool = original(processor, bootstrapping=bootstrapping)
        if not self._stepped or not processor.has_pending_requests():
            if self._driver == "generate_batch" and not processor.has_pending_requests():
                self._guarded(self._unseal)  # most calls end before the scrub has been round
            self._settle()
        elif self._freed and not processor.use_async_batching:
            # With async batching these audits are queued behind a forward, and are judged with it.
            self._catch_up(self._judge.last_taken)
        if bootstrapping:
            return goes_on
        if status.tp_status >= status.HARD_STOP:
            return False
        # A request may have been healed after the engine, which is stopping, saw that it had none left.
        return goes_on or processor.has_pending_requests()

    def _step(self, original: Original, model: Any, inputs: dict[str, Any]) -> None:
        """The check is launched after the forward, so that its work on the host is done while the GPU is busy."""
        self._stepped = self._unsettled = True
        io = self._processor.inputs_and_outputs
        scheduled = (
            io.io_pairs[io.current_pair].host_io if hasattr(io, "io_pairs") else io
        ).requests_in_batch
        admitted = self._guarded(self._before_forward, scheduled)
        original(model, inputs)
        if admitted is not None:
            self._guarded(self._after_forward, scheduled, inputs, *admitted)

    def _take_tokens(self, original: Original) -> Any:
        results = original()
        step = self._checks.step_of(results[0])
        self._catch_up(step)
        if self._judge.ranks.have_parted:
            return [], [], None  # nobody can vouch for them
        self._judge.last_taken = max(step, self._judge.last_taken)
        if self._judge.has_dropped:
            self._judge.has_dropped = False
            return _recovery.without_dropped(*results)
        return results

    def _free(self, original: Original, request_id: str, *args: Any, **kwargs: Any) -> None:
        self._freed = self._unsettled = True
        self._guarded(self._leave, request_id)
        original(request_id, *args, **kwargs)

    def _fork(self, original: Original, *arguments: Any) -> None:
        self._guarded(self._checks.send_audits)
        original(*arguments)
        self._guarded(self._copy_records, arguments)

    def _merge(self, original: Original, state: Any, complete_blocks: Any) -> None:
        before = self._guarded(self._cache.tables, state.request_id) if complete_blocks else None
        original(state, complete_blocks)
        if before is not None:
            self._guarded(self._after_merge, state, before)

    def _offload(self, original: Original) -> Any:
        preempted: list[tuple[Request, list[list[int]]]] = []
        self._preempted = preempted
        try:
            result = original()
        finally:
            self._preempted = None
        self._guarded(self._export_records, preempted)
        return result

    def _restore(self, original: Original, scheduled: list[Any]) -> None:
        if not self._offloaded:
            original(scheduled)
            return
        returning = [entry.state for entry in scheduled if entry.state.is_cpu_offloaded]
        self._guarded(self._checks.send_audits)
        original(scheduled)
        self._guarded(self._restore_records, returning)

    def _deliver(self, original: Original, outputs: list[Any]) -> None:
        held = self._judge.held
        if held:
            for output in outputs:
                if output.request_id in held:
                    held[output.request_id].output = output
            outputs = [output for output in outputs if output.request_id not in held]
        self._guarded(
            self._supervisor.sent, [output.request_id for output in outputs], self._judge.last_taken
        )
        if held:
            self._guarded(self._checks.send_audits)
        original(outputs)

    def _pause(self, original: Original) -> None:
        self._guarded(self._unseal)
        self._settle()
        original()

    def _resume(self, original: Original) -> Any:
        result = original()
        with self._cache.on_stream():
            self._guarded(self._cache.rank.follow_memory)
        return result

    def _end(self, original: Original, error: Exception) -> None:
        """The loop calls this last, however it ends. If that is by an error, other ranks may not."""
        self._hooks.remove()
        if self._weights:
            with contextlib.suppress(Exception):  # the device may have failed
                self._weights.release()
        if self._judge.ranks.count == 1:
            # The error has been kept, and the engine has requests left to fail.
            with contextlib.suppress(Exception):
                self._settle()
        self._judge.fail_held(error)
        scheduler = self._processor.scheduler
        for request_id in [*scheduler.active_requests, *scheduler.waiting_requests]:
            self._supervisor.forget(request_id)
        self._supervisor.events.stopped(self._supervisor.findings.stats())
        original(error)

    def _guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Runs our part of a hook. Only under `raise` does a fault get out."""
        try:
            return self._try(action, *arguments)
        except Exception as error:
            self._stop_with(error)
            raise

    def _catch_up(self, through: int) -> None:
        try:
            self._judge.catch_up(through)
            # That server fails its health check only once its engine has stopped.
            if self._driver == "serve" and self._supervisor.acts and self._supervisor.weights_are_damaged:
                raise RuntimeError("corrupt weights: they have changed outside an update")
        except Exception as error:
            self._stop_with(error)
            raise

    def _stop_with(self, error: Exception) -> None:
        findings = self._supervisor.findings
        findings.error = findings.error or error
        self._judge.fail_held(error)

    def _settle(self) -> None:
        if self._unsettled:
            self._unsettled = False
            self._catch_up(EVERYTHING)

    def _unseal(self) -> None:
        if self._weights:
            with self._cache.on_stream():
                self._weights.unseal()
            self._weights.release()

    def _before_forward(self, scheduled: Sequence[Any]) -> tuple[list[Request], bool]:
        live, requests, hits, has_arrivals = self._requests.live, [], 0, False
        for entry in scheduled:
            state = entry.state
            request = live.get(state.request_id)
            if request is None or request.state is not state or request.needs_audit:
                cached, has_arrivals = state.position_offset - entry.query_length, True
                request = self._judge.admit(state, cached)
                if request.needs_audit:
                    # Not within the step, which cannot hash the cells of a ring that its forward overwrites.
                    self._checks.audit(request, self._cache.tables(state.request_id), cached, leaving=False)
                    request.needs_audit = False
                    hits += 1
            requests.append(request)
        if hits:
            self._judge.counts["hits_audited"] += hits
        self._checks.send_audits()
        if self._weights:
            with self._cache.on_stream():
                self._weights.begin(has_arrivals)
        return requests, hits > 0

    def _after_forward(
        self, scheduled: Sequence[Any], inputs: dict[str, Any], requests: list[Request], has_hits: bool
    ) -> None:
        with self._cache.on_stream():
            batches = self._requests.describe(requests, scheduled)
            add_new_tokens(batches, self._cache.groups, scheduled, inputs, has_hits)
            if self._weights:  # first, so that the step's verdict waits for it
                self._weights.end()
            self._checks.add_forward(scheduled, batches)
        self._judge.counts["steps"] += 1
        if self._processor.use_async_batching and all(map(_reaches_limit, requests)):
            self._audit_ahead(requests)

    def _audit_ahead(self, requests: list[Request]) -> None:
        """The engine launches one more forward before it sees them end. No answer should wait for that alone."""
        for request in requests:
            request.audited_after = self._cache.rank.steps
            tables = self._cache.tables(request.state.request_id)
            self._checks.audit(request, tables, request.written, leaving=True)
        self._checks.send_audits()

    def _leave(self, request_id: str) -> None:
        """A request leaves the cache. The tokens that it made stay, or have been streamed."""
        judge = self._judge
        if judge.is_dropping:
            return
        self._offloaded.pop(request_id, None)
        # The scheduler has already forgotten one that was cancelled.
        state, tables = (
            self._processor.scheduler.active_requests.get(request_id),
            self._cache.tables(request_id),
        )
        if state is not None and any(tables):
            judge.admit(state, state.position_offset)
        if (request := self._requests.remove(request_id)) is not None and any(tables):
            self._checks.audit(request, tables, request.written, leaving=True)
            # At once, since its result may leave before the next report.
            self._supervisor.findings.count({"exits_audited": 1})
            if self._preempted is not None:
                self._preempted.append((request, tables))
        if self._preempted is not None:
            return
        is_cleared = request is not None and request.audited_after == judge.last_taken
        if state is not None and state.status == self._finished and not is_cleared:
            judge.held[request_id] = Held(state)
        elif request_id not in judge.held:
            self._supervisor.forget(request_id)

    def _copy_records(self, arguments: Sequence[Any]) -> None:
        with self._cache.on_stream():
            for pool, pages in enumerate(self._cache.layout.copied_pages(self._processor.cache, *arguments)):
                if pages[0]:
                    self._cache.rank.copy_blocks(pool, *pages)

    def _after_merge(self, state: Any, before: list[list[int]]) -> None:
        if before != self._cache.tables(state.request_id):
            # This is the last chance to check the pages that it has read so far. The new ones are a cache hit.
            request = self._judge.admit(state, state.position_offset)
            self._checks.audit(request, before, request.written, leaving=True)
            self._requests.note_merge(request)

    def _export_records(self, preempted: list[tuple[Request, list[list[int]]]]) -> None:
        """Their pages are free by now, but nothing has written to them."""
        for request, tables in preempted:
            if request.state.is_cpu_offloaded:
                self._checks.send_audits()
                exports = self._cache.export(tables, request.written)
                self._offloaded[request.state.request_id] = exports, request.written

    def _restore_records(self, states: list[Any]) -> None:
        for state in states:
            exports, written = self._offloaded.pop(state.request_id)
            self._cache.restore(state.request_id, exports)
            self._judge.admit(state, written)
