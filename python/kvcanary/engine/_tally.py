"""The events of one server, counted for its metrics."""

import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict

from kvcanary.engine._evidence import Content
from kvcanary.engine._results import EngineStats
from kvcanary.guard._results import Reason

Totals = list[tuple[str, str | None, int]]
"""Each metric's name, the value of its own label if it has one, and its value. It may cross processes."""


def is_unfit(totals: Totals) -> bool:
    """Whether the server fails every request from now on, and so should fail its health check."""
    return any(name == "weights_damaged" and count for name, _, count in totals) and any(
        name == "guard_on" and mode != "log" for name, mode, _ in totals
    )


class Tally:
    """Every series is there from the start: one that first appears at 1 shows no increase, and raises no alert."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._mode = "off"
        self._counts: Counter[tuple[str, str | None]] = Counter(
            {("flipped_bits", None): 0, ("blocks_worn_out", None): 0, ("weights_damaged", None): 0}
        )
        self._add([("findings", name.lower()) for name in Reason.__members__], 0)

    def started(self, mode: str, layers: Iterable[int]) -> None:
        self._mode = mode
        self._add([("layer_findings", str(layer)) for layer in layers], 0)

    def damage(self, reasons: Iterable[str], layers: Iterable[int], content: Content | None) -> None:
        self._add([("findings", reason) for reason in reasons])
        self._add([("layer_findings", str(layer)) for layer in layers])
        if content and content.bit:
            self._add([("flipped_bits", None)])

    def worn_out(self) -> None:
        self._add([("blocks_worn_out", None)])

    def weights_damaged(self, tensors: int) -> None:
        self._add([("weights_damaged", None)], tensors)

    def totals(self, stats: EngineStats) -> Totals:
        """On any thread."""
        with self._lock:
            totals = [(name, label, count) for (name, label), count in self._counts.items()]
        totals += [(name, None, count) for name, count in asdict(stats).items()]
        return [*totals, ("guard_on", self._mode, int(not stats.faults))]

    def _add(self, series: Iterable[tuple[str, str | None]], count: int = 1) -> None:
        with self._lock:
            self._counts.update(dict.fromkeys(series, count))
