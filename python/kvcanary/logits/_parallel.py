"""A head whose vocabulary is split over the ranks of a process group, in rank order."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from kvcanary.logits._head import Head

# torch 2.13 renamed it.
_all_gather = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)


class Shards:
    def __init__(self, group: "dist.ProcessGroup") -> None:
        self._group = group
        self.world, self._rank = dist.get_world_size(group), dist.get_rank(group)
        if self._rank < 0:
            raise ValueError("group: expected a process group that includes this rank, got one without it")
        self._widths: list[int] = []

    def exchange(self, numbers: list[int], device: torch.device) -> list[list[int]]:
        """For each of `numbers`, its value on every rank. Waits for the device."""
        return self._gather(torch.tensor(numbers, device=device)).T.tolist()

    def project(self, head: Head, rows: Tensor, row_counts: list[int] | None) -> list[Tensor]:
        """The logits of `rows`, as blocks [shards, len(rows), width] that cover the vocabulary in order.

        `row_counts` has each rank's number of rows where ranks have rows of their own, else None.
        """
        if row_counts is None:
            return self._blocks(self._gather(self._widened(head(rows))))
        padded = self._gather(pad(rows, (0, 0, 0, max(row_counts) - len(rows))))
        logits = self._widened(
            head(torch.cat([part[:n] for part, n in zip(padded, row_counts, strict=True)]))
        )
        # Sending each rank only its own rows moves 1 / world of what a gather would.
        own = logits.new_empty(self.world, len(rows), logits.shape[1])
        dist.all_to_all_single(own.flatten(0, 1), logits, [len(rows)] * self.world, row_counts, self._group)
        return self._blocks(own)

    def _gather(self, local: Tensor) -> Tensor:
        gathered = local.new_empty(self.world, *local.shape)
        assert _all_gather
        _all_gather(gathered.flatten(0, 1), local.contiguous(), self._group)
        return gathered

    def _widened(self, logits: Tensor) -> Tensor:
        """Collectives need equal shapes. Widths are exchanged only once, so that later calls never wait."""
        width = logits.shape[1]
        if not self._widths:
            [self._widths] = self.exchange([width], logits.device)
        if width != self._widths[self._rank]:
            raise ValueError(f"head: expected {self._widths[self._rank]} columns as before, got {width}")
        missing = max(self._widths) - width
        return pad(logits, (0, missing)) if missing else logits.contiguous()

    def _blocks(self, gathered: Tensor) -> list[Tensor]:
        if len(set(self._widths)) == 1:
            return [gathered]
        return [gathered[rank : rank + 1, :, :width] for rank, width in enumerate(self._widths)]
