"""NaN or Inf in a request's logits, which may arise after the last KV store and leave the cache clean."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvcanary import _native
from kvcanary.engine._inspector import place_of
from kvcanary.engine._report import BadLogits, Report
from kvcanary.engine._to_host import HostResults
from kvcanary.guard._results import Damage

_FEWEST_ROWS = 256
_PER_ROW = _native.MARKS_PER_ROW
_READ, _ABOVE_MINUS_INFINITY, _NAN_OR_PLUS_INFINITY = _native.MARKS
_HEALTHY = _READ | _ABOVE_MINUS_INFINITY

Owner = Callable[[int], tuple[str, int] | None]
"""From a row to its request, and the position of that request's first token of this step. None if no token that
leaves comes from the row. It is asked only of bad rows, by `Check.report`, and so may be slow."""


class LogitsReader:
    """One launch on the caller's stream, which can be captured, marks each part of each row in memory on the host."""

    def __init__(self, device: torch.device, rows: int) -> None:
        self.most_rows, self._device = rows, device
        self._marks = HostResults(rows * _PER_ROW, torch.uint8, device)

    def start(self, logits: Tensor) -> None:
        if not _native.mark_logits(logits, self._marks.tensor):
            self.start(logits.float().contiguous())

    def take_bad_rows(self, rows: int, masked: bool) -> list[int]:
        """Among the first so many. With `masked`, a row of nothing but -Inf is none."""
        view = self._marks.values[: rows * _PER_ROW]
        if 0 in (marks := view.tobytes()) and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            marks = view.tobytes()
        view[:] = bytes(len(marks))
        if marks.count(_HEALTHY) == len(marks):
            return []
        if 0 in marks:
            raise RuntimeError("some of the step's logits were never read")
        return [row for row in range(rows) if _is_bad(marks[row * _PER_ROW : (row + 1) * _PER_ROW], masked)]


def _is_bad(marks: bytes, masked: bool) -> bool:
    if any(mark & _NAN_OR_PLUS_INFINITY for mark in marks):
        return True
    return not masked and _HEALTHY not in marks


class Reading(NamedTuple):
    reader: LogitsReader
    rows: int
    owner: Owner
    masked: bool = False
    """Whether masks have been applied already, which may leave no token."""
    is_lent: bool = False
    """False where the adapter runs a reader of its own."""


class RankLogits:
    """Each step in flight has a reader to itself, so that its verdict waits for no later step."""

    def __init__(self, device: torch.device, rank: int) -> None:
        self._device, self._rank = device, rank
        self._place = place_of(device, 0)._replace(part="logits")
        self._idle: list[LogitsReader] = []

    def start(self, logits: Tensor, owner: Owner) -> Reading:
        rows = logits.shape[0]
        reader = self._idle.pop() if self._idle else None
        if reader is None or reader.most_rows < rows:
            reader = LogitsReader(self._device, max(2 * rows, _FEWEST_ROWS))
        reader.start(logits)
        return Reading(reader, rows, owner, False, True)

    def report(self, step: int, reading: Reading) -> Report | None:
        reader, rows, owner, masked, is_lent = reading
        owners = list(map(owner, reader.take_bad_rows(rows, masked)))
        if is_lent:
            self._idle.append(reader)
        if not any(owners):
            return None
        report = Report(step)
        for request_id, position in filter(None, owners):
            # What it has cached ends before that position, and so is not evicted.
            report.add_damage(request_id, Damage(position, step - 1))
            report.logits[request_id] = BadLogits(self._rank, self._place)
        return report
