"""What one engine tells another about the KV that it hands over. docs/records.md specifies the text."""

import base64
import hashlib
import math
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvcanary.engine._run_digests import count_runs

_VERSION = 2
_HEADER = struct.Struct("<III16s16s")  # version, ranks, positions, layout, tokens
_CHECKSUM_BYTES = 16
_MOST_RANKS = 256


def _short_hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_CHECKSUM_BYTES]


def hash_tokens(tokens: Sequence[int]) -> bytes:
    return _short_hash(np.array(tokens, "<i8").tobytes())


def count_shards(heads: int, ranks: int) -> int:
    """Where ranks outnumber the KV heads, several hold the same."""
    return min(heads, ranks)


def stack_digests(by_rank: Mapping[int, bytes], length: int) -> np.ndarray:
    """From `Report.digests` to `[ranks, groups, runs]`."""
    joined = b"".join(by_rank[rank] for rank in sorted(by_rank))
    return np.frombuffer(joined, "<u8").reshape(len(by_rank), -1, count_runs(length))


class Manifest(NamedTuple):
    layout: bytes
    length: int
    tokens: bytes
    digests: np.ndarray
    """`[ranks, groups, runs]`, and 0 where nothing is known."""

    def encode(self, transfer: bytes) -> str:
        """`transfer` names these very bytes. Another computation of the same tokens may round differently."""
        firsts = self.digests.any(0).argmax(1)
        data = _HEADER.pack(_VERSION, len(self.digests), self.length, self.layout, self.tokens)
        data += firsts.astype("<u4").tobytes()
        data += b"".join(self.digests[:, group, first:].tobytes() for group, first in enumerate(firsts))
        return base64.b64encode(data + _short_hash(data + transfer)).decode()

    def compare(self, arrived: np.ndarray, heads: int) -> tuple[np.ndarray, np.ndarray]:
        """For each of the receiver's digests, whether it could be compared, and whether it differs.

        Each side sums its ranks' digests up to the shards of the model's KV `heads` that both sides have whole.
        Any of the ranks that hold the same shard may have sent it.
        """
        counts = [count_shards(heads, len(each)) for each in (self.digests, arrived)]
        if len(self.digests) % counts[0] or len(arrived) % counts[1]:
            return np.zeros(arrived.shape, bool), np.zeros(arrived.shape, bool)
        shards = math.gcd(*counts)
        # By shard, part of it, and replica.
        sent, own = (
            each.reshape(shards, count // shards, -1, *each.shape[1:])
            for each, count in zip((self.digests, arrived), counts, strict=True)
        )
        is_known = sent.all((1, 2), keepdims=True)
        if sent.shape[1] > 1:  # nobody knows which replica of each part was taken
            is_known &= (sent == sent[:, :, :1]).all((1, 2), keepdims=True)
        compared = is_known & own.all(1, keepdims=True)
        differs = compared & (sent.sum(1)[:, :, None] != own.sum(1)[:, None]).all(1, keepdims=True)
        by_rank = [
            np.broadcast_to(each, own.shape).reshape(arrived.shape).copy() for each in (compared, differs)
        ]
        return by_rank[0], by_rank[1]


def decode(text: object, transfer: bytes, *, layout: bytes, groups: int, length: int) -> Manifest | None:
    """None unless it is whole, and describes this transfer into a cache like ours. `text` may be anything."""
    runs, start = count_runs(length), _HEADER.size + 4 * groups
    longest = start + 8 * _MOST_RANKS * groups * runs + _CHECKSUM_BYTES
    if not isinstance(text, str) or len(text) > 2 * longest:
        return None
    try:
        whole = base64.b64decode(text, validate=True)
    except ValueError:
        return None
    data = whole[:-_CHECKSUM_BYTES]
    if len(data) < start or _short_hash(data + transfer) != whole[-_CHECKSUM_BYTES:]:
        return None
    version, ranks, its_length, its_layout, tokens = _HEADER.unpack_from(data)
    if (version, its_length, its_layout) != (_VERSION, length, layout) or not 0 < ranks <= _MOST_RANKS:
        return None
    counts = [runs - first for first in struct.unpack_from(f"<{groups}I", data, _HEADER.size)]
    if min(counts) < 1 or len(data) != start + 8 * ranks * sum(counts):
        return None
    digests = np.zeros((ranks, groups, runs), "<u8")
    for group, count in enumerate(counts):
        digests[:, group, -count:] = np.frombuffer(data, "<u8", ranks * count, start).reshape(ranks, count)
        start += 8 * ranks * count
    return Manifest(layout, length, tokens, digests)
