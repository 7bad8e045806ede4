"""One word for each run of 16 positions, for channels too narrow for records. docs/records.md defines it."""

import hashlib

import numpy as np
import torch

from kvcanary.engine._prefixes import Load, Prefix, slots_of
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._report import Report
from kvcanary.engine._to_host import Milestone
from kvcanary.engine._upload import upload

RUN = 16
_SLOTS_AT_ONCE = 16384
_POSITION_AND_KV = slice(1, 4, 2)


def count_runs(length: int) -> int:
    return -(-length // RUN)


def layout_of(rank: RankGuard) -> bytes:
    """Equal for two ranks whose digests can be compared."""
    return hashlib.sha256(b"".join(guard._format._fingerprint for guard in rank.guards)).digest()[:16]


class RunDigests:
    """Of a prefix as it was recorded, or of a load as it has arrived, which is adopted for that. It never waits."""

    def __init__(self, rank: RankGuard, subject: Prefix | Load) -> None:
        self._rank, self._step = rank.rank, rank.steps
        self._adoption = rank.adopt(subject) if isinstance(subject, Load) else None
        prefix, start = (subject.prefix, subject.start) if isinstance(subject, Load) else (subject, 0)
        self._length = prefix.length
        self._words = [self._fetch(rank, index, prefix, start) for index in range(len(rank.groups))]
        self._fetched = Milestone(rank.device)

    def report(self) -> Report:
        """Once, on any thread. It has the adoption's findings too."""
        report = (self._adoption and self._adoption.report()) or Report(self._step)
        self._fetched.wait()
        report.digests[self._rank] = np.stack([self._sums(words) for words in self._words]).tobytes()
        return report

    @staticmethod
    def _fetch(rank: RankGuard, index: int, prefix: Prefix, start: int) -> torch.Tensor:
        """The position and `kv` of the prefix's last slots, on their way to the host."""
        group = rank.groups[index]
        if group.window:  # blocks behind it need not be sent
            size = group.block_slots
            start = max(start, (prefix.length - group.window) // size * size)
        (slots,) = upload([slots_of(group, index, prefix, np.arange(start, prefix.length))], rank.device)
        words = slots.new_empty(len(slots), 2)
        for part, target in zip(
            torch.split(slots, _SLOTS_AT_ONCE), torch.split(words, _SLOTS_AT_ONCE), strict=True
        ):
            target.copy_(rank.records(index, part, as_exported=True)[:, _POSITION_AND_KV])
        return words.to("cpu", non_blocking=True)

    def _sums(self, words: torch.Tensor) -> np.ndarray:
        """0 for a run with a slot that was left out, or has no record of its position."""
        recorded, kv = words.numpy().T
        positions = np.arange(self._length - len(kv), self._length)
        terms, known = np.zeros(self._length, np.uint64), np.zeros(self._length, bool)
        terms[positions] = (kv.astype(np.uint64) + np.uint64(1)) * (2 * positions + 1).astype(np.uint64)
        known[positions] = recorded == positions
        firsts = np.arange(0, self._length, RUN)
        sums: np.ndarray = np.add.reduceat(terms, firsts) * np.logical_and.reduceat(known, firsts)
        return sums.astype("<u8")
