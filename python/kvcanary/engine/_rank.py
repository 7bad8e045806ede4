"""The worker's half: one rank's Guards, and their findings in the engine's terms."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn.utils.rnn import pad_sequence

from kvcanary.engine._groups import LayerGroup
from kvcanary.engine._report import Report
from kvcanary.engine._results import EngineViolation
from kvcanary.engine._settings import ScrubPeriod
from kvcanary.engine._twins import Twins
from kvcanary.engine._upload import upload
from kvcanary.guard._batch import Batch
from kvcanary.guard._guard import Guard
from kvcanary.guard._results import Damage, Stats, Verdict, Violation
from kvcanary.guard._step import Step
from kvcanary.ops._types import VerifyPlan

_STEPS_BETWEEN_COUNTS = 64
_STEPS_TO_KEEP_NAMES = 64
_SLOTS_PER_MOVE = 65536
_COUNTERS = [field.name for field in fields(Stats) if field.name != "steps"]  # the scheduler counts forwards


def _default_period(group: LayerGroup) -> int:
    """Only what is found before a token leaves can be healed. For a page, that takes a row of each 16 tokens a step."""
    return min(128, 16 * len(group.layers))


class Prefix(NamedTuple):
    """The positions of a request that are in the cache, as the scheduler sees them."""

    request_id: str
    tables: Sequence[Sequence[int] | torch.Tensor]
    """For each guarded group, a list of its blocks or a tensor of its pages."""
    length: int
    identity: int = 0
    looks_back: bool = False
    """In a ring, audit the window that its last token has read, not the one that the next will."""
    tokens: Sequence[int] = ()
    """What an audit is to compare, if no step has."""


class Load(NamedTuple):
    """A prefix whose positions from `start` on came from outside, with no records."""

    prefix: Prefix
    start: int
    tokens: Sequence[int]


class Check:
    """One step of each Guard."""

    __slots__ = ("_rank", "_steps", "step")

    def __init__(self, rank: "RankGuard", step: int, steps: list[Step]) -> None:
        self._rank, self.step, self._steps = rank, step, steps

    def end(self, error: BaseException | None = None) -> "Check":
        """After the forward, with what it raised."""
        for step in self._steps:
            step.__exit__(None if error is None else type(error), error, None)
        return self

    def done(self) -> "Check":
        for step in self._steps:
            step.done()
        return self

    def report(self, *, counts: bool = False) -> Report | None:
        """Waits for this check alone, on any thread. Most steps have nothing to report."""
        verdicts = [step.verdict() for step in self._steps]
        if counts or self.step % _STEPS_BETWEEN_COUNTS == 0 or not all(verdict.ok for verdict in verdicts):
            return self._rank.report(self.step, verdicts)
        return None


class RankGuard:
    """Checks are numbered from 1, whether they are steps of the engine, audits or adoptions.

    `twins` is None where the embeddings cannot be read. Skipped stores are then not looked for.
    """

    def __init__(
        self, groups: Sequence[LayerGroup], *, rank: int, scrub_period: ScrubPeriod, twins: Twins | None
    ) -> None:
        self.groups, self.rank, self._twins, self._scrub_period = groups, rank, twins, scrub_period
        self.device = groups[0].first_view.device
        self._address = groups[0].first_view.data_ptr()
        self.guards = [self._make_guard(group) for group in groups]
        self.steps = 0
        self._earlier_steps = 0
        """Those that ran before the present Guards were made."""
        self._names: list[tuple[int, Sequence[str]]] = [(0, ())] * _STEPS_TO_KEEP_NAMES
        self._reporting = threading.Lock()
        self._counted: Counter[str] = Counter()
        self._harmless: set[tuple[int, int, int | None, int | None]] = set()
        """The group, step, request and position of each stale slot that a twin token explains."""
        self._harmed: set[tuple[int, int, int | None]] = set()
        """The group, step and request of each other violation."""

    @property
    def nbytes(self) -> int:
        return sum(guard.nbytes for guard in self.guards)

    def begin(
        self, request_ids: Sequence[str], batches: Sequence[Batch], audit: torch.Tensor | None
    ) -> Check:
        """Before a forward. Each group's batch has the requests in this order, and no `request_ids`."""
        self.steps += 1
        self._names[self.steps % _STEPS_TO_KEEP_NAMES] = self.steps, request_ids
        steps = [
            guard.step(batch, audit=audit).__enter__()
            for guard, batch in zip(self.guards, batches, strict=True)
        ]
        return Check(self, self.steps, steps)

    def audit(self, prefixes: Sequence[Prefix]) -> Check:
        """Checks every byte, after all the steps that have begun. The blocks may be reused at once."""
        count, longest = len(prefixes), max(prefix.length for prefix in prefixes)
        known = np.full((count, longest) if any(prefix.tokens for prefix in prefixes) else (1, 1), -1)
        for row, prefix in zip(known, prefixes, strict=False):
            row[: len(prefix.tokens)] = prefix.tokens
        parts: list[ArrayLike] = [[prefix.identity for prefix in prefixes], np.zeros(count + 1), known]
        on_device = isinstance(prefixes[0].tables[0], torch.Tensor)
        for index, group in enumerate(self.groups):
            ends = [
                prefix.length - (prefix.looks_back and group.ring_size is not None) for prefix in prefixes
            ]
            parts += [[] if on_device else self._table(index, prefixes), ends, group.ring_starts(ends)]
        identities, starts, history, *by_group = upload(parts, self.device)
        tables = by_group[::3]
        if on_device:
            rows: Any = zip(*(prefix.tables for prefix in prefixes), strict=True)
            tables = [pad_sequence(list(each), batch_first=True, padding_value=-1) for each in rows]
        history, nothing = history.view(known.shape).expand(count, longest), starts[:0]
        batches = [
            Batch(
                block_table=table.view(count, -1),
                prefix_lens=lengths,
                identities=identities,
                history=history,
                ring_starts=ring_starts if len(ring_starts) else None,
                query_starts=starts,
                tokens=nothing,
                positions=nothing,
                slots=nothing,
            )
            for table, lengths, ring_starts in zip(tables, by_group[1::3], by_group[2::3], strict=True)
        ]
        everything = torch.ones(count, dtype=torch.bool, device=self.device)
        return self.begin([prefix.request_id for prefix in prefixes], batches, everything).end().done()

    def adopt(self, load: Load) -> Check:
        """Records loaded positions as they are now, as if a forward had just written them. Not for rings."""
        prefix, batches = load.prefix, []
        for index, group in enumerate(self.groups):
            # A window's older pages are gone, so its chain is computed from the first token.
            first = 0 if group.window else load.start
            table, size = self._table(index, [prefix])[0], group.first_view.shape[1]
            positions = np.arange(first, prefix.length)
            slots = np.where(positions < load.start, -1, table[positions // size] * size + positions % size)
            parts = [table, [first], [prefix.identity], [0, len(positions)], load.tokens, positions, slots]
            table_, lengths, identities, starts, tokens, positions_, slots_ = upload(parts, self.device)
            batches.append(
                Batch(
                    block_table=table_[None],
                    prefix_lens=lengths,
                    identities=identities,
                    history=tokens[None],
                    query_starts=starts,
                    tokens=tokens[first : prefix.length],
                    positions=positions_,
                    slots=slots_,
                )
            )
        return self.begin([prefix.request_id], batches, None).end().done()

    def copy_blocks(self, pool: int, source: Sequence[int], target: Sequence[int]) -> None:
        for group, guard in zip(self.groups, self.guards, strict=True):
            if group.pool == pool:
                guard.copy_pages(*upload([group.pages_of(source), group.pages_of(target)], self.device))

    def new_records(self, index: int, count: int, device: torch.device | str) -> torch.Tensor:
        """Room for so many slots' records, in a form that only this group's Guard can take back."""
        return torch.empty(count, self.guards[index]._format.row_words, dtype=torch.int64, device=device)

    def records(self, index: int, slots: torch.Tensor) -> torch.Tensor:
        """Unlike an export, it hashes nothing and does not wait."""
        rows = self.new_records(index, len(slots), self.device)
        self.guards[index]._native.gather(slots.to(self.device), False, True, rows)
        return rows

    def restore_records(
        self, index: int, slots: torch.Tensor, rows: torch.Tensor, known: torch.Tensor
    ) -> None:
        """`rows` and `known` are on the host. A slot that is not `known` is left as it is."""
        rows_, known_ = upload([rows, known], self.device)
        targets = slots.to(self.device).masked_fill(known_ == 0, -1)
        self.guards[index]._native.scatter(targets, False, True, rows_.view(rows.shape))

    def sweep(self, index: int, stretches: Sequence[torch.Tensor], positions: Sequence[range]) -> None:
        """Checks slots that no request holds, in stretches of consecutive positions. `settle` has the findings."""
        slots = torch.cat(list(stretches))
        firsts = np.cumsum([0, *map(len, positions[:-1])])
        expected, firsts_ = upload(
            [np.concatenate([np.array(each) for each in positions]), firsts], self.device
        )
        plan = VerifyPlan.allocate(verify_capacity=len(slots), device=self.device)
        plan.verify_slot_indices.copy_(slots)
        plan.verify_expected_positions.copy_(expected)
        plan.verify_prev_slot_indices.copy_(slots.roll(1)).index_fill_(0, firsts_, -1)
        plan.verify_num_valid.fill_(len(slots))
        self.guards[index].sweep(plan)

    def follow_memory(self) -> None:
        """If the cache has come back at another address, new Guards take the records over. `settle` first."""
        if self._address == (address := self.groups[0].first_view.data_ptr()):
            return
        for index, (group, old) in enumerate(zip(self.groups, self.guards, strict=True)):
            new, (count, size) = self._make_guard(group), group.first_view.shape[:2]
            for pages in torch.split(
                torch.arange(count, device=self.device), max(_SLOTS_PER_MOVE // size, 1)
            ):
                new.restore_pages(pages, old.export_pages(pages))
            self.guards[index] = new
        self._address, self._earlier_steps = address, self.steps
        self._counted.clear()

    def settle(self) -> Report:
        """Waits for the device, for the exact counts. Every check's own report comes first."""
        report = Report(self.steps)
        with self._reporting:
            for index, guard in enumerate(self.guards):
                self._add_violations(index, guard.drain(), report)
            report.counts = self._new_counts()
        return report

    def report(self, step: int, verdicts: Sequence[Verdict]) -> Report:
        report = Report(step)
        with self._reporting:
            for index, verdict in enumerate(verdicts):
                self._add_violations(index, self.guards[index].poll(), report)
                self._add_verdict(index, step, verdict, report)
            self._harmless = {key for key in self._harmless if key[1] > step}
            self._harmed = {key for key in self._harmed if key[1] > step}
            report.counts = self._new_counts()
        return report

    def close(self) -> None:
        """Lets go of the cache's memory."""
        self.groups, self.guards = (), []

    def _make_guard(self, group: LayerGroup) -> Guard:
        return Guard(
            group.sources,
            reserved_pages=group.reserved_pages,
            scrub_period=_default_period(group) if self._scrub_period == "auto" else self._scrub_period,
            window=group.window,
            ring_size=group.ring_size,
            check_stale_bytes=self._twins is not None,
            on_violation=lambda _: None,  # `report` takes them
        )

    def _renumbered(self, step: int) -> int:
        """A present Guard's step as a check. 0 means that nothing is known."""
        return step and step + self._earlier_steps

    def _table(self, index: int, prefixes: Sequence[Prefix]) -> np.ndarray:
        given, pages_of = [prefix.tables[index] for prefix in prefixes], self.groups[index].pages_of
        rows = [row.tolist() if isinstance(row, torch.Tensor) else pages_of(row) for row in given]
        table = np.full((len(rows), max(1, *map(len, rows))), -1)
        for number, row in enumerate(rows):
            table[number, : len(row)] = row
        return table

    def _name(self, step: int, request: int | None) -> str | None:
        known, request_ids = self._names[step % _STEPS_TO_KEEP_NAMES]
        return request_ids[request] if known == step and request is not None else None

    def _add_violations(self, index: int, violations: Sequence[Violation], report: Report) -> None:
        """They may be of a later step, which has run while this one's tokens were on their way."""
        group = self.groups[index]
        for found in violations:
            date = found.last_good_step and self._renumbered(found.last_good_step)
            violation = replace(found, step=self._renumbered(found.step), last_good_step=date)
            if self._twins and self._twins.explain(violation):
                self._harmless.add((index, violation.step, violation.request, violation.position))
                self._counted["violations_found"] += violation.count  # so that it is no gain
                continue
            self._harmed.add((index, violation.step, violation.request))
            name = self._name(violation.step, violation.request)
            layers = [layer for layer, views in group.layers.items() if views.keys() & violation.sources]
            described = EngineViolation(
                **{field.name: getattr(violation, field.name) for field in fields(Violation)},
                request_id=name,
                layers=tuple(layers or group.layers),
                affected=() if name is None else (name,),
            )
            block = None if violation.page is None else group.block_of(violation.page)
            report.violations.append((self.rank, block, described))

    def _add_verdict(self, index: int, step: int, verdict: Verdict, report: Report) -> None:
        # A request's position is its first bad one, so if that is harmless, only its other new tokens can be bad.
        damaged = {
            name: Damage(position, self._renumbered(last_good_step))
            for request, (position, last_good_step) in verdict.requests.items()
            if (name := self._name(step, request)) is not None
            and (
                (index, step, request) in self._harmed
                or (index, step, request, position) not in self._harmless
            )
        }
        if verdict.requests and not damaged:
            return
        for name, damage in damaged.items():
            report.add_damage(name, damage)
        report.blocks.update(map(self.groups[index].block_of, verdict.pages))

    def _new_counts(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for guard in self.guards:
            stats = guard.stats(wait=False)
            totals.update({name: getattr(stats, name) for name in _COUNTERS})
        gained = totals.copy()
        gained.subtract(self._counted)
        self._counted = totals
        return gained
