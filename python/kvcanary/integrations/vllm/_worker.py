"""The hooks in one rank's model runner. The functions are remote calls, which get vLLM's worker."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from kvcanary.engine._check import Check
from kvcanary.engine._events import show_logs
from kvcanary.engine._fuse import Fuse
from kvcanary.engine._hooks import Hooks
from kvcanary.engine._landing import Landing
from kvcanary.engine._prefixes import Load, Prefix
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._report import Report
from kvcanary.engine._run_digests import RunDigests
from kvcanary.engine._settings import Settings
from kvcanary.engine._twins import Twins
from kvcanary.engine._weights import RankWeights
from kvcanary.integrations.vllm._batches import Batches
from kvcanary.integrations.vllm._caches import Caches, read_caches
from kvcanary.integrations.vllm._carrier import OffloadedRecords
from kvcanary.integrations.vllm._drafted_states import DraftedStates
from kvcanary.integrations.vllm._early_reads import Landings
from kvcanary.integrations.vllm._logits import LogitsWatch, unread_logits
from kvcanary.integrations.vllm._states import StateTables
from kvcanary.integrations.vllm._support import check_runner
from kvcanary.integrations.vllm._weights import follow_weights, seal_weights
from kvcanary.integrations.vllm._wire import Coverage, Orders, Pending, with_reports

Original = Callable[..., Any]


def _twins(runner: Any) -> Twins | None:
    """Only where this rank has all the embeddings, and they are all that a prompt can bring."""
    tables = [module for module in runner.model.modules() if type(module) is VocabParallelEmbedding]
    if not tables or tables[0].tp_size > 1 or runner.model_config.enable_prompt_embeds:
        return None
    if type(getattr(tables[0], "weight", None)) is not torch.nn.Parameter:
        return None
    # A draft that is missing is computed as token 0.
    return Twins(lambda: tables[0].weight, placeholders=[0])


def _rank_guard(
    worker: Any, caches: Caches, settings: Settings, twins: Twins | None, weights: RankWeights | None
) -> RankGuard:
    return RankGuard(
        caches.groups,
        rank=worker.rank,
        scrub_period=settings.scrub_period,
        twins=twins,
        states=[part.group for part in caches.states],
        weights=weights,
    )


@torch.inference_mode()
def reserve_memory(worker: Any, settings: Settings) -> None:
    """Guards that read nothing, so that vLLM leaves room for the real ones as it sizes its cache."""
    check_runner(runner := worker.model_runner)
    weights, _, _ = seal_weights(worker, settings)
    caches = read_caches(worker, prove=False)
    runner.kvcanary = _rank_guard(worker, caches, settings, None, weights), Batches(runner, caches)


@torch.inference_mode()
def start_worker(worker: Any, settings: Settings) -> Coverage:
    show_logs()
    check_runner(runner := worker.model_runner)
    runner.kvcanary = None
    caches, twins = read_caches(worker, prove=True), _twins(runner)
    weights, sealed, unsealed = seal_weights(worker, settings)
    rank = _rank_guard(worker, caches, settings, twins, weights)
    runner.kvcanary = guard = WorkerGuard(worker, rank, caches, Fuse(settings.mode))
    unguarded = caches.unguarded + ([] if twins else ["a store that is skipped in every layer"])
    unguarded += unread_logits(runner)
    layers = sorted({layer for group in rank.groups for layer in group.layers})
    state_layers = sorted({layer for part in caches.states for layer in part.group.layers})
    return Coverage(caches.numbers, layers, unguarded + unsealed, guard.nbytes, state_layers, sealed)


@torch.inference_mode()
def audit(worker: Any, prefixes: Sequence[Prefix]) -> Pending:
    guard: WorkerGuard = worker.model_runner.kvcanary
    return guard.audit(prefixes)


def unseal(worker: Any) -> None:
    worker.model_runner.kvcanary.unseal()


class WorkerGuard:
    offloaded: OffloadedRecords
    """Only with a connector."""

    def __init__(self, worker: Any, rank: RankGuard, caches: Caches, fuse: Fuse) -> None:
        runner = worker.model_runner
        self.rank, self._batches, self._fuse = rank, Batches(runner, caches), fuse
        self.nbytes = rank.nbytes + self._batches.nbytes
        self._drafted = (
            DraftedStates(runner, caches.states) if caches.states and runner.speculator is not None else None
        )
        self._state_tables = self._drafted or StateTables(runner, [part.number for part in caches.states])
        self._scheduled: Any = None
        """The SchedulerOutput that is being executed, if it has orders."""
        self._inputs: Any = None
        self._metadata: Any = None
        self._numbers = caches.numbers
        self._landings: Landings | None = None
        self._open: Check | None = None
        self._unjoined: Check | None = None
        self._unreported: list[Check | Landing] = []
        self._hooks = Hooks()
        self._logits = LogitsWatch(runner, self._hooks, fuse)
        wrap = self._hooks.wrap
        wrap(runner, "execute_model", self._execute)
        wrap(runner, "prepare_attn", self._prepare)
        wrap(runner, "pool" if runner.is_pooling_model else "sample_tokens", self._sample)
        wrap(runner, "shutdown", self._shutdown)
        if runner.speculator is not None:
            wrap(runner, "postprocess_sampled", self._before_drafting)
        if caches.states or self._batches.compressed:
            wrap(runner.model_state, "prepare_attn", self._prepare_layers)
        if has_kv_transfer_group():
            wrap(get_kv_transfer_group(), "wait_for_layer_load", self._wait_for_layer)
        if rank.weights:
            follow_weights(worker, rank.weights, self._hooks, fuse)

    def unseal(self) -> None:
        if self.rank.weights:
            self._fuse.run(self.rank.weights.unseal)

    def audit(self, prefixes: Sequence[Prefix]) -> Pending:
        check = self._fuse.run(self.rank.audit, prefixes)
        return Pending(lambda: (check and self._fuse.run(check.report, counts=True)) or self._fault())

    def digest(self, subject: Prefix | Load, shard: int) -> Pending:
        self._fuse.run(self._join)
        digests = self._fuse.run(RunDigests, self.rank, subject, shard)
        return Pending(lambda: (digests and self._fuse.run(digests.report)) or self._fault())

    def _fault(self) -> Report | None:
        return (
            None if self._fuse.fault is None else Report(fault=f"rank {self.rank.rank}: {self._fuse.fault}")
        )

    def _execute(self, original: Original, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        self._fuse.run(self._before_step, scheduled)
        try:
            result = original(scheduled, *args, **kwargs)
            self._fuse.run(self._after_step)
        finally:
            # A step that is dropped while open leaves its new slots without records.
            self._scheduled = self._inputs = self._metadata = self._open = self._landings = None
        return result

    def _prepare(self, original: Original, inputs: Any) -> Any:
        result = original(inputs)
        self._inputs = inputs
        if self._scheduled is None:
            return result
        if self._scheduled.kvcanary.loads:
            self._fuse.run(self._expect_loads)
        elif not self._batches.compressed:
            self._fuse.run(self._begin)
        return result

    def _prepare_layers(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """By now the runner has copied each state to the block in which the forward goes on with it."""
        metadata = original(*args, **kwargs)
        if self._scheduled is not None:
            self._metadata = metadata
            self._fuse.run(self._before_forward)
        return metadata

    def _wait_for_layer(self, original: Original, layer_name: str) -> None:
        original(layer_name)
        if self._landings is not None:
            self._fuse.run(self._landings.note, layer_name)

    def _before_drafting(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """A drafter reuses the buffers that the step reads."""
        result = original(*args, **kwargs)
        self._fuse.run(self._record_drafted_states)
        self._fuse.run(self._join)
        return result

    def _sample(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        pending = original(*args, **kwargs)
        checks, self._unreported = self._unreported, []
        if pending is None or not (checks or self._fuse.fault):
            return pending
        return Pending(lambda: self._add_reports(pending.get_output(), checks), pending)

    def _shutdown(self, original: Original) -> None:
        """The Guards would keep the cache's memory alive."""
        self._unjoined, self._logits.check, self._unreported = None, None, []
        self.rank.close()
        self._hooks.remove()
        original()

    def _join(self) -> None:
        if self._unjoined is not None:
            self._unjoined.done()
            self._unjoined = None

    def _before_step(self, scheduled: Any) -> None:
        self._join()
        orders: Orders | None = getattr(scheduled, "kvcanary", None)
        if orders is not None:
            self._scheduled = scheduled
            if orders.moves:
                self.offloaded.follow(orders.moves)
            if scheduled.kv_cache_block_copies and not orders.loads:
                self._follow_copies()

    def _follow_copies(self) -> None:
        self.rank.copy_blocks(0, *zip(*self._scheduled.kv_cache_block_copies, strict=True))

    def _begin(self) -> None:
        scheduled, inputs, hits = self._scheduled, self._inputs, None
        if scheduled.scheduled_new_reqs:
            hits = self._batches.admit(
                scheduled.scheduled_new_reqs, scheduled.kvcanary.arrivals, inputs.req_ids
            )
        batches = self._batches.describe(inputs, self._metadata)
        if self.rank.weights:
            self.rank.weights.begin(bool(scheduled.scheduled_new_reqs))
        self._open = self.rank.begin(inputs.req_ids, batches, hits)

    def _expect_loads(self) -> None:
        written = self._batches.written(self._inputs)
        self._landings = Landings(self.rank, self._numbers, self._scheduled.kvcanary.loads, written)

    def _before_forward(self) -> None:
        if self._batches.compressed and not self._scheduled.kvcanary.loads:
            self._begin()
        if self.rank.states and self._open is not None:
            self._open.verify_states(self._state_tables.describe(self._inputs, self._metadata))

    def _record_drafted_states(self) -> None:
        if self._drafted is not None and self._unjoined is not None:
            self._unjoined.record_states(self._drafted.commit())

    def _after_step(self) -> None:
        if self._scheduled is None:
            return
        orders: Orders = self._scheduled.kvcanary
        if orders.loads:
            # A connector may fill its pages during the forward, so all else waits until they have records.
            self._unreported += map(self.rank.adopt, orders.loads)
            if self._scheduled.kv_cache_block_copies:
                self._follow_copies()
            if self._inputs is not None:
                self._begin()
        if self._open is not None:
            if self.rank.weights:  # first, so that the step's verdict waits for it
                self.rank.weights.end()
            self._unjoined = self._logits.check = self._open.end()
            self._unreported.append(self._open)
        if self._landings is not None:
            self._unreported += self._landings.end(self._scheduled.scheduled_new_reqs)
        if self.rank.steps != orders.step:
            raise RuntimeError(
                f"the scheduler has asked for {orders.step} checks, and {self.rank.steps} have run"
            )

    def _add_reports(self, output: Any, checks: list[Check | Landing]) -> Any:
        """On the thread that waits for the sampled tokens."""
        reports = [report for check in checks if (report := self._fuse.run(check.report))]
        if fault := self._fault():
            reports.append(fault)
        return with_reports(output, reports) if reports else output
