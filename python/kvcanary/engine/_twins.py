"""Tokens that a model cannot tell apart. One of them over the other leaves a slot's bytes as they were."""

from collections.abc import Callable, Iterable

import torch

from kvcanary.guard._results import Reason, Violation

_ELEMENTS_AT_A_TIME = 2**24
_FIRST_COLUMNS = 32
# Rows this close, against their length, may round to the same K and V.
_TOLERANCE = 2.0**-6


class Twins:
    """A token is looked up only once it is reported, and then only once: that reads a little of each embedding."""

    def __init__(self, embeddings: Callable[[], object], placeholders: Iterable[int] = ()) -> None:
        """`placeholders` are ids that the engine may compute in another's stead."""
        self._embeddings = embeddings
        self._known = dict.fromkeys(placeholders, True)

    def explain(self, violation: Violation) -> bool:
        if violation.reasons != Reason.STALE_BYTES or (token := violation.found) is None:
            return False
        # Negative ids stand for images and the like. Equal ones can come under different names.
        if token < 0:
            return True
        if token not in self._known:
            self._known[token] = self._has_twin(token)
        return self._known[token]

    def _has_twin(self, token: int) -> bool:
        table = self._embeddings()
        # A subclass may be sharded or packed.
        if type(table) is not torch.nn.Parameter or table.is_meta or token >= len(table):
            return False
        rows = table.detach()
        row = rows[token].float()
        limit = _TOLERANCE * row.norm()
        # A row that is too far in a few columns is too far. A flood of skipped stores asks about many tokens.
        is_near = (rows[:, :_FIRST_COLUMNS].float() - row[:_FIRST_COLUMNS]).norm(dim=1) <= limit
        parts = torch.split(is_near.nonzero()[:, 0], max(_ELEMENTS_AT_A_TIME // rows.shape[1], 1))
        return sum(int(((rows[part].float() - row).norm(dim=1) <= limit).sum()) for part in parts) > 1
