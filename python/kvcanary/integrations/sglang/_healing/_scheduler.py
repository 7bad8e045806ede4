"""The hooks in one rank's scheduler: when to check, and when to judge."""

import enum
import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sglang.srt.managers.req_types import FINISH_ABORT

from kvcanary.engine._events import Events
from kvcanary.engine._fuse import Fuse
from kvcanary.engine._hooks import Hooks
from kvcanary.engine._results import Findings
from kvcanary.engine._supervisor import Supervisor
from kvcanary.integrations.sglang._healing._checks import Checks, Holding, Result
from kvcanary.integrations.sglang._healing._healer import Healer
from kvcanary.integrations.sglang._healing._hicache import HiCache
from kvcanary.integrations.sglang._healing._ranks import Ranks
from kvcanary.integrations.sglang._healing._requests import Requests
from kvcanary.integrations.sglang._healing._slotted import wrap_slotted
from kvcanary.integrations.sglang._healing._state_checks import StateChecks
from kvcanary.integrations.sglang._healing._sweep import Sweep
from kvcanary.integrations.sglang._healing._tree import Tree

Original = Callable[..., Any]


class _Vote(enum.IntEnum):
    CLEAN = 0
    FOUND = 1
    FAULT = 2


@dataclass(slots=True)
class _Launch:
    """A batch whose tokens are yet to be taken."""

    after: int
    """The last check before its own."""
    step: int = 0


class SchedulerGuard:
    def __init__(self, scheduler: Any, checks: Checks, ranks: Ranks, mode: str, events: Events) -> None:
        self._scheduler, self._checks, self._ranks, self._events = scheduler, checks, ranks, events
        self._fuse, self._is_off, self._holds = Fuse(mode), False, mode != "log"
        self.findings = Findings(lambda _: None)
        self._supervisor = Supervisor(mode, self.findings, events)
        tree, retirer, hooks = scheduler.tree_cache, scheduler.request_retirer, Hooks(for_good=True)
        self._requests, self._sweep = Requests(scheduler), Sweep(tree, checks)
        hicache = HiCache(tree, checks, hooks, self._fuse) if tree.cache_controller is not None else None
        self._healer = Healer(self._supervisor, checks, self._requests, Tree(tree), self._sweep, hicache)
        self._running: dict[str, Any] = {}
        """The requests that hold slots."""
        self._launches: deque[_Launch] = deque()
        self._launching: Any = None
        self._arrivals: list[tuple[Any, int]] = []
        self._processing: tuple[Any, Any] | None = None
        self._merged_through = 0
        self._speculates = not scheduler.spec_algorithm.is_none()
        self._slides = any(cache.group.window for cache in checks.caches)
        self._live_states = None if tree.enable_mamba_extra_buffer else checks.state_checks
        hooks.wrap(scheduler, "run_batch", self._run_batch)
        hooks.wrap(scheduler, "process_batch_result", self._process)
        hooks.wrap(scheduler, "on_idle", self._idle)
        hooks.wrap(scheduler, "pause_generation", self._pause)
        hooks.wrap(scheduler, "abort_request", self._abort)
        hooks.wrap(scheduler, "release_host_resources", self._shutdown)
        if checks.updates is not None:
            checks.updates.hook(self._fuse)
        # The dispatcher has bound the methods above before we could wrap them.
        scheduler.init_request_dispatcher()
        hooks.wrap(runner := scheduler.tp_worker.model_runner, "forward", self._forward)
        hooks.wrap(retirer, "release", self._release)
        hooks.wrap(retirer, "retract", self._retract)
        hooks.wrap(retirer, "abort_retracted", self._abort_retracted)
        hooks.wrap(tree, "checkpoint", self._checkpoint)
        hooks.wrap(tree, "insert", self._insert)
        hooks.wrap(tree, "_evict_device_leaf", self._evict)
        hooks.wrap(tree, "reset", self._reset)
        for index, cache in enumerate(checks.caches[checks.targets]):
            hooks.wrap(cache.pool, "move_kv_cache", functools.partial(self._move, index))
        if states := checks.state_checks:
            hooks.wrap(
                runner,
                "_maybe_execute_deferred_mamba_cow_and_clear",
                functools.partial(self._place_states, states),
            )
            hooks.wrap(
                scheduler.req_to_token_pool.mamba_pool,
                "copy_from",
                functools.partial(self._copy_states, states),
            )
            if self._speculates:
                hooks.wrap(
                    runner.attn_backend,
                    "update_mamba_state_after_mtp_verify",
                    functools.partial(self._commit_states, states),
                )
        wrap_slotted(scheduler.output_streamer, {"stream_output": self._stream})
        wrap_slotted(scheduler.beam_coordinator, {"_free_member_rows": self._end_beams})

    def _run_batch(self, original: Original, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._fuse.run(self._before_launch, batch)
        try:
            result = original(batch, *args, **kwargs)
        finally:
            self._launching = None
        self._fuse.run(self._after_launch, batch)
        return result

    def _forward(self, original: Original, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._launching is None:
            return original(inputs, *args, **kwargs)
        self._fuse.run(self._checks.begin, self._launching, inputs, self._arrivals)
        output = original(inputs, *args, **kwargs)
        self._fuse.run(self._after_forward, inputs, output)
        return output

    def _process(self, original: Original, batch: Any, result: Any) -> Any:
        self._processing = batch, result
        self._judge(self._results_of_step)
        outcome = original(batch, result)
        self._fuse.run(self._after_processing, batch)
        self._processing = None
        # With no step in flight, an audit delays nothing that it would not delay anyway.
        if not self._scheduler.inflight_steps and any(request.finished() for request in batch.reqs):
            self._judge(self._all_results)
        self._requests.tidy()
        return outcome

    def _idle(self, original: Original) -> Any:
        self._judge(self._all_results)
        self._requests.tidy()
        if not self._is_off and not self._ranks.highest(not self._fuse.run(self._may_sweep)):
            self._judge(lambda: [Result(self._sweep.slice())])
        return original()

    def _pause(self, original: Original, *args: Any) -> Any:
        """New weights or a release of the cache's memory may follow."""
        outcome = original(*args)
        self._judge(self._all_results)
        self._requests.tidy()
        return outcome

    def _abort(self, original: Original, order: Any) -> Any:
        self._requests.abort(order)
        return original(order)

    def _shutdown(self, original: Original) -> None:
        self._events.stopped(self.findings.stats())
        original()

    def _stream(self, original: Original, requests: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if ending := [request for request in requests if request.finished_reason is not None]:
            self._fuse.run(self._hold, ending)
        if self._requests.held:
            requests = [request for request in requests if not self._requests.is_held(request)]
        return original(requests, *args, **kwargs)

    def _release(self, original: Original, request: Any, *, checkpoint: bool) -> None:
        self._fuse.run(self._hold, [request])
        holding = self._fuse.run(self._exit, request)
        if self._requests.is_held(request):
            self._requests.release_cache(request, checkpoint=checkpoint)
        else:
            original(request, checkpoint=checkpoint)
            self._forget(request)
        if holding is not None:
            holding.published = request.kv.cache_protected_len

    def _retract(self, original: Original, request: Any, **options: Any) -> Any:
        self._fuse.run(self._exit, request)
        return original(request, **options)

    def _abort_retracted(self, original: Original, request: Any, **options: Any) -> None:
        self._forget(request)
        original(request, **options)

    def _end_beams(self, original: Original, group: Any) -> None:
        if self._runs(group.leader) and group.member_rows is not None:
            self._fuse.run(self._checks.leave_beams, group)
        original(group)

    def _checkpoint(self, original: Original, request: Any, **options: Any) -> None:
        """Where the tree has a request's new pages already, the request gives its own up and reads those."""
        own, self._merged_through = self._fuse.run(self._before_checkpoint, request), 0
        original(request, **options)
        if own is not None and self._merged_through:
            self._fuse.run(self._after_merge, own)

    def _insert(self, original: Original, parameters: Any) -> Any:
        result = original(parameters)
        self._fuse.run(self._after_insert, parameters, result)
        return result

    def _evict(self, original: Original, leaf: int, *args: Any) -> Any:
        self._fuse.run(self._sweep.evicting, leaf)
        return original(leaf, *args)

    def _reset(self, original: Original) -> None:
        self._sweep.clear()
        self._checks.batches.flushes += 1
        original()

    def _move(self, index: int, original: Original, target: Any, source: Any) -> None:
        self._fuse.run(self._checks.follow_move, index, target, source)
        original(target, source)

    def _place_states(self, states: StateChecks, original: Original, inputs: Any) -> None:
        original(inputs)
        self._fuse.run(states.verify)

    def _copy_states(self, states: StateChecks, original: Original, source: Any, target: Any) -> None:
        self._fuse.run(states.follow_copy, source, target)
        original(source, target)

    def _commit_states(self, states: StateChecks, original: Original, **told: Any) -> None:
        original(**told)
        if self._launching is not None:
            self._fuse.run(states.commit, told)

    def _runs(self, request: Any) -> bool:
        return self._running.get(request.rid) is request

    def _before_launch(self, batch: Any) -> None:
        checks = self._checks
        checks.send_audits()
        self._launches.append(_Launch(checks.rank.steps))
        self._launching, self._arrivals = batch, []
        if batch.forward_mode.is_extend():
            for request, cached in zip(batch.reqs, batch.prefix_lens, strict=True):
                if not self._runs(request):
                    self._running[request.rid] = request
                    self._arrivals.append((request, cached))
            # They are audited after the forward, since HiCache's loads land during it.
            checks.hits += [checks.holding(request, cached) for request, cached in self._arrivals if cached]

    def _after_forward(self, inputs: Any, output: Any) -> None:
        self._checks.end(self._launching, inputs, output)
        self._launches[-1].step = step = self._checks.rank.steps
        for request, cached in self._arrivals:
            self._supervisor.admit(request.rid, step, cached)
        self._arrivals = []
        if self._speculates:  # the worker goes on to change the step's tensors
            self._checks.streams.join()

    def _after_launch(self, batch: Any) -> None:
        if self._speculates:
            self._checks.end_drafting()
        self._checks.send_audits()
        # For these, the scheduler changes its tables at every step.
        if self._speculates or batch.beam_tail is not None or self._slides:
            self._checks.streams.fence()

    def _after_processing(self, batch: Any) -> None:
        names = [each.rid for each in batch.reqs if self._runs(each) and each is not batch.chunked_req]
        self._supervisor.sent(names, self._launches.popleft().step)
        self._checks.send_audits()

    def _hold(self, requests: Sequence[Any]) -> None:
        if not (self._holds and self._processing):
            return
        batch, result = self._processing
        for request in requests:
            ends_well = request.finished() and not isinstance(request.finished_reason, FINISH_ABORT)
            if ends_well and self._runs(request):
                speculated = self._speculates and batch.forward_mode.is_decode()
                tokens = len(result.output_ids[batch.reqs.index(request)]) if speculated else 1
                self._requests.hold(request, tokens)

    def _exit(self, request: Any) -> Holding | None:
        if not self._runs(request):
            return None
        del self._running[request.rid]
        self._checks.streams.fence()
        self._checks.exits.append(holding := self._checks.holding(request))
        return holding

    def _forget(self, request: Any) -> None:
        """A request that is refused at the door may have the id of one that runs."""
        if request.rid not in self._running and request.rid not in self._requests.held:
            self._supervisor.forget(request.rid)

    def _before_checkpoint(self, request: Any) -> Holding | None:
        if not self._runs(request) or self._scheduler.disable_radix_cache:
            return None
        self._checks.streams.fence()
        return self._checks.holding(request)

    def _after_insert(self, parameters: Any, result: Any) -> None:
        self._sweep.inserted(result.last_device_node)
        # With the extra buffer, the forward that wrote a checkpoint has hashed it.
        if self._live_states and parameters.mamba_value is not None and not result.mamba_exist:
            self._live_states.keep(parameters.mamba_value)
        if result.prefix_len > parameters.prev_prefix_len:
            self._merged_through = result.prefix_len

    def _after_merge(self, own: Holding) -> None:
        checks, request = self._checks, own.request
        own.published = request.kv.cache_protected_len
        checks.exits.append(own)
        checks.hits.append(checks.holding(request, own.published))
        self._supervisor.merged(request.rid, checks.rank.steps + 1, self._merged_through)

    def _may_sweep(self) -> bool:
        return self._sweep.is_due() and bool(self._scheduler.is_fully_idle())

    def _results_of_step(self) -> list[Result]:
        """With those of the audits that have run right after it."""
        return self._checks.results(self._launches[1].after if len(self._launches) > 1 else None)

    def _all_results(self) -> list[Result]:
        self._checks.send_audits()
        return self._checks.results()

    def _judge(self, wait_for_results: Callable[[], list[Result]]) -> None:
        """The ranks meet outside the fuse, so that one with a fault does not leave the others waiting."""
        if self._is_off:
            return
        results = self._fuse.run(wait_for_results) or []
        found = any(each.report.has_findings for each in results if each.report)
        vote = self._ranks.highest(_Vote.FAULT if self._fuse.fault else int(found))
        if vote == _Vote.FOUND:
            reports = self._ranks.gather(
                self._fuse.run(self._healer.look_closer, results, self._running.values())
            )
            complete = [each for each in reports if each is not None]
            if len(complete) == len(reports):
                steps = [(step.batch, step.result) for step in self._scheduler.inflight_steps]
                steps += [self._processing] if self._processing else []
                self._fuse.run(self._healer.decide, results, complete, self._running, steps)
            else:
                vote = _Vote.FAULT
        if vote == _Vote.FAULT:
            self._switch_off()
        elif results:
            self._fuse.run(self._accept, results if vote == _Vote.CLEAN else [])

    def _accept(self, clean: Sequence[Result]) -> None:
        counts, held = self._checks.counts, self._requests.held
        for result in clean:
            if result.report:
                counts.update(result.report.counts)
            for holding in result.holdings if result.clears else ():
                self._supervisor.audited(holding.request.rid, result.step)
        self.findings.count(counts)
        counts.clear()
        if held:
            self._requests.let_go(held.keys() - {each.request.rid for each in self._checks.holdings()})

    def _switch_off(self) -> None:
        """What was waiting for an audit leaves without one."""
        faults = self._ranks.gather(self._fuse.fault)
        rank, cause = next((rank, fault) for rank, fault in enumerate(faults) if fault)
        self._is_off, self._fuse.fault = True, cause
        self._requests.let_go(self._requests.held)
        self.findings.count({"faults": 1})
        self._events.switched_off(f"rank {rank}: {cause}")
