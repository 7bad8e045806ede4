"""From what one rank's Guards have found to a Report in the engine's terms."""

import threading
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import fields, replace

from kvcanary.engine._budget import Budget
from kvcanary.engine._groups import LayerGroup
from kvcanary.engine._inspector import Inspector
from kvcanary.engine._report import Report
from kvcanary.engine._results import of_request
from kvcanary.engine._twins import Twins
from kvcanary.guard._guard import Guard
from kvcanary.guard._results import Damage, Stats, Verdict, Violation

_REPORTED_TO_KEEP = 256
_COUNTERS = [field.name for field in fields(Stats) if field.name != "steps"]  # the scheduler counts forwards


def _layers_with(group: LayerGroup, sources: set[str]) -> tuple[int, ...]:
    """All of them, if no source differs."""
    layers = [layer for layer, views in group.layers.items() if not sources.isdisjoint(views)]
    return tuple(layers or group.layers)


class Reporter:
    """`report` suits any thread."""

    def __init__(self, groups: Sequence[LayerGroup], rank: int, twins: Twins | None) -> None:
        self._groups, self._rank, self._twins = groups, rank, twins
        budget = Budget()
        self.inspectors = [Inspector(group, budget) for group in groups]
        self._earlier_steps = 0
        """Those that ran before the present Guards were made."""
        self.names: dict[int, Sequence[str]] = {}
        """The requests of each check that is yet to report, however many have begun since, and of recent ones."""
        self._reported: deque[int] = deque()
        self._lock = threading.Lock()
        self._counted: Counter[str] = Counter()
        self._harmless: set[tuple[int, int, int | None, int | None]] = set()
        """The group, step, request and position of each stale slot that a twin token explains."""
        self._harmed: set[tuple[int, int, int | None]] = set()
        """The group, step and request of each other violation."""

    def retire(self, step: int) -> None:
        """It has reported. A GPU may still log a repeat of its findings under its number."""
        self._reported.append(step)
        if len(self._reported) > _REPORTED_TO_KEEP:
            del self.names[self._reported.popleft()]

    def follow_new_guards(self, steps: int) -> None:
        self._earlier_steps = steps
        self._counted.clear()

    def report(self, step: int, guards: Sequence[Guard], verdicts: Sequence[Verdict]) -> Report:
        report = Report(step)
        with self._lock:
            for index, verdict in enumerate(verdicts):
                self._add_violations(index, guards[index].poll(), report)
                self._add_verdict(index, step, verdict, report)
            oldest = step - _REPORTED_TO_KEEP  # an audit may report before the forward that it follows
            self._harmless = {key for key in self._harmless if key[1] > oldest}
            self._harmed = {key for key in self._harmed if key[1] > oldest}
            report.counts = self._new_counts(guards)
        return report

    def settle(self, step: int, guards: Sequence[Guard]) -> Report:
        report = Report(step)
        with self._lock:
            for index, guard in enumerate(guards):
                self._add_violations(index, guard.drain(), report)
            report.counts = self._new_counts(guards)
        return report

    def close(self) -> None:
        self._groups, self.inspectors = (), []

    def renumbered(self, index: int, damage: Damage) -> Damage:
        """From the terms of that group's Guard to tokens and checks."""
        return Damage(
            damage.position * self._groups[index].tokens_per_row, self._as_check(damage.last_good_step)
        )

    def _as_check(self, step: int) -> int:
        """A present Guard's step as a check. 0 means that nothing is known."""
        return step and step + self._earlier_steps

    def _with_checks(self, found: Violation) -> Violation:
        date = found.last_good_step and self._as_check(found.last_good_step)
        return replace(found, step=self._as_check(found.step), last_good_step=date)

    def _name(self, step: int, request: int | None) -> str | None:
        request_ids = self.names.get(step)
        return None if request_ids is None or request is None else request_ids[request]

    def _add_violations(self, index: int, violations: Sequence[Violation], report: Report) -> None:
        """They may be of a later step, which has run while this one's tokens were on their way."""
        group, added = self._groups[index], []
        layers: dict[tuple[str, ...], tuple[int, ...]] = {}  # a flood has the same sources over and over
        for violation in map(self._with_checks, violations) if self._earlier_steps else violations:
            if self._twins and self._twins.explain(violation):
                self._harmless.add((index, violation.step, violation.request, violation.position))
                self._counted["violations_found"] += violation.count  # so that it is no gain
                continue
            self._harmed.add((index, violation.step, violation.request))
            name = self._name(violation.step, violation.request)
            if violation.sources not in layers:
                layers[violation.sources] = _layers_with(group, set(violation.sources))
            described = of_request(violation, name, layers[violation.sources])
            if group.tokens_per_row > 1 and violation.position is not None:
                described = replace(described, position=violation.position * group.tokens_per_row)
            added.append((None if violation.page is None else group.block_of(violation.page), described))
        if added:
            report.violations += [(self._rank, block, violation) for block, violation in added]
            for block, evidence in self.inspectors[index].inspect(added).items():
                report.add_evidence((self._rank, block), evidence)

    def _add_verdict(self, index: int, step: int, verdict: Verdict, report: Report) -> None:
        # A request's position is its first bad one, so if that is harmless, only its other new tokens can be bad.
        damaged = {
            self.names[step][request]: self.renumbered(index, damage)
            for request, damage in verdict.requests.items()
            if (index, step, request) in self._harmed
            or (index, step, request, damage.position) not in self._harmless
        }
        if verdict.requests and not damaged:
            return
        group = self._groups[index]
        if group.is_drafters:  # the last group
            report.drafts = damaged.keys() - report.requests.keys()
        for name, damage in damaged.items():
            report.add_damage(name, Damage(damage.position, step) if group.is_drafters else damage)
        report.blocks.update(map(group.block_of, verdict.pages))

    def _new_counts(self, guards: Sequence[Guard]) -> Counter[str]:
        totals: Counter[str] = Counter()
        for guard in guards:
            stats = guard.stats(wait=False)
            totals.update({name: getattr(stats, name) for name in _COUNTERS})
        gained = totals.copy()
        gained.subtract(self._counted)
        self._counted = totals
        return gained
