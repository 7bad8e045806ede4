"""One rank's checks: around each forward, and of what requests take from the cache or leave in it."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from kvcanary.engine._check import Check
from kvcanary.engine._prefixes import Load, Prefix
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._report import Report
from kvcanary.engine._settings import Settings
from kvcanary.engine._twins import Twins
from kvcanary.engine._weights import RankWeights
from kvcanary.integrations.sglang._healing._batches import Batches
from kvcanary.integrations.sglang._healing._caches import read_caches
from kvcanary.integrations.sglang._healing._early_reads import Landings
from kvcanary.integrations.sglang._healing._logits import read_logits
from kvcanary.integrations.sglang._healing._state_checks import StateChecks
from kvcanary.integrations.sglang._healing._states import read_states
from kvcanary.integrations.sglang._healing._streams import Streams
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
    def __init__(self, scheduler: Any, settings: Settings, rank: int) -> None:
        self._scheduler, self._table = scheduler, scheduler.req_to_token_pool.req_to_token
        self.caches, twins = read_caches(scheduler), _twins(scheduler)
        groups = [cache.group for cache in self.caches]
        self.batches = Batches(scheduler, self.caches)
        self.targets = slice(len(groups) - self.batches.has_drafter)
        """The caches that the target's forward writes to."""
        weights, self.sealed, unsealed = seal_weights(scheduler, settings, rank, self._table.device)
        self.states, unfollowed = read_states(scheduler)
        self.rank = RankGuard(
            groups,
            rank=rank,
            scrub_period=settings.scrub_period,
            twins=twins,
            states=self.states,
            weights=weights,
        )
        self.streams = streams = Streams(scheduler, self.rank.device, self.targets)
        self.state_checks = StateChecks(scheduler, self.rank.states, streams) if self.rank.states else None
        self.updates = WeightUpdates(scheduler.weight_updater, weights, streams.in_turn) if weights else None
        self.nbytes = self.rank.nbytes + self.batches.nbytes
        self.unguarded = [] if twins else ["a store that is skipped in every layer"]
        if scheduler.draft_worker is not None and not (
            scheduler.spec_algorithm.is_ngram() or self.batches.has_drafter
        ):
            self.unguarded.insert(0, "the drafter's layers")
        self.unguarded += unfollowed + unsealed
        self.counts: Counter[str] = Counter()
        self.exits: list[Holding] = []
        self.hits: list[Holding] = []
        self.loads: list[Load] = []
        """Pages with no records, which land during the next forward."""
        self.landings = Landings(self.rank)
        self._pending: deque[tuple[Check, Sequence[Holding], bool]] = deque()
        self._described: Any = None
        self._open: Check | None = None
        self._drafting: Check | None = None
        self._weights: RankWeights | None = None
        """If the open step checks them."""

    def holdings(self) -> Iterator[Holding]:
        """All that wait for an audit, or for its result."""
        for _, holdings, _ in self._pending:
            yield from holdings
        yield from self.exits + self.hits

    def prefix(self, request: Any, slots: torch.Tensor, tokens: Sequence[int] = ()) -> Prefix:
        tables = [cache.pages_of(slots) for cache in self.caches]
        return Prefix(request.rid, tables, len(slots), self.batches.identity_of(request), tokens=tokens)

    def holding(self, request: Any, hit: int = 0) -> Holding:
        """All that has been computed for it, or is being. With `hit`, that many positions and their tokens."""
        slots = self._table[request.kv.req_pool_idx, : hit or request.kv.kv_committed_len].clone()
        prefix = self.prefix(request, slots, request.full_untruncated_fill_ids[:hit])
        return Holding(request, prefix, request.kv.cache_protected_len)

    def leave_beams(self, group: Any) -> None:
        """Before the group gives up all its rows but the prompt."""
        self.streams.fence()
        leader = group.leader
        rows = self._table[group.all_rows, : leader.kv.kv_committed_len]
        self.exits += [
            Holding(leader, self.prefix(leader, row), leader.kv.cache_protected_len) for row in rows
        ]

    def begin(self, batch: Any, inputs: Any, arrivals: Sequence[tuple[Any, int]]) -> None:
        self.streams.join()
        if arrivals:
            self.batches.admit([request for request, _ in arrivals])
        self._described = self.batches.names(batch), self.batches.describe(inputs), None
        self._weights = self.rank.weights if self.updates and self.updates.are_checked_in(batch) else None
        if self._weights:
            self._weights.begin(bool(arrivals))
        self._open = None if self.loads else self.rank.begin(*self._described)
        if self.landings.expected:
            self.landings.begin(batch.hicache_consumer_index)
        if self.state_checks is not None:
            self.state_checks.begin(self._open, batch, inputs, self._described[1][0])

    def end(self, batch: Any, inputs: Any, output: Any) -> None:
        if self.state_checks is not None:
            self.state_checks.end()
        if self._open is None:
            self._pending += [(self.rank.adopt(load), (), False) for load in self.loads]
            self.loads.clear()
            self._open = self.rank.begin(*self._described)
        # These come first, so that the step's verdict waits for them.
        read_logits(self._open, batch, inputs, output, self._described[1][0])
        if self._weights:
            self._weights.end()
        check, self._open = self._open, None
        self.streams.end(check)
        self._drafting = check if self.batches.has_drafter else None
        self._pending.append((check, (), False))
        self.landings.end(each.prefix for each in self.hits)
        self.counts["steps"] += 1

    def end_drafting(self) -> None:
        """Once the drafts have been judged, and the drafter has caught up with the last forward."""
        if self.state_checks is not None:
            self.state_checks.end_drafting()
        if self._drafting is not None:
            with self.streams.in_turn():
                self._drafting.end(slice(-1, None)).done()
            self._drafting = None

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
        with self.streams.in_turn():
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
        return [*map(Result, self.landings.reports(through, [each.report for each in results])), *results]

    def follow_move(self, index: int, target: torch.Tensor, source: torch.Tensor) -> None:
        """SGLang pads both lists with slot 0."""
        self.streams.join()
        padding = (target == 0) | (source == 0)
        self.rank.guards[index].copy_slots(source.masked_fill(padding, -1), target.masked_fill(padding, -1))
