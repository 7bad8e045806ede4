"""Slices of SGLang's tree core. It can only be walked whole, in an order that changes with the tree."""

import torch


class CoreCursor:
    """Goes by slot. A corrupt tree may hold a slot more than once, so a slice can end among equals."""

    def __init__(self) -> None:
        self._place: tuple[int, int] | None = None
        """The last slot taken, and how many of its entries."""

    @property
    def finished(self) -> bool:
        return self._place is None

    def reset(self) -> None:
        self._place = None

    def advance(self, columns: list[torch.Tensor], budget: int) -> list[torch.Tensor]:
        """The next `budget` entries or fewer of a whole walk, whose first column is the slots."""
        slots = columns[0]
        ahead = torch.ones_like(slots, dtype=torch.bool)
        if self._place is not None:
            last, taken = self._place
            ahead = slots >= last
            ahead[_entries_of(slots, last)[:taken]] = False
        self._place = None
        if (excess := int(ahead.sum()) - budget) > 0:
            last = int(slots[ahead].topk(budget, largest=False, sorted=False).values.max())
            equals = _entries_of(slots, last)
            taken = len(equals) - (excess - int((slots > last).sum()))
            ahead &= slots <= last
            ahead[equals[taken:]] = False
            self._place = last, taken
        return [column[ahead] for column in columns]


def _entries_of(slots: torch.Tensor, slot: int) -> torch.Tensor:
    return (slots == slot).nonzero()[:, 0]
