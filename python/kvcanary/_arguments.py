"""Argument checks. Each error names the argument, what was expected and what came."""

import operator
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

INT32_MAX = 2**31 - 1


def expect_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a torch.Tensor, got {type(value).__name__}")


def expect_shape(value: Tensor, name: str, *shape: int | str) -> None:
    """A string stands for any size."""
    expect_tensor(value, name)
    sizes = zip(shape, value.shape, strict=False)
    if value.ndim != len(shape) or any(not isinstance(want, str) and want != got for want, got in sizes):
        raise ValueError(f"{name}: expected shape [{', '.join(map(str, shape))}], got {list(value.shape)}")


def expect_indices(value: Tensor, name: str, *shape: int | str) -> None:
    expect_tensor(value, name)
    if value.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name}: expected dtype int64 or int32, got {value.dtype}")
    expect_shape(value, name, *shape)


def expect_integer(value: int, name: str, least: int, most: int = 2**63 - 1) -> None:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name}: expected an integer, got {type(value).__name__}")
    if not least <= operator.index(value) <= most:
        bounds = f"{least} or more" if value < least and most == 2**63 - 1 else f"{least} to {most}"
        raise ValueError(f"{name}: expected {bounds}, got {value}")


def expect_number(value: object, name: str) -> None:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")


def expect_names(tensors: Mapping[str, Tensor], name: str) -> None:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"{name}: expected a mapping of names to tensors, got {type(tensors).__name__}")
    if not tensors:
        raise ValueError(f"{name}: expected at least one tensor, got none")
    for key in tensors:
        if not isinstance(key, str):
            raise TypeError(f"{name}: expected names that are strings, got {key!r}")


def _index(value: int) -> int:
    if isinstance(value, bool) or (isinstance(value, Tensor) and value.dtype == torch.bool):
        raise TypeError("a bool is not an index")
    return operator.index(value)


def integers(values: Tensor | Iterable[int], name: str) -> Tensor:
    """An int64 vector, on the device of `values` or the CPU."""
    if not isinstance(values, Tensor):
        try:
            return torch.tensor([_index(value) for value in values], dtype=torch.int64, device="cpu")
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: expected a tensor or a sequence of int64 values ({error})") from None
    expect_indices(values, name, "any")
    return values.long()
