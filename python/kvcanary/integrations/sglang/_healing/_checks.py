"""One rank's checks: around each forward, and of what requests take from the cache or leave in it."""

import contextlib
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from kvcanary.engine._check import Check
from kvcanary.engine._prefixes import Load, Prefix
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._report import Report
from kvcanary.engine._settings import Settings
from kvcanary.engine._states import StateAccess
from kvcanary.engine._twins import Twins
from kvcanary.engine._weights import RankWeights
from kvcanary.integrations.sglang._healing._batches import Batches
from kvcanary.integrations.sglang._healing._caches import read_caches
from kvcanary.integrations.sglang._healing._early_reads import Landing
from kvcanary.integrations.sglang._healing._logits import read_logits
from kvcanary.integrations.sglang._healing._states import STATES, StateTable, read_states
from kvcanary.integrations.sglang._healing._weights import WeightUpdates, seal_weights

_TABLE_CELLS_PER_AUDIT = 2**24


@dataclass
class Holding:
    """The slots that a request held at one moment. Its row in SGLang's table is rewritten at once."""

    request: Any
    prefix: Prefix
    published: int
    """How many of its positions the tree had."""


@dataclass
class Result:
    report: Report | None
    holdings: Sequence[Holding] = ()
    clears: bool = False
    """Whether, if it is clean, it vouches for all that those requests had read."""
    step: int = 0


def kept(slots: torch.Tensor) -> torch.Tensor:
    """SGLang may free it while the current stream is yet to read it."""
    if slots.is_cuda:
        slots.record_stream(torch.cuda.current_stream(slots.device))
    return slots


def _twins(scheduler: Any) -> Twins | None:
    """Only where this rank has all the embeddings, and they are all that a prompt can bring."""
    model = scheduler.tp_worker.model_runner.model
    tables = [module for module in model.modules() if type(module) is VocabParallelEmbedding]
    # Without the radix cache, a prompt may be embeddings.
    if not tables or tables[0].tp_size > 1 or scheduler.disable_radix_cache:
        return None
    if (
        scheduler.model_config.is_multimodal
        or type(getattr(tables[0], "weight", None)) is not torch.nn.Parameter
    ):
        return None
    return Twins(lambda: tables[0].weight)


class Checks:
    """They run on the stream of the forwards, in order. The scheduler's own stream may be ahead of it."""

    def __init__(self, scheduler: Any, settings: Settings, rank: int) -> None:
        self._scheduler, self._table = scheduler, scheduler.req_to_token_pool.req_to_token
        self.caches, twins = read_caches(scheduler), _twins(scheduler)
        groups = [cache.group for cache in self.caches]
        self._has_drafter = groups[-1].is_drafters
        self.targets = slice(len(groups) - self._has_drafter)
        """The caches that the target's forward writes to."""
        weights, self.sealed, unsealed = seal_weights(scheduler, settings, rank, self._table.device)
        self.states, unfollowed = read_states(scheduler)
        self._state_table = StateTable(scheduler) if self.states else None
        self.rank = RankGuard(
            groups,
            rank=rank,
            scrub_period=settings.scrub_period,
            twins=twins,
            states=self.states,
            weights=weights,
        )
        self.updates = WeightUpdates(scheduler.weight_updater, weights, self.in_turn) if weights else None
        self.batches = Batches(scheduler, self.caches)
        self.nbytes = self.rank.nbytes + self.batches.nbytes
        self.unguarded = [] if twins else ["a store that is skipped in every layer"]
        if scheduler.draft_worker is not None and not (
            scheduler.spec_algorithm.is_ngram() or self._has_drafter
        ):
            self.unguarded.insert(0, "the drafter's layers")
        self.unguarded += unfollowed + unsealed
        self._on_gpu = self.rank.device.type == "cuda"
        if self._on_gpu:
            torch.cuda.synchronize(self.rank.device)
        self.counts: Counter[str] = Counter()
        self.exits: list[Holding] = []
        self.hits: list[Holding] = []
        self.loads: list[Load] = []
        """Pages with no records, which land during the next forward."""
        self.loading: dict[int, torch.Tensor | None] = {}
        """By SGLang's number of a load, the slots with records that it fills."""
        self.landing: Landing | None = None
        """During the forward that waits for one."""
        self._landed: deque[Landing] = deque()
        self._pending: deque[tuple[Check, Sequence[Holding], bool]] = deque()
        self._described: Any = None
        self._open: Check | None = None
        self._unjoined: Check | None = None
        self._drafting: Check | None = None
        self._is_fenced = True
        self._weights: RankWeights | None = None
        """If the open step checks them."""
        self._unverified: StateAccess | None = None

    def holdings(self) -> Iterator[Holding]:
        """All that wait for an audit, or for its result."""
        for _, holdings, _ in self._pending:
            yield from holdings
        yield from self.exits + self.hits

    def prefix(self, request: Any, slots: torch.Tensor, tokens: Sequence[int] = ()) -> Prefix:
        tables = [cache.slots_of(slots) for cache in self.caches]
        return Prefix(request.rid, tables, len(slots), self.batches.identity_of(request), tokens=tokens)

    def holding(self, request: Any, hit: int = 0) -> Holding:
        """All that has been computed for it, or is being. With `hit`, that many positions and their tokens."""
        slots = self._table[request.kv.req_pool_idx, : hit or request.kv.kv_committed_len].clone()
        prefix = self.prefix(request, slots, request.full_untruncated_fill_ids[:hit])
        return Holding(request, prefix, request.kv.cache_protected_len)

    def leave_beams(self, group: Any) -> None:
        """Before the group gives up all its rows but the prompt."""
        self.fence()
        leader = group.leader
        rows = self._table[group.all_rows, : leader.kv.kv_committed_len]
        self.exits += [
            Holding(leader, self.prefix(leader, row), leader.kv.cache_protected_len) for row in rows
        ]

    def begin(self, batch: Any, inputs: Any, arrivals: Sequence[tuple[Any, int]]) -> None:
        self.join()
        if arrivals:
            self.batches.admit([request for request, _ in arrivals])
        self._described = self.batches.names(batch), self.batches.describe(inputs), None
        self._weights = self.rank.weights if self.updates and self.updates.are_checked_in(batch) else None
        if self._weights:
            self._weights.begin(bool(arrivals))
        self._open = None if self.loads else self.rank.begin(*self._described)
        if self.loading and (slots := self.loading.pop(batch.hicache_consumer_index, None)) is not None:
            self.landing = Landing(self.rank, kept(slots))
        if self._state_table is not None:
            self._unverified = self._state_table.describe(batch, inputs, self._described[1][0])
            if inputs.forward_mode.is_decode() or inputs.forward_mode.is_target_verify():
                self.verify_states()

    def verify_states(self) -> None:
        """Once they are in place: a prefill's forward begins by zeroing some, and by copying checkpoints to others."""
        if self._unverified is not None and self._open is not None:
            self._open.verify_states((self._unverified,))
            self._unverified = None

    def end(self, batch: Any, inputs: Any, output: Any) -> None:
        if self._unverified is not None:
            raise RuntimeError("a prefill has run without the call that puts its recurrent states in place")
        if self._open is None:
            self._pending += [(self.rank.adopt(load), (), False) for load in self.loads]
            self.loads.clear()
            self._open = self.rank.begin(*self._described)
        # These come first, so that the step's verdict waits for them.
        read_logits(self._open, batch, inputs, output, self._described[1][0])
        if self._weights:
            self._weights.end()
        self._unjoined, self._open = self._open.end(self.targets), None
        self._drafting = self._unjoined if self._has_drafter else None
        self._pending.append((self._unjoined, (), False))
        if self.landing is not None:
            self.landing.end(self.rank.steps, (each.prefix for each in self.hits))
            self._landed.append(self.landing)
            self.landing = None
        self._is_fenced = False
        self.counts["steps"] += 1

    def end_drafting(self) -> None:
        """Once the drafts have been judged, and the drafter has caught up with the last forward."""
        if self._state_table is not None and self._state_table.awaits_commit:
            raise RuntimeError("drafts were verified without the call that keeps the accepted ones' states")
        if self._drafting is not None:
            with self.in_turn():
                self._drafting.end(slice(-1, None)).done()
            self._drafting = None

    def join(self) -> None:
        """On the stream of the forwards. Until then, the last step's bytes are read beside the sampling."""
        if self._unjoined is not None:
            self._unjoined.done(self.targets)
            self._unjoined = None

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        """What runs inside comes after all that either stream has been given."""
        forwards = self._scheduler.forward_stream
        if self._on_gpu:
            forwards.wait_stream(torch.cuda.current_stream(self.rank.device))
        with torch.cuda.stream(forwards) if self._on_gpu else contextlib.nullcontext():
            self.join()
            yield

    def fence(self) -> None:
        """Before the scheduler rewrites tables that a step in flight reads. It does not wait for our kernels."""
        if self._is_fenced:
            return
        with self.in_turn():
            self._is_fenced = True
        if self._on_gpu:
            self._scheduler.wait_for_launched_forward()

    def send_audits(self) -> None:
        """Before anything can write to slots that have been given up."""
        if self.exits:
            self.counts["exits_audited"] += len(self.exits)
            self.audit(self.exits, clears=True)
            self.exits = []
        if self.hits:
            self.counts["hits_audited"] += len(self.hits)
            self.audit(self.hits, clears=False)
            self.hits = []

    def audit(self, holdings: Sequence[Holding], *, clears: bool) -> None:
        waiting = sorted(holdings, key=lambda holding: -holding.prefix.length)
        with self.in_turn():
            while waiting and (longest := waiting[0].prefix.length):
                count = max(_TABLE_CELLS_PER_AUDIT // longest, 1)
                part, waiting = waiting[:count], waiting[count:]
                self._pending.append((self.rank.audit([each.prefix for each in part]), part, clears))

    def results(self, through: int | None = None) -> list[Result]:
        """Waits for the checks up to that one, or for all."""
        results = []
        while self._pending and (through is None or self._pending[0][0].step <= through):
            check, holdings, clears = self._pending.popleft()
            results.append(Result(check.report(counts=clears), holdings, clears, check.step))
        while self._landed and (through is None or self._landed[0].step <= through):
            damaged = {name for each in results if each.report for name in each.report.requests}
            results.insert(0, Result(self._landed.popleft().report(damaged)))
        return results

    def follow_move(self, index: int, target: torch.Tensor, source: torch.Tensor) -> None:
        """SGLang pads both lists with slot 0."""
        self.join()
        padding = (target == 0) | (source == 0)
        self.rank.guards[index].copy_slots(source.masked_fill(padding, -1), target.masked_fill(padding, -1))

    def keep_states(self, slots: torch.Tensor) -> None:
        """Between forwards, as the tree takes these states or copies of them."""
        assert self.rank.states is not None
        with self.in_turn():
            self.rank.states.checkpoint(STATES, kept(slots))

    def follow_commit(self, told: Mapping[str, Any]) -> None:
        """Of the states after the accepted drafts. `told` has that call's arguments."""
        assert self._state_table is not None
        assert self.rank.states is not None
        names = ("last_correct_step_indices", "mamba_track_indices", "mamba_steps_to_track")
        self._state_table.commit(self.rank.states, *(told[name] for name in names))

    def follow_state_copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        assert self.rank.states is not None
        if self._open is not None:  # from a checkpoint, as a forward begins
            self.rank.states.copy(STATES, kept(source), kept(target))
            return
        self.keep_states(source)
        with self.in_turn():
            self.rank.states.copy(STATES, source, kept(target))
