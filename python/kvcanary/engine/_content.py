"""Looks at the bytes of a slot that was found changed.

It only reads the cache, and calls no Guard, so it suits any thread while later steps run. Those may have reused the
slot: the violation's own digest tells.
"""

import numpy as np
import torch
from torch import Tensor

from kvcanary.engine._digests import Bytes, SlotDigests
from kvcanary.engine._evidence import Bit, Content
from kvcanary.engine._groups import LayerGroup
from kvcanary.engine._proof import bits
from kvcanary.guard._results import Violation

_SHORTEST_TELLING_ROW = 16  # bytes. A shorter one, such as a scale, may be zero or another's by chance
_MOST_SLOTS_WITH_A_BIT = 8  # the search is most of a look's time, and more are an overwritten stretch
_PROBES = 4
_MOST_CANDIDATES = 16


def _is_transposed(view: Tensor) -> bool:
    """As `Layout::interleaves_slots` has it."""
    return view.shape[1] > 1 and view.stride(1) * view.element_size() < 64 and not view[0, 0].is_contiguous()


def _read_rows(views: list[Tensor], slot: int) -> list[Bytes]:
    place = divmod(slot, views[0].shape[1])
    rows = [bits(view)[place].contiguous().view(-1).view(torch.uint8) for view in views]
    return np.split(torch.cat(rows).cpu().numpy(), np.cumsum([len(row) for row in rows[:-1]], dtype=int))


def _slot_with(row: Bytes, view: Tensor, other_than: int) -> int | None:
    """A few elements of each slot are compared first, so that it reads a small part of one source."""
    cache, size = bits(view), view.shape[1]
    wanted = torch.from_numpy(row.copy()).view(cache.dtype).view(view.shape[2:]).to(view.device)
    if bool((wanted == wanted.flatten()[0]).all()):  # a fill makes many slots equal, and none is their source
        return None
    alike = torch.ones(view.shape[:2], dtype=torch.bool, device=view.device)
    for element in np.linspace(0, wanted.numel() - 1, _PROBES, dtype=int):
        index = tuple(map(int, np.unravel_index(element, wanted.shape)))
        alike &= cache.movedim((0, 1), (-2, -1))[index] == wanted[index]
    candidates: list[int] = alike.flatten().nonzero()[:_MOST_CANDIDATES, 0].tolist()
    equal = (slot for slot in candidates if torch.equal(cache[divmod(slot, size)], wanted))
    return next((slot for slot in equal if slot != other_than), None)


def read_content(group: LayerGroup, violation: Violation, changed_slots: int) -> Content:
    """For a violation whose only reason is BYTES. `changed_slots` are those of its block."""
    slot, expected, found = violation.slot, violation.expected, violation.found
    assert slot is not None
    assert expected is not None
    assert found is not None
    names, views = list(group.sources), list(group.sources.values())
    rows, changed = _read_rows(views, slot), list(map(names.index, violation.sources))
    digests = SlotDigests(rows, list(map(_is_transposed, views)))
    if not digests.give(found, changed):
        return Content("overwritten")
    # The first layer's rows depend on the token alone, so the last says most.
    source = max(changed, key=lambda each: (len(rows[each]) >= _SHORTEST_TELLING_ROW, each))
    is_telling = len(rows[source]) >= _SHORTEST_TELLING_ROW
    if is_telling and not any(rows[each].any() for each in changed):
        return Content("zeros")
    may_be_a_bit = len(changed) == 1 and changed_slots <= _MOST_SLOTS_WITH_A_BIT
    if may_be_a_bit and (flipped := digests.flipped_bit(source, expected, found)) is not None:
        byte, bit = divmod(flipped, 8)
        return Content("one_bit", Bit(names[source], slot, byte, bit, int(rows[source][byte]) >> bit & 1))
    if is_telling and (other := _slot_with(rows[source], views[source], slot)) is not None:
        return Content("another_slot", same_as=other)
    return Content("other")
