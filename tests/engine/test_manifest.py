import base64
import hashlib
import random
import struct

import numpy as np
import pytest
import torch

from kvcanary import Guard
from kvcanary.engine._groups import LayerGroup
from kvcanary.engine._manifest import Manifest, decode, hash_tokens, stack_digests
from kvcanary.engine._prefixes import Load, Prefix
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._run_digests import RunDigests, layout_of
from oracle import fold

LENGTH, LAYOUT, TRANSFER = 70, bytes(range(16)), b"engine\0request"


def oracle(values):
    """`values` is [layers, positions, channels]."""
    rows = values.cpu().numpy().view("<u8").transpose(1, 0, 2).tolist()
    terms = [(fold(map(fold, slot)) + 1) * (2 * position + 1) for position, slot in enumerate(rows)]
    return [sum(terms[first : first + 16]) % 2**64 for first in range(0, len(terms), 16)]


class Side:
    """A rank that holds `values` in pages of its own choice."""

    def __init__(self, values, *, page_size, pages=32, **options):
        layers, self.length, channels = values.shape
        self.cache = values.new_zeros(layers, pages, page_size, channels)
        self.table = random.Random(page_size).sample(range(1, pages), -(-self.length // page_size))
        for number, page in enumerate(self.table):
            part = values[:, number * page_size : (number + 1) * page_size]
            self.cache[:, page, : part.shape[1]] = part
        views = {layer: {f"layer{layer}": self.cache[layer]} for layer in range(layers)}
        group = LayerGroup(layers=views, reserved_pages=[0], **options)
        self.rank = RankGuard([group], rank=0, scrub_period="auto", twins=None)

    def digests(self, *, adopt_from=None):
        subject = Prefix("a", [self.table], self.length)
        if adopt_from is not None:
            subject = Load(subject, adopt_from, list(range(self.length)))
        return stack_digests(RunDigests(self.rank, subject).report().digests, self.length)[0, 0].tolist()


def test_digests_depend_on_no_page_size_nor_on_how_the_guard_keeps_its_own(device, monkeypatch):
    monkeypatch.setattr("kvcanary.engine._run_digests._SLOTS_AT_ONCE", 24)
    values = torch.randn(32, LENGTH, 4, device=device)
    whole, tags = Side(values, page_size=4), Side(values, page_size=32, pages=512)
    assert tags.rank.nbytes < Guard(tags.rank.groups[0].sources, scrub_period=8).nbytes
    assert layout_of(whole.rank) == layout_of(tags.rank) != layout_of(Side(values.double(), page_size=4).rank)
    for side in (whole, tags):
        assert side.digests() == [0] * 5
        assert side.digests(adopt_from=0) == side.digests() == oracle(values)


def test_what_was_not_loaded_or_lies_behind_a_window_is_unknown(device):
    values = torch.randn(2, LENGTH, 4, device=device)
    side = Side(values, page_size=8)
    side.digests(adopt_from=0)
    assert side.digests(adopt_from=24) == [0, 0, *oracle(values)[2:]]
    assert Side(values, page_size=16, window=20).digests(adopt_from=0) == [0, 0, 0, *oracle(values)[3:]]


def test_zeros_are_not_taken_for_unknown(device):
    assert all(Side(torch.zeros(2, LENGTH, 4, device=device), page_size=16).digests(adopt_from=0))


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
    text = sealed(struct.pack("<III16s16sII14Q", 1, 2, LENGTH, LAYOUT, tokens, 0, 3, *words))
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
