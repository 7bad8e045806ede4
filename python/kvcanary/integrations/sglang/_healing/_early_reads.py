"""HiCache loads a layer at a time during the forward. One that lands after its wait is right by any later audit."""

from collections import deque
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kvcanary.engine._inspector import place_of
from kvcanary.engine._prefixes import Prefix
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._report import Report
from kvcanary.engine._results import without_slot
from kvcanary.engine._to_host import Milestone
from kvcanary.guard._results import Damage, Reason
from kvcanary.integrations.sglang._healing._streams import kept


class _Landing:
    """One load into the first group. `slots` are those that have records."""

    def __init__(self, rank: RankGuard, slots: Tensor) -> None:
        self._rank, self._slots, self._group = rank, slots, rank.groups[0]
        self._differs = slots.new_zeros(len(self._group.layers), len(slots), dtype=torch.bool)
        self._unread = dict(enumerate(self._differs))
        self._sources_each = len(self._group.sources) // len(self._group.layers)

    def compare(self, index: int) -> None:
        """Right after the engine has waited for the layer with this index in the group."""
        if (differs := self._unread.pop(index, None)) is not None:
            count = self._sources_each
            self._rank.guards[0]._native.compare_pages(
                self._slots, len(self._slots), index * count, count, differs
            )

    def end(self, step: int, hits: Iterable[Prefix]) -> None:
        """After the forward, which was that check, and began these requests."""
        self.step, self._hits = step, list(hits)
        self._differs = self._differs.to("cpu", non_blocking=True)
        self._copied = Milestone(self._rank.device)

    def report(self, damaged: Container[str]) -> Report | None:
        """What the forward has computed is lost. Of requests that are `damaged` anyway, nothing more is told."""
        self._copied.wait()
        if not self._differs.any():
            return None
        report, rank, slots = Report(self.step), self._rank.rank, self._slots.cpu()
        for prefix in self._hits:
            table = torch.as_tensor(prefix.tables[0]).cpu()
            own = self._differs & torch.isin(slots, table)
            if layers := tuple(
                layer for layer, row in zip(self._group.layers, own, strict=True) if row.any()
            ):
                sources = tuple(name for layer in layers for name in self._group.layers[layer])
                position = int(torch.isin(table, slots[own.any(0)]).nonzero()[0])
                found = without_slot(Reason.BYTES, prefix.request_id, position, self.step)
                if prefix.request_id not in damaged:
                    report.violations.append((rank, None, replace(found, layers=layers, sources=sources)))
                report.add_damage(prefix.request_id, Damage(prefix.length, self.step - 1))
        place = place_of(self._rank.device, len(self._group.layers))
        report.add_evidence((rank, None), place._replace(origin="offloaded"))
        report.counts["violations_found"] = len(report.violations)
        return report


class Landings:
    def __init__(self, rank: RankGuard) -> None:
        self._rank = rank
        self.expected: dict[int, Tensor | None] = {}
        """By SGLang's number of a load, the slots with records that it fills."""
        self._current: _Landing | None = None
        self._ended: deque[_Landing] = deque()

    def begin(self, load: int) -> None:
        """Of the forward that waits for that load."""
        if (slots := self.expected.pop(load, None)) is not None:
            self._current = _Landing(self._rank, kept(slots))

    def compare(self, index: int) -> None:
        if self._current is not None:
            self._current.compare(index)

    def end(self, hits: Iterable[Prefix]) -> None:
        if self._current is not None:
            self._current.end(self._rank.steps, hits)
            self._ended.append(self._current)
            self._current = None

    def reports(self, through: int | None, others: Sequence[Report | None]) -> list[Report | None]:
        """Of the forwards up to that check, or of all. `others` are those checks' own."""
        reports: list[Report | None] = []
        while self._ended and (through is None or self._ended[0].step <= through):
            damaged = {name for each in (*others, *reports) if each for name in each.requests}
            reports.insert(0, self._ended.popleft().report(damaged))
        return reports
