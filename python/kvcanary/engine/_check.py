"""One check on one rank, from its beginning to its report."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from kvcanary import _native
from kvcanary.engine._logits import Owner, Reading
from kvcanary.engine._report import Report, merge, note_earliest
from kvcanary.engine._states import StateAccess
from kvcanary.engine._to_host import HostResults
from kvcanary.guard._results import Damage
from kvcanary.guard._step import verdict_of

if TYPE_CHECKING:
    from kvcanary.engine._rank import RankGuard

_STEPS_BETWEEN_COUNTS = 64
_ALL = slice(None)


class Check:
    """One step of each Guard. A healthy one runs as little Python as it can: a small model's engine waits for that."""

    __slots__ = ("_damaged_states", "_rank", "_request_ids", "_steps", "logits", "step")

    def __init__(
        self, rank: "RankGuard", step: int, steps: list[_native.Step], request_ids: Sequence[str]
    ) -> None:
        self._request_ids = request_ids
        self._rank, self.step, self._steps = rank, step, steps
        self._damaged_states: HostResults | None = None
        self.logits: Reading | None = None

    def verify_states(self, accesses: tuple[StateAccess, ...]) -> None:
        """Between the engine's putting the recurrent states in place, and the forward. `end` records them."""
        assert self._rank.states is not None
        self._damaged_states = self._rank.states.verify(
            self._steps[0], self.step, self._request_ids, accesses
        )

    def record_states(self, accesses: tuple[StateAccess, ...]) -> None:
        """Those that are written after `end`, and before `done`. Audits may have come between."""
        assert self._rank.states is not None
        self._rank.states.record_late(self._steps[0], accesses)

    def end(self, groups: slice = _ALL) -> "Check":
        """After the forward that writes to these groups. If that has failed, drop the check instead."""
        for step in self._steps[groups]:
            step.end(True)
        return self

    def read_logits(self, logits: torch.Tensor | None, owner: Owner) -> None:
        """Once, before the sampler, on its stream. `logits` is [rows, vocabulary].

        It costs `report` no wait if it comes before `end`, or if the sampled tokens have reached the host by then.
        """
        if logits is not None and logits.shape[0]:
            self.logits = self._rank.logits.start(logits, owner)

    def done(self, groups: slice = _ALL) -> "Check":
        for step in self._steps[groups]:
            step.done()
        return self

    def changed_bytes(self) -> Report:
        """Of an audit, that field of its report alone. It waits as `report` does, and takes nothing from that."""
        report = Report(self.step)
        for index, step in enumerate(self._steps):
            requests = verdict_of(step).requests
            for request, date in step.byte_dates():
                damage = self._rank.reporter.renumbered(index, Damage(requests[request].position, date))
                note_earliest(report.changed_bytes, self._request_ids[request], damage)
        return report

    def report(self, *, counts: bool = False) -> Report | None:
        """Once, on any thread. It waits for this check alone. Most steps have nothing to report."""
        rank, number = self._rank, self.step
        reports: list[Report | None] = []
        is_ok = all(map(_native.Step.is_ok, self._steps))
        if not is_ok or counts or number % _STEPS_BETWEEN_COUNTS == 0:
            reports.append(rank.reporter.report(number, rank.guards, list(map(verdict_of, self._steps))))
        if not is_ok:
            reports.append(self.changed_bytes())
        rank.reporter.retire(number)
        lengths, reading = self._damaged_states, self.logits
        self._damaged_states = self.logits = None
        if lengths and rank.states and (report := rank.states.report(number, self._request_ids, lengths)):
            reports.append(report)
        if reading and (report := rank.logits.report(number, reading)):
            reports.append(report)
        if (weights := rank.weights) and ((news := weights.news()) or weights.are_damaged):
            # No position or step is known to be right.
            requests = dict.fromkeys(self._request_ids, Damage(0, 0))
            reports.append(Report(number, requests, weights=[news] if news else []))
        return merge(reports) if reports else None
