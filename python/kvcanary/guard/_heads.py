"""Splits sources by head. A row's digest cannot be split or joined, so each head gets its own."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from kvcanary._arguments import INT32_MAX, expect_integer, expect_tensor

MOST_COLUMNS = 4096
WHOLE = -1


class Column(NamedTuple):
    """What one digest of a slot covers."""

    source: int
    head: int
    """Its number in the whole model, or WHOLE."""


def head_numbers(heads: Iterable[int], label: str) -> list[int]:
    if not isinstance(heads, Iterable):
        raise TypeError(f"{label}: expected a sequence of head numbers, got {type(heads).__name__}")
    listed = list(islice(heads, MOST_COLUMNS + 1))  # it may have no end
    for head in listed:
        expect_integer(head, label, 0, INT32_MAX)
    numbers = [int(head) for head in listed]
    if not 0 < len(set(numbers)) == len(numbers) <= MOST_COLUMNS:
        raise ValueError(f"{label}: expected 1 to {MOST_COLUMNS} different heads, got {numbers[:16]}")
    return numbers


def split_by_head(
    sources: Mapping[str, Tensor], heads: Mapping[str, Iterable[int]] | None
) -> tuple[dict[str, Tensor], list[Column]]:
    """The views that the native Guard hashes, by the names that violations give them, and what each covers."""
    heads = {} if heads is None else heads
    if not isinstance(heads, Mapping):
        raise TypeError(
            f"heads: expected a mapping of source names to their heads, got {type(heads).__name__}"
        )
    if unknown := [name for name in heads if name not in sources]:
        raise ValueError(f"heads: expected names of sources, got {unknown[0]!r}")
    views, columns = {}, []
    for index, (name, view) in enumerate(sources.items()):
        if name not in heads:
            views[name] = view
            columns.append(Column(index, WHOLE))
            continue
        numbers = head_numbers(heads[name], label := f"heads[{name!r}]")
        expect_tensor(view, f"source {name!r}")
        if view.shape[2:3] != (len(numbers),):
            raise ValueError(
                f"{label}: expected one for each index of axis 2 of {list(view.shape)}, got {len(numbers)}"
            )
        if len(columns) + len(numbers) > MOST_COLUMNS:
            raise ValueError(f"heads: expected at most {MOST_COLUMNS} in all sources together, got more")
        views |= {
            f"{name}[{head}]": part for head, part in zip(numbers, view.detach().unbind(2), strict=True)
        }
        columns += [Column(index, head) for head in numbers]
    if len(views) != len(columns):
        raise ValueError("sources: expected no name that is also that of another source's head")
    return views, columns
