"""The hooks in one run of the engine's loop. All of them run on its thread, and launch on its compute stream."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kvcanary.engine._hooks import Hooks
from kvcanary.engine._results import Findings
from kvcanary.engine._upload import upload
from kvcanary.integrations.transformers._guards import CacheGuards
from kvcanary.integrations.transformers._inputs import add_new_tokens, final_tokens
from kvcanary.integrations.transformers._layout import Layout
from kvcanary.integrations.transformers._outbox import Outbox
from kvcanary.integrations.transformers._requests import Request, Requests

Original = Callable[..., Any]

_TURNS_BETWEEN_COUNTS = 32
# With async batching, the engine has waited by then for a step that was launched after a request's last audit.
_STEPS_TO_KEEP_A_NAME = 4


class _Exit(NamedTuple):
    state: Any
    tables: list[list[int]]
    length: int


class _Offloaded(NamedTuple):
    exports: list[tuple[int, torch.Tensor]]
    length: int


class Session:
    def __init__(
        self, processor: Any, model: Any, layout: Layout, findings: Findings, scrub_period: int | None
    ) -> None:
        self._processor, self._layout, self._findings = processor, layout, findings
        self._stream = processor.inputs_and_outputs.compute_stream
        if not hasattr(processor, "_kvcanary_guards"):
            with self._on_stream():
                processor._kvcanary_guards = CacheGuards(layout, processor.cache, model, scrub_period)
        self._cache: CacheGuards = processor._kvcanary_guards
        self._requests = Requests(self._cache.groups, self._cache.device)
        self._outbox = Outbox(processor.output_router.deliver_batch, self._stream)
        self._turn = 0
        """Passes of the loop that ran a step."""
        self._stepped = self._unsettled = False
        self._audits: Counter[str] = Counter()
        self._preempted: list[_Exit] | None = None
        self._offloaded: dict[str, _Offloaded] = {}
        self._hooks = Hooks()
        self._install()

    def _install(self) -> None:
        processor, wrap = self._processor, self._hooks.wrap
        wrap(processor.model_runner, "compute_batch", self._step)
        wrap(processor.cache, "free_blocks", self._free)
        wrap(processor.cache, self._layout.copy_method, self._fork)
        wrap(processor.cache, self._layout.merge_method, self._merge)
        wrap(processor.offloading_manager, "offload_requests", self._offload)
        wrap(processor.offloading_manager, "restore_scheduled_requests", self._restore)
        wrap(
            processor.output_router,
            "deliver_batch",
            lambda _, outputs: self._outbox.post(outputs, self._turn),
        )
        wrap(processor, "fail_all_requests", self._end)
        if hasattr(processor.cache, "restore_memory"):
            wrap(processor.background_thread_status, "pause_and_wait", self._pause)
            wrap(processor.cache, "restore_memory", self._resume)

    def _on_stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def _step(self, original: Original, model: Any, inputs: dict[str, Any]) -> None:
        io = self._processor.inputs_and_outputs
        scheduled = (
            io.io_pairs[io.current_pair].host_io if hasattr(io, "io_pairs") else io
        ).requests_in_batch
        lengths = [entry.state.position_offset - entry.query_length for entry in scheduled]
        requests = [self._requests.get(e.state, length) for e, length in zip(scheduled, lengths, strict=True)]
        self._stepped = self._unsettled = True

        with self._on_stream():
            batches, reads = self._requests.describe(requests, lengths), None
            if hits := [index for index, request in enumerate(requests) if request.needs_audit]:
                # An offload can take back a token that was in flight. It stays written, and in a ring it has
                # replaced the oldest position, which the model no longer reads.
                held = [n + (request.written == n + 1) for request, n in zip(requests, lengths, strict=True)]
                if held != lengths:
                    reads = self._requests.describe(requests, held)
                self._audit([requests[index] for index in hits], [held[index] for index in hits])
                self._audits["hits_audited"] += len(hits)
            add_new_tokens(batches, self._cache.groups, scheduled, inputs, final_tokens(io, inputs))
            with self._cache.step(batches, reads):
                original(model, inputs)
        for request in requests:
            request.written, request.needs_audit = request.state.position_offset, False

    def _audit(
        self, requests: Sequence[Request], lengths: list[int], tables: Sequence[list[int]] | None = None
    ) -> None:
        self._unsettled = True
        with self._on_stream():
            batches = self._requests.describe(requests, lengths, tables)
            for guard, batch in zip(self._cache.guards, batches, strict=True):
                guard.audit(batch)

    def _tables(self, request_id: str) -> list[list[int]]:
        return [group.table(request_id)[:] for group in self._cache.groups]

    def _free(self, original: Original, request_id: str, *args: Any, **kwargs: Any) -> None:
        """A request leaves the cache. The tokens that it made stay, or have been streamed."""
        state = self._processor.scheduler.active_requests.get(request_id)
        # The scheduler has already forgotten one that was cancelled.
        request = (
            self._requests.find(request_id)
            if state is None
            else self._requests.get(state, state.position_offset)
        )
        if request is not None and any(tables := self._tables(request_id)):
            self._audit([request], [request.written])
            self._audits["exits_audited"] += 1
            if state is not None and self._preempted is not None:
                self._preempted.append(_Exit(state, tables, request.written))
        self._offloaded.pop(request_id, None)
        self._requests.remove(request_id, self._cache.steps)
        original(request_id, *args, **kwargs)

    def _fork(self, original: Original, *arguments: Any) -> None:
        original(*arguments)
        copies = self._layout.copied_pages(self._processor.cache, *arguments)
        with self._on_stream():
            for guard, pages in zip(self._cache.guards, copies, strict=True):
                if pages[0]:
                    guard.copy_pages(*upload(pages, self._cache.device))

    def _merge(self, original: Original, state: Any, complete_blocks: Any) -> None:
        before = self._tables(state.request_id) if complete_blocks else None
        original(state, complete_blocks)
        if before is not None and before != self._tables(state.request_id):
            # This is the last chance to check the pages that it has read so far. The new ones are a cache hit.
            request = self._requests.get(state, state.position_offset)
            self._audit([request], [request.written], before)
            request.needs_audit = True

    def _offload(self, original: Original) -> Any:
        preempted: list[_Exit] = []
        self._preempted = preempted
        try:
            result = original()
        finally:
            self._preempted = None
        # Their pages are free by now, but nothing has written to them.
        with self._on_stream():
            for state, tables, length in preempted:
                if state.is_cpu_offloaded:
                    self._offloaded[state.request_id] = _Offloaded(self._cache.export(tables, length), length)
        return result

    def _restore(self, original: Original, scheduled: list[Any]) -> None:
        original(scheduled)
        for entry in scheduled if self._offloaded else ():
            if (offloaded := self._offloaded.pop(entry.state.request_id, None)) is not None:
                with self._on_stream():
                    self._cache.restore(entry.state.request_id, offloaded.exports)
                self._requests.get(entry.state, offloaded.length)

    def _pause(self, original: Original) -> None:
        self._collect(self._turn, settle=True)
        original()

    def _resume(self, original: Original) -> Any:
        result = original()
        with self._on_stream():
            self._cache.follow_memory()
        return result

    def after_turn(self) -> None:
        """After each pass of the loop."""
        if not self._stepped or not self._processor.has_pending_requests():
            if self._unsettled:
                self._collect(self._turn, settle=True)
        else:
            # With async batching this turn's audits are queued behind a forward. Waiting would idle the GPU.
            self._collect(self._turn - bool(self._processor.use_async_batching), settle=False)
        self._turn += self._stepped
        self._stepped = False
        self._requests.forget(self._cache.steps - _STEPS_TO_KEEP_A_NAME)

    def _collect(self, turn: int, *, settle: bool) -> None:
        """Report violations, then release the results of the turns up to `turn`."""
        try:
            has_results = self._outbox.wait(turn)
            violations = self._cache.take(self._requests, wait=settle)
            if settle or has_results or violations or self._turn % _TURNS_BETWEEN_COUNTS == 0:
                self._findings.count({**self._cache.new_counts(), **self._audits})
                self._audits.clear()
            self._unsettled &= not settle
            self._findings.report(violations, last=settle)
        except Exception as error:
            self._findings.error = self._findings.error or error
            self._outbox.fail(error)
            raise
        self._outbox.release(turn)

    def _end(self, original: Original, error: Exception) -> None:
        """The loop calls this last, however it ends."""
        self._hooks.remove()
        # `_collect` has kept the error and failed the results, and the engine has others left to fail.
        with contextlib.suppress(Exception):
            if self._unsettled:
                self._collect(self._turn, settle=True)
        original(error)
