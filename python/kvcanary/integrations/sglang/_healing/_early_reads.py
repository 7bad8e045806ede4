"""HiCache's loads into the first group, which land during a forward."""

from collections import deque
from collections.abc import Iterable, Sequence

from torch import Tensor

from kvcanary.engine._landing import Landing
from kvcanary.engine._prefixes import Prefix
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._report import Report
from kvcanary.integrations.sglang._healing._streams import kept


class Landings:
    def __init__(self, rank: RankGuard) -> None:
        self._rank = rank
        self.expected: dict[int, Tensor | None] = {}
        """By SGLang's number of a load, the slots with records that it fills."""
        self._current: Landing | None = None
        self._ended: deque[Landing] = deque()

    def begin(self, load: int) -> None:
        """Of the forward that waits for that load."""
        if (slots := self.expected.pop(load, None)) is not None:
            self._current = Landing(self._rank, 0, kept(slots), "offloaded")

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
