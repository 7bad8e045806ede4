"""NaN or Inf in a request's logits, which may arise after the last KV store and leave the cache clean."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvcanary import _native
from kvcanary.engine._inspector import place_of
from kvcanary.engine._report import BadLogits, Report
from kvcanary.engine._side_stream import SideStream
from kvcanary.guard._results import Damage
from kvcanary.logits._finite import kernel_takes

_FEWEST_ROWS = 256

Owner = Callable[[int], tuple[str, int] | None]
"""From a row to its request, and the position of that request's first token of this step. None if no token that
leaves comes from the row. It is asked only of bad rows, by `Check.report`, and so may be slow."""


class LogitsReader:
    """Reads one step's logits beside the sampler, into memory on the host. `start` and `join` can be captured."""

    @torch.inference_mode(False)  # so that it can be used in either mode
    def __init__(self, device: torch.device, rows: int, columns: int) -> None:
        self.most_rows, self.columns = rows, columns
        self._beside = SideStream(device)
        self.join, self.wait = self._beside.join, self._beside.wait
        size = _native.token_logprobs_scratch_bytes(rows, columns)
        # Made on our stream, so that the model's does not get their memory while we still write.
        with self._beside:
            self._scratch = torch.empty(size, dtype=torch.uint8, device=device)
            self._targets = torch.zeros(rows, dtype=torch.int32, device=device)
            self._scores = torch.empty(rows, dtype=torch.float32, device=device)
            """Each row's logprob of token 0, which is NaN in just the rows that `non_finite_rows` names."""
        self._on_host = torch.zeros(rows, dtype=torch.float32, device="cpu", pin_memory=device.type == "cuda")
        self._as_array = self._on_host.numpy()
        self._views: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def start(self, logits: Tensor) -> None:
        """The caller keeps `logits` alive until `wait` or `join`, or the allocator would hand their memory on."""
        rows = logits.shape[0]
        if (views := self._views.get(rows)) is None:
            views = self._views[rows] = self._targets[:rows], self._scores[:rows], self._on_host[:rows]
        targets, scores, on_host = views
        with self._beside:
            if not kernel_takes(logits):
                logits = logits.float().contiguous()
            _native.token_logprobs(logits, targets, scores, self._scratch, None, None, None)
            on_host.copy_(scores, non_blocking=True)

    def bad_rows(self, rows: int) -> list[int]:
        """Among the first so many, once the device has finished."""
        scores = self._as_array[:rows]
        if not rows or not math.isnan(scores.max()):
            return []
        return [row for row, score in enumerate(scores.tolist()) if math.isnan(score)]

    def is_only_masked(self, row: int) -> bool:
        """Whether a bad row had nothing but -Inf: NaN and +Inf leave a NaN among the kernel's partial sums."""
        return not self._scratch.view(torch.float32).view(self.most_rows, -1)[row].isnan().any()


class Reading(NamedTuple):
    reader: LogitsReader
    rows: int
    owner: Owner
    logits: Tensor | None = None
    """None where the adapter runs a reader of its own, and has joined it before the check began."""
    masked: bool = False


class RankLogits:
    """Each step in flight has a reader to itself, so that its verdict waits for no later step."""

    def __init__(self, device: torch.device, rank: int) -> None:
        self._device, self._rank = device, rank
        self._place = place_of(device, 0)._replace(part="logits")
        self._idle: list[LogitsReader] = []

    def start(self, logits: Tensor, owner: Owner, masked: bool) -> Reading:
        rows, columns = logits.shape
        reader = self._idle.pop() if self._idle else None
        if reader is None or reader.most_rows < rows or reader.columns != columns:
            reader = LogitsReader(self._device, max(2 * rows, _FEWEST_ROWS), columns)
        reader.start(logits)
        return Reading(reader, rows, owner, logits, masked)

    def report(self, step: int, reading: Reading) -> Report | None:
        reader, rows, owner, logits, masked = reading
        if logits is not None:
            reader.wait()
        owners = [owner(row) for row in reader.bad_rows(rows) if not (masked and reader.is_only_masked(row))]
        if logits is not None:
            self._idle.append(reader)
        if not any(owners):
            return None
        report = Report(step)
        for request_id, position in filter(None, owners):
            # What it has cached ends before that position, and so is not evicted.
            report.add_damage(request_id, Damage(position, step - 1))
            report.logits[request_id] = BadLogits(self._rank, self._place)
        return report
