"""Lists of pages or slots, as the native module takes them."""

import itertools
from collections.abc import Iterable, Sized

import torch

from kvcanary._arguments import integers

Indices = Iterable[int] | torch.Tensor


def as_tensor(
    name: str, indices: Indices, valid: range, most: int, device: torch.device, *, distinct: bool = False
) -> torch.Tensor:
    """A list is checked here. A tensor is checked on the device, where a wild index becomes a violation."""
    if isinstance(indices, torch.Tensor) and indices.ndim != 1:
        raise ValueError(f"{name}: expected one axis, got shape {list(indices.shape)}")
    if not isinstance(indices, Sized) and isinstance(indices, Iterable):
        indices = list(itertools.islice(indices, most + 1))  # it may have no end
    if isinstance(indices, Sized) and len(indices) > most:
        raise ValueError(f"{name}: expected at most {most} indices, got more")
    if isinstance(indices, torch.Tensor):
        return indices
    listed = integers(indices, name)
    values = listed.tolist()
    for value in values:
        if value not in valid:
            raise ValueError(f"{name}: expected indices from {valid.start} to {valid.stop - 1}, got {value}")
    if distinct and len(set(values) - {-1}) != len(values) - values.count(-1):
        raise ValueError(f"{name}: expected each index once, got a repeat")
    return listed.to(device, non_blocking=True)
