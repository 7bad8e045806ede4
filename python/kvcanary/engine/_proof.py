"""The start-up proof that our views of a layer's cache are what the engine writes."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_UNTOUCHED = 0x55


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()])


def ordinary_values(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.linspace(0.5, 2, shape[-1], device=device).to(dtype).expand(*shape).contiguous()


def writes_land_in(
    views: Iterable[Tensor], memory: Iterable[Tensor], write: Callable[[int], None], first_page: int
) -> bool:
    """Whether storing a token changes its row of each view, and no other byte. It waits for the device.

    Args:
        views: [pages, page_size, ...], up to and including `first_page + 1` at least.
        memory: all that the layer keeps of those two pages, in any shape and in the views' element size.
            It is left as it was.
        write: has the engine store one token, of ordinary values, in a slot.
    """
    rows = [bits(view)[first_page : first_page + 2] for view in views]
    parts = [bits(part) for part in memory]
    size = rows[0].shape[1]
    # A wrong view may lie outside the memory.
    saved = [(part, part.clone()) for part in parts + rows]
    passed = []
    try:
        # The odd offset shows layouts that pack neighbouring tokens together.
        for page, offset in {(0, 0), (0, 1 % size), (1, size - 1)}:
            for part in parts:
                part.fill_(_UNTOUCHED)
            write((first_page + page) * size + offset)
            for view in rows:
                changed = (view != _UNTOUCHED).reshape(2, size, -1).any(dim=2)
                passed += [changed[page, offset], changed.sum() == 1]
            for view in rows:
                view[page, offset] = _UNTOUCHED
            passed += [(part == _UNTOUCHED).all() for part in parts]
    finally:
        for part, before in saved:
            part.copy_(before)
    return bool(torch.stack(passed).all())
