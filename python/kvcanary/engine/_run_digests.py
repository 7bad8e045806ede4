"""One word for each run of 16 positions, for channels too narrow for records. docs/records.md defines it."""

import hashlib
import json

import numpy as np
import torch

from kvcanary import _native
from kvcanary.engine._groups import LayerGroup
from kvcanary.engine._prefixes import Load, Prefix, slots_of
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._report import Report
from kvcanary.engine._to_host import Milestone
from kvcanary.engine._upload import upload

RUN = 16


def count_runs(length: int) -> int:
    return -(-length // RUN)


def _first_sent(group: LayerGroup, length: int) -> int:
    """Blocks behind a window need not be sent."""
    return max(length - group.window, 0) // group.block_slots * group.block_slots if group.window else 0


def layout_of(rank: RankGuard, shards: int) -> bytes:
    """Equal for two engines whose digests can be compared. The heads are split into so many `shards`."""
    groups = [
        [
            [name, str(view.dtype), shards * view.shape[2], *view.shape[3:]]
            for name, view in group.sources.items()
        ]
        + [group.block_slots] * bool(group.window and group.block_slots % RUN)
        for group in rank.groups
    ]
    return hashlib.sha256(json.dumps(groups, separators=(",", ":")).encode()).digest()[:16]


class RunDigests:
    """Of a prefix, or of a load, which is also adopted. It never waits.

    Axis 2 of each source is its heads, of which this rank holds the `shard`-th part.
    """

    def __init__(self, rank: RankGuard, subject: Prefix | Load, shard: int) -> None:
        self._rank, self._step = rank.rank, rank.steps
        self._adoption = rank.adopt(subject) if isinstance(subject, Load) else None
        prefix, start = (subject.prefix, subject.start) if isinstance(subject, Load) else (subject, 0)
        self._length = prefix.length
        self._groups = [(group.tokens_per_row, _first_sent(group, prefix.length)) for group in rank.groups]
        self._words = [self._fetch(rank, index, prefix, start, shard) for index in range(len(rank.groups))]
        self._fetched = Milestone(rank.device)

    def report(self) -> Report:
        """Once, on any thread. It has the adoption's findings too."""
        report = (self._adoption and self._adoption.report()) or Report(self._step)
        self._fetched.wait()
        sums = [self._sums(words, *group) for words, group in zip(self._words, self._groups, strict=True)]
        report.digests[self._rank] = np.stack(sums).tobytes()
        return report

    @staticmethod
    def _fetch(rank: RankGuard, index: int, prefix: Prefix, start: int, shard: int) -> torch.Tensor:
        """The digests of the prefix's last slots, on their way to the host."""
        group = rank.groups[index]
        start, stride = max(start, _first_sent(group, prefix.length)), group.tokens_per_row
        listed = (
            slots_of(group, index, prefix, stride * np.arange(start // stride, prefix.length // stride))
            // stride
        )
        # The window may have moved on past the prefix's end, and its first blocks have been given up.
        gone = np.flatnonzero(np.isin(listed // group.first_view.shape[1], group.reserved_pages))
        (slots,) = upload([listed[gone.max(initial=-1) + 1 :]], rank.device)
        words = torch.zeros_like(slots)
        _native.add_head_digests(group.sources, shard, slots, words)
        return words.to("cpu", non_blocking=True)

    def _sums(self, words: torch.Tensor, stride: int, first_sent: int) -> np.ndarray:
        """0 for a run with a slot that was left out. A compressed row stands at its first token. The others add 1."""
        end, terms = self._length // stride * stride, np.ones(self._length, np.uint64)
        start = end - stride * len(words)
        terms[start:end:stride] = words.numpy().view(np.uint64) * (
            2 * np.arange(start, end, stride, dtype=np.uint64) + 1
        )
        firsts = np.arange(0, self._length, RUN)
        sums: np.ndarray = np.add.reduceat(terms, firsts) * (
            firsts >= (start // RUN * RUN if start == first_sent else start)
        )
        return sums.astype("<u8")
