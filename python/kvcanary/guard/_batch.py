from dataclasses import dataclass, replace

from torch import Tensor

from kvcanary._arguments import expect_indices, expect_integer


@dataclass(slots=True, kw_only=True, eq=False)
class Batch:
    """One step of R requests and T new tokens, as int32 or int64 tensors on the cache's device.

    `step` and `record` need `query_starts`, `tokens`, `positions` and `slots`. `verify` and `audit` take all four
    or none.
    """

    block_table: Tensor
    """[R, P]: position p of request r lies in page `block_table[r, p // page_size]`."""
    prefix_lens: Tensor
    """[R]: the tokens cached before this step."""
    query_starts: Tensor | None = None
    """[R + 1]: each request's range in `tokens`, `positions` and `slots`."""
    tokens: Tensor | None = None
    """[T]: token ids, or any 64-bit content ids."""
    positions: Tensor | None = None
    """[T]: each token's index in its sequence."""
    slots: Tensor | None = None
    """[T]: `page * page_size + offset`; -1 is padding."""
    request_ids: Tensor | None = None
    """[R]: what violations call each request. The default is its index."""
    history: Tensor | None = None
    """[R, L]: the tokens that each request believes it has cached; -1 is unknown."""
    identities: Tensor | None = None
    """[R]: from `kvcanary.identity`. The default is 0."""
    parents: Tensor | None = None
    """[T], for speculative trees: each token's parent among its request's new tokens; -1 is the last cached."""
    ring_starts: Tensor | None = None
    """[R], for a window kept in a ring: the cell that holds the oldest position in the window."""
    window_map: Tensor | None = None
    """[full slots], for a mapped window: takes the slots of `block_table` and `slots` to this cache's."""
    rows: Tensor | None = None
    """[R]: each request's row in `block_table`, `history` and `identities`, which may then have any number."""

    def subsample(self, stride: int, *, offset: int | None = None, slots: Tensor | None = None) -> "Batch":
        """This step as a pool sees it that keeps one row for every `stride` tokens, behind the same block table.

        Row i is that of the token at position `i * stride + offset`, and takes that token's id. It never waits.

        Args:
            offset: by default the last of its group, as in a compressed pool. Under context parallelism, the rank.
            slots: [T], the row that the kernel was told to write at each token, or -1. By default, the token's
                slot // stride.
        """
        expect_integer(stride, "stride", 1, 2**24)
        offset = stride - 1 if offset is None else offset
        expect_integer(offset, "offset", 0, stride - 1)
        for name in ("parents", "ring_starts", "window_map"):
            if getattr(self, name) is not None:
                raise ValueError(f"{name}: expected None in a batch that is subsampled, got a tensor")
        expect_indices(self.prefix_lens, "prefix_lens", "R")
        # A wild value stays wild, for the Guard to report.
        lengths = (self.prefix_lens + (stride - 1 - offset)) // stride
        rows = replace(self, prefix_lens=lengths.where(self.prefix_lens >= 0, self.prefix_lens))
        if self.history is not None:
            expect_indices(self.history, "history", "R", "L")
            rows.history = self.history[:, offset::stride]
        given = self.slots if slots is None else slots
        if self.positions is None or given is None:
            return rows
        expect_indices(self.positions, "positions", "T")
        expect_indices(given, "slots", len(self.positions))
        if given.device != self.positions.device:
            raise ValueError(
                f"slots: expected device {self.positions.device}, like positions, got {given.device}"
            )
        has_row = self.positions % stride == offset
        # No row follows position -1, so a write at any other token is reported.
        rows.positions = (self.positions // stride).where(has_row, -1)
        rows.slots = given.where(given < 0, (given // stride).where(has_row, -1)) if slots is None else slots
        return rows
