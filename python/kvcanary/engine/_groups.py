"""How an adapter describes an engine's cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Block(NamedTuple):
    """What the engine's scheduler allocates, caches and evicts."""

    pool: int
    id: int


def split_pages(name: str, cache: Tensor, value_bytes: int) -> dict[str, Tensor]:
    """Of bytes [pages, rows, row], where each page really holds all its rows' values, and then all their scales."""
    pages, rows, _ = cache.shape
    flat, edge = cache.view(pages, -1), rows * value_bytes
    parts = {name: flat[:, :edge], f"{name}.scales": flat[:, edge:]}
    return {part: view.view(pages, rows, 1, -1) for part, view in parts.items()}


@dataclass(frozen=True, kw_only=True)
class LayerGroup:
    """Layers that share a block table, and so a Guard."""

    layers: Mapping[int, Mapping[str, Tensor]]
    """Views [pages, page_size, ...] of what each layer stores, by name."""
    reserved_pages: Sequence[int]
    window: int | None = None
    ring_size: int | None = None
    """If the window is kept in a ring, position p is in cell `p % ring_size`."""
    pool: int = 0
    """Groups with the same pool take their blocks from one allocator."""
    pages_per_block: int = 1
    """More than 1 where the kernels split a block into pages of their own."""
    tokens_per_row: int = 1
    """More than 1 in a compressed pool. Its Guard counts positions in rows, and all else counts them in tokens."""
    is_drafters: bool = False
    """Damage there costs accepted drafts, and changes no token. Its records have 0 for every token."""

    @property
    def sources(self) -> dict[str, Tensor]:
        return {name: view for views in self.layers.values() for name, view in views.items()}

    @property
    def first_view(self) -> Tensor:
        return next(iter(next(iter(self.layers.values())).values()))

    @property
    def block_slots(self) -> int:
        return self.first_view.shape[1] * self.pages_per_block

    def ring_starts(self, lengths: Sequence[int]) -> list[int]:
        """For `Batch.ring_starts`. It is empty if there is no ring."""
        if self.window is None or self.ring_size is None:
            return []
        return [max(length - self.window, 0) % self.ring_size for length in lengths]

    def block_of(self, page: int) -> Block:
        return Block(self.pool, page // self.pages_per_block)

    def pages_of(self, block_ids: Sequence[int]) -> Sequence[int]:
        if (count := self.pages_per_block) == 1:
            return block_ids
        return [block * count + page for block in block_ids for page in range(count)]
