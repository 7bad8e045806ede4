"""The start-up proof that our views of a layer's cache are what the engine writes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_UNTOUCHED = 0x55


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()])


def ordinary_values(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.linspace(0.5, 2, shape[-1], device=device).to(dtype).expand(*shape).contiguous()


class Spot(NamedTuple):
    """Where one token of one layer is expected to land."""

    views: Iterable[Tensor]
    """[pages, page_size, ...], of a few pages."""
    memory: Iterable[Tensor]
    """All that the layer keeps of those pages, in any shape and in the views' element size."""
    page: int
    offset: int


def land_in(spots: Sequence[Spot], write: Callable[[], None]) -> list[bool]:
    """For each spot, whether `write` changes its row of each view, and no other byte. It waits for the device.

    The memory is left as it was.
    """
    rows = [list(map(bits, spot.views)) for spot in spots]
    parts = [list(map(bits, spot.memory)) for spot in spots]
    # A wrong view may lie outside the memory.
    saved = [(part, part.clone()) for part in itertools.chain(*parts, *rows)]
    verdicts = []
    try:
        for part in itertools.chain(*parts):
            part.fill_(_UNTOUCHED)
        write()
        for spot, views, memory in zip(spots, rows, parts, strict=True):
            passed = []
            for view in views:
                changed = (view != _UNTOUCHED).reshape(*view.shape[:2], -1).any(dim=2)
                passed += [changed[spot.page, spot.offset], changed.sum() == 1]
            for view in views:
                view[spot.page, spot.offset] = _UNTOUCHED
            verdicts.append(torch.stack(passed + [(part == _UNTOUCHED).all() for part in memory]).all())
    finally:
        for part, before in saved:
            part.copy_(before)
    return torch.stack(verdicts).tolist()


def writes_land_in(
    views: Iterable[Tensor], memory: Sequence[Tensor], write: Callable[[int], None], first_page: int
) -> bool:
    """Whether a token that `write` stores in a slot, of ordinary values, lands there. `memory` is of two pages."""
    rows = [view[first_page : first_page + 2] for view in views]
    size = rows[0].shape[1]
    # The odd offset shows layouts that pack neighbouring tokens together.
    return all(
        land_in(
            [Spot(rows, memory, page, offset)], functools.partial(write, (first_page + page) * size + offset)
        )[0]
        for page, offset in {(0, 0), (0, 1 % size), (1, size - 1)}
    )
