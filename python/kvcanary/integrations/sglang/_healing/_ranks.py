"""Each rank has a scheduler of its own, and they stay equal only if they all decide alike."""

from typing import Any, TypeVar

import torch
from torch import distributed

T = TypeVar("T")


class Ranks:
    """Every rank must make the same calls, so none may depend on what only one of them knows."""

    def __init__(self, cpu_group: Any) -> None:
        self._group = cpu_group
        self.own, self.count = distributed.get_rank(cpu_group), distributed.get_world_size(cpu_group)

    def highest(self, value: int) -> int:
        if self.count == 1:
            return value
        votes = torch.tensor([int(value)], device="cpu")
        distributed.all_reduce(votes, distributed.ReduceOp.MAX, self._group)
        return int(votes)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, self._group)
        return values
