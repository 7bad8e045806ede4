"""The digests of docs/records.md on the host, to learn what became of a slot that was found changed."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import xor

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint64]

LONGEST_SEARCHED_ROW = 16384
"""In bytes. The search for a bit takes time as the square of this."""

_ROUNDS = ((np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB)))
_EACH_BIT = np.uint64(1) << np.arange(64, dtype=np.uint64)
_CHECKSUM_MASK = 2**64 - 2**16


def _absorb(states: Words, words: Words | np.uint64) -> None:
    """One step of the fold, in place."""
    states ^= words
    for shift, factor in _ROUNDS:
        states ^= states >> shift
        states *= factor
    states ^= states >> np.uint64(31)


def _words(row: Bytes) -> Words:
    return np.frombuffer(row.tobytes() + bytes(-len(row) % 16), dtype="<u8")


def _fold(columns: Iterable[Words | np.uint64], count: int) -> Words:
    states = np.zeros(count, dtype=np.uint64)
    for column in columns:
        _absorb(states, column)
    return states


def _digests_after_each_flip(row: Bytes) -> Words:
    """By bit. Each flip's fold branches off the row's own at its word."""
    words = _words(row)
    states = np.zeros(64 * len(words) + 1, dtype=np.uint64)  # the first is the row's own
    for index, word in enumerate(words):
        start = 1 + 64 * index
        states[start : start + 64] = states[0] ^ _EACH_BIT
        _absorb(states[: start + 64], word)
    return states[1 : 1 + 8 * len(row)]


class SlotDigests:
    """A slot's rows as they are now. A violation's `expected` and `found` are two sums of their digests.

    A Guard that keeps whole digests gives their fold. One that keeps tags gives the checksum of a group, which is
    some consecutive sources among the transposed ones or among the others.
    """

    def __init__(self, rows: Sequence[Bytes], transposed: Sequence[bool]) -> None:
        self._rows, self._transposed = rows, transposed
        self._digests = np.zeros(len(rows), dtype=np.uint64)
        for length in set(map(len, rows)):
            alike = [source for source, row in enumerate(rows) if len(row) == length]
            self._digests[alike] = _fold(np.stack([_words(rows[each]) for each in alike], axis=1), len(alike))

    def give(self, found: int, changed: Sequence[int]) -> bool:
        """Whether these are still the bytes that a check has found."""
        return self._is_fold(found) or any(self._is_checksum(found, source) for source in changed)

    def flipped_bit(self, source: int, expected: int, found: int) -> int | None:
        """The bit of a row that, flipped back, gives what was recorded. By chance, one row in 2^31 has one."""
        if len(self._rows[source]) > LONGEST_SEARCHED_ROW:
            return None
        candidates = _digests_after_each_flip(self._rows[source])
        if self._is_fold(found):
            columns = [candidates if index == source else each for index, each in enumerate(self._digests)]
            sums = _fold(columns, len(candidates))
        else:
            others = np.uint64(found ^ self._term(source))
            sums = (candidates * np.uint64(2 * source + 1) ^ others) & np.uint64(_CHECKSUM_MASK)
        bits = np.flatnonzero(sums == np.uint64(expected))
        return int(bits[0]) if len(bits) == 1 else None

    def _is_fold(self, found: int) -> bool:
        return int(_fold(self._digests, 1)[0]) == found

    def _term(self, source: int) -> int:
        return int(self._digests[source]) * (2 * source + 1) & _CHECKSUM_MASK

    def _is_checksum(self, found: int, source: int) -> bool:
        """Of some group that has this source."""
        alike = [index for index, kind in enumerate(self._transposed) if kind == self._transposed[source]]
        sums, place = list(accumulate(map(self._term, alike), xor, initial=0)), alike.index(source)
        return not set(sums[: place + 1]).isdisjoint(found ^ each for each in sums[place + 1 :])
