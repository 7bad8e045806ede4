import base64
import hashlib
import random
import struct

import numpy as np
import pytest
import torch

from kvcanary.engine._groups import LayerGroup
from kvcanary.engine._manifest import Manifest, decode, hash_tokens, stack_digests
from kvcanary.engine._prefixes import Load, Prefix
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._run_digests import RunDigests, layout_of
from oracle import mix

LENGTH, LAYOUT, TRANSFER = 70, bytes(range(16)), b"engine\0request"


def oracle(values):
    """`values` is [layers, positions, heads, channels], of bytes."""
    padded = np.pad(values.cpu().numpy(), [(0, 0)] * 3 + [(0, -values.shape[3] % 8)])
    terms = [
        (2 * position + 1)
        * sum(
            mix(word ^ ((layer << 32) + index + 1) * 0x9E3779B97F4A7C15 % 2**64)
            for layer, row in enumerate(padded[:, position])
            for index, word in enumerate(row.view("<u8").flatten().tolist())
        )
        for position in range(values.shape[1])
    ]
    return [sum(terms[first : first + 16]) % 2**64 for first in range(0, len(terms), 16)]


def random_bytes(device, heads=2, channels=16):
    return torch.randint(256, (3, LENGTH, heads, channels), dtype=torch.uint8, device=device)


class Side:
    """A rank that holds `values` in pages of its own choice. `order` is that of a page's axes in memory."""

    def __init__(self, values, *, page_size=16, order=(0, 1, 2), shard=0, **options):
        layers, self.length, *row = values.shape
        shape, self.shard = [page_size, *row], shard
        memory = values.new_zeros(layers, 32, *(shape[axis] for axis in order))
        cache = memory.permute(0, 1, *(2 + order.index(axis) for axis in range(3)))
        self.table = random.Random(page_size).sample(range(1, 32), -(-self.length // page_size))
        for number, page in enumerate(self.table):
            part = values[:, number * page_size : (number + 1) * page_size]
            cache[:, page, : part.shape[1]] = part
        views = {layer: {f"layer{layer}": cache[layer]} for layer in range(layers)}
        group = LayerGroup(layers=views, reserved_pages=[0], **options)
        self.rank = RankGuard([group], rank=0, scrub_period="auto", twins=None)

    def digests(self, *, adopt_from=None):
        subject = Prefix("a", [self.table], self.length)
        if adopt_from is not None:
            subject = Load(subject, adopt_from, list(range(self.length)))
        report = RunDigests(self.rank, subject, self.shard).report()
        return stack_digests(report.digests, self.length)[0, 0].tolist()


@pytest.mark.parametrize("channels", [3, 12, 16, 520])
def test_digests_depend_on_no_page_size_or_strides(device, channels):
    values = random_bytes(device, channels=channels)
    expected = oracle(values)
    for page_size, order in [(4, (0, 1, 2)), (32, (1, 0, 2)), (16, (1, 2, 0))]:
        side = Side(values, page_size=page_size, order=order)
        assert side.digests() == side.digests(adopt_from=0) == expected


def test_what_was_not_loaded_or_lies_behind_a_window_is_unknown(device):
    values = random_bytes(device)
    side = Side(values, page_size=8)
    side.digests(adopt_from=0)
    assert side.digests(adopt_from=24) == [0, 0, *oracle(values)[2:]]
    assert Side(values, window=20).digests(adopt_from=0) == [0, 0, 0, *oracle(values)[3:]]


def test_blocks_that_a_window_has_given_up_are_unknown(device):
    side = Side(values := random_bytes(device), window=60)
    side.table[:2] = 0, 0
    assert side.digests() == [0, 0, *oracle(values)[2:]]
    side.table = [0] * 5
    assert side.digests() == [0] * 5


def test_zeros_are_not_taken_for_unknown(device):
    assert all(Side(random_bytes(device).zero_()).digests())


@pytest.mark.parametrize(("senders", "receivers"), [(1, 2), (6, 2), (2, 3), (3, 12), (12, 1), (12, 6)])
def test_a_wrong_head_is_found_between_any_two_splits(device, senders, receivers):
    def engine(values, ranks):
        shards = min(ranks, 6)
        numbers = [rank * shards // ranks for rank in range(ranks)]
        sides = [Side(values.chunk(shards, 2)[number], shard=number) for number in numbers]
        return layout_of(sides[0].rank, shards), np.array([[side.digests()] for side in sides], np.uint64)

    values = random_bytes(device, heads=6)
    (layout, digests), (theirs, arrived) = engine(values, senders), engine(values, receivers)
    assert layout == theirs != engine(values.view(torch.int8), receivers)[0]
    sent = Manifest(layout, LENGTH, b"", digests)
    compared, differs = sent.compare(arrived, heads=6)
    assert (compared.all(), differs.any()) == (True, False)
    values[1, 20, [4, 5]] = values[1, 20, [5, 4]]
    _, differs = sent.compare(engine(values, receivers)[1], heads=6)
    assert differs[-1, 0].tolist() == differs.any(0)[0].tolist() == [False, True, False, False, False]


def manifest(ranks=2):
    digests = np.random.default_rng(0).integers(1, 2**64, (ranks, 2, 5), dtype=np.uint64)
    digests[:, 1, :3] = 0
    return Manifest(LAYOUT, LENGTH, hash_tokens(range(LENGTH)), digests)


def opened(text, transfer=TRANSFER, **changes):
    return decode(text, transfer, **{"layout": LAYOUT, "groups": 2, "length": LENGTH} | changes)


def sealed(data):
    return base64.b64encode(data + hashlib.sha256(data + TRANSFER).digest()[:16]).decode()


def test_the_text_is_as_specified():
    sent = manifest()
    tokens = hashlib.sha256(struct.pack(f"<{LENGTH}q", *range(LENGTH))).digest()[:16]
    words = [*sent.digests[:, 0].flat, *sent.digests[:, 1, 3:].flat]
    text = sealed(struct.pack("<III16s16sII14Q", 2, 2, LENGTH, LAYOUT, tokens, 0, 3, *words))
    assert sent.encode(TRANSFER) == text
    assert opened(text)[:3] == sent[:3]
    assert np.array_equal(opened(text).digests, sent.digests)


def test_a_damaged_or_foreign_text_is_refused():
    text = manifest().encode(TRANSFER)
    for index, character in enumerate(text.rstrip("=")[:-1]):
        assert opened(text[:index]) is None
        assert opened(text[:index] + "AB"[character == "A"] + text[index + 1 :]) is None
    assert opened(text, b"engine\0another") is None
    for change in ({"layout": bytes(16)}, {"groups": 1}, {"groups": 3}, {"length": LENGTH - 1}):
        assert opened(text, **change) is None
    for junk in (None, 1.5, text.encode(), [text], "\ud800", text * 1000):
        assert opened(junk) is None


@pytest.mark.parametrize(
    "offset", [0, 4, 8, 44, 48], ids=["version", "ranks", "length", "first", "second first"]
)
def test_a_wrong_header_under_a_right_checksum_is_refused(offset):
    data = base64.b64decode(manifest().encode(TRANSFER))[:-16]
    assert opened(sealed(data))
    for value in (0, 4, 5, 6, 257, 2**31, 2**32 - 1):
        changed = data[:offset] + struct.pack("<I", value) + data[offset + 4 :]
        assert changed == data or opened(sealed(changed)) is None


def test_a_rank_is_compared_with_those_that_hold_its_heads():
    sent = manifest()
    compared, differs = sent.compare(sent.digests, heads=8)
    assert (compared.sum(), differs.sum()) == (14, 0)
    assert np.array_equal(sent.compare(sent.digests[::-1], heads=8)[1], compared)
    assert not sent.compare(sent.digests[[0, 0, 1, 1]], heads=2)[1].any()
    assert sent.compare(sent.digests[[0, 0, 0, 1]], heads=2)[1].any((1, 2)).tolist() == [0, 0, 1, 0]
    assert not sent.compare(sent.digests[[1]], heads=1)[1].any()
    assert sent.compare(sent.digests[[1]] + np.uint64(1), heads=1)[1].sum() == 7


def test_replicas_that_disagree_or_do_not_fit_the_heads_are_not_summed():
    assert not manifest(4).compare(manifest(1).digests, heads=2)[0].any()
    assert not manifest(3).compare(manifest(2).digests, heads=2)[0].any()
    assert not manifest(2).compare(manifest(3).digests, heads=2)[0].any()
