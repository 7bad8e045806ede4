"""The longest prefix that a sequence has in common with any other of a changing set."""

import bisect
from collections.abc import Iterable

from ._server import Ids


class Prefixes:
    """Keeps the sequences sorted, so that the most similar one is always a neighbour."""

    def __init__(self, sequences: Iterable[Ids]) -> None:
        self._ordered = sorted(sequences)

    def replace(self, old: Ids, new: Ids) -> None:
        """An empty `old` only adds."""
        if old:
            del self._ordered[bisect.bisect_left(self._ordered, old)]
        bisect.insort(self._ordered, new)

    def shared_length(self, member: Ids) -> int:
        place = bisect.bisect_left(self._ordered, member)
        neighbours = self._ordered[max(place - 1, 0) : place] + self._ordered[place + 1 : place + 2]
        return max((_common_length(member, other) for other in neighbours), default=0)


def _common_length(first: Ids, second: Ids) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
