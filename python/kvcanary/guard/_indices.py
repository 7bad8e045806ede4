"""Lists of pages or slots, as the native module takes them."""

import operator
from collections.abc import Iterable

import torch

Indices = Iterable[int] | torch.Tensor


def integer(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: expected an integer, got {type(value).__name__}") from None


def integers(name: str, values: Iterable[int]) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError as error:
        raise TypeError(f"{name}: expected a sequence of integers ({error})") from None


def as_tensor(
    name: str, indices: Indices, valid: range, device: torch.device, *, distinct: bool = False
) -> torch.Tensor:
    """A list is checked here. A tensor is checked on the device, where a wild index becomes a violation."""
    if isinstance(indices, torch.Tensor):
        if indices.ndim != 1:
            raise ValueError(f"{name}: expected one axis, got shape {list(indices.shape)}")
        return indices
    values = integers(name, indices)
    for value in values:
        if value not in valid:
            raise ValueError(f"{name}: expected indices from {valid.start} to {valid.stop - 1}, got {value}")
    if distinct and len(set(values) - {-1}) != len(values) - values.count(-1):
        raise ValueError(f"{name}: expected each index once, got a repeat")
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
