from dataclasses import dataclass

from torch import Tensor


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
