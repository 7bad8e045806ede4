"""Exports of version 2, which are split and joined by head."""

import hashlib
import itertools
import struct

import pytest
import torch

import guard_calls as calls
import oracle
from canary_calls import random_bytes
from kvcanary import Guard, Reason

TOKENS = 6


class Rank:
    """Its share of a model's 8 heads, a scale for each of them, and a buffer that all ranks have whole."""

    def __init__(self, device, heads, page_size=4, pages=4, dtype=torch.uint8):
        self.heads, self.pages = list(heads), list(range(1, 1 + -(-TOKENS // page_size)))
        self.views = {
            "k": torch.zeros(pages, len(heads), page_size, 24, dtype=dtype, device=device).transpose(1, 2),
            "side": torch.zeros(pages, page_size, 5, dtype=dtype, device=device),
            "scale": torch.zeros(pages, page_size, len(heads), dtype=dtype, device=device),
        }
        self.guard = Guard(
            self.views, heads={"k": heads, "scale": heads}, on_violation=lambda violation: None
        )
        self.model = {
            "k": random_bytes(TOKENS, 8, 24, device=device)[:, self.heads],
            "side": random_bytes(TOKENS, 5, device=device, seed=1),
            "scale": random_bytes(TOKENS, 8, device=device, seed=2)[:, self.heads],
        }
        for name, token in itertools.product(self.views, range(TOKENS)):
            self.views[name][divmod(page_size + token, page_size)] = self.model[name][token]
        self.device, self.page_size = device, page_size

    def export(self, identity=0, **options):
        self.guard.record(
            calls.prefill(self.device, self.pages, self.page_size, TOKENS, identities=[identity])
        )
        return self.guard.export_pages(self.pages, TOKENS, **options)

    def audit(self):
        self.guard.audit(calls.reading(self.device, (self.pages, TOKENS), history=[list(range(100, 106))]))
        return [(v.reasons, v.position, v.sources) for v in self.guard.drain()]


def shares(size):
    """Past 8 ranks, each head is on several."""
    return [
        range(rank * 8 // size, max((rank + 1) * 8 // size, rank * 8 // size + 1)) for rank in range(size)
    ]


def test_an_export_is_as_specified(device):
    rank = Rank(device, [6, 2, 3])
    described = b'[["k","uint8",24,true],["side","uint8",5,false],["scale","uint8",1,true]]'
    body = b"KVCANARY" + struct.pack("<IIQ", 2, 3, TOKENS) + hashlib.sha256(described).digest()[:16]
    body += struct.pack("<6i", 0, 2, 1, -1, 2, 2)
    prev = oracle.anchor(9)
    for token in range(TOKENS):
        rows = rank.model["k"][token, 1], rank.model["side"][token], rank.model["scale"][token, 1]
        digests = [oracle.digest(oracle.logical_bytes(row)) for row in rows]
        body += struct.pack("<8Q", 100 + token, token, prev, 0, 9, *digests)
        prev = oracle.link(100 + token, token, prev)
    assert rank.export(9, heads=[2]).numpy().tobytes() == body + hashlib.sha256(body).digest()[:16]


@pytest.mark.parametrize(("senders", "receivers"), [(1, 4), (4, 1), (2, 2), (4, 2), (16, 2), (2, 3)])
def test_each_receiver_checks_its_own_heads(device, senders, receivers):
    exports = [Rank(device, heads).export() for heads in shares(senders)]
    for heads in shares(receivers):
        receiver = Rank(device, heads, page_size=2)
        receiver.guard.restore_pages(receiver.pages, exports[::-1])
        assert receiver.audit() == []
        receiver.views["k"][2, 1, -1, 23] ^= 1
        assert receiver.audit() == [(Reason.BYTES, 3, (f"k[{heads[-1]}]",))]


def test_damage_at_the_sender_travels_with_its_head_alone(device):
    sender = Rank(device, range(8), pages=4096)
    assert sender.guard.nbytes < 4096 * 4 * 17 * 8  # so it keeps tags
    sender.export()
    sender.views["k"][1, 0, 5, 0] ^= 1
    export = sender.guard.export_pages(sender.pages, TOKENS)
    spared, hit = Rank(device, range(4)), Rank(device, range(4, 8))
    hit.views["k"][1, 0, 1, 0] ^= 1
    for receiver in (spared, hit):
        receiver.guard.restore_pages(receiver.pages, export)
    assert (spared.audit(), hit.audit()) == ([], [(Reason.BYTES, 0, ("k[5]",))])


def test_unrecorded_slots_need_not_agree_between_ranks(device):
    low, high, receiver = Rank(device, range(4)), Rank(device, range(4, 8)), Rank(device, range(8))
    low.guard.record(calls.prefill(device, [2], 4))
    low.guard.free_pages([2])
    low.export(), high.export()
    receiver.guard.restore_pages([1, 2], [rank.guard.export_pages([1, 2]) for rank in (low, high)])
    assert receiver.audit() == []


def test_what_is_truncated_damaged_or_foreign_is_refused_and_changes_nothing(device):
    receiver, low, high = Rank(device, [3, 4]), Rank(device, [3]), Rank(device, [4])
    before, good, export = receiver.export(5), low.export(), high.export()
    whole = Guard(receiver.views)
    cases = [
        (good, "from another rank. It lacks 'k\\[4\\]', and has the heads \\[3\\]"),
        (Rank(device, range(8)).export(heads=[3, 5]), "from another rank"),
        ([good, high.export(identity=1)], "records differ"),
        ([good, high.guard.export_pages([1, 2], 5)], "records differ"),
        ([good, Rank(device, [4], dtype=torch.int8).export()], "another kind of cache"),
        (whole.export_pages([1, 2]), "format version 1: give `heads` to both"),
        ([], "expected 1 to"),
    ]
    for index in range(len(export)):
        damaged = export.clone()
        damaged[index] ^= 1 << index % 8
        cases += [
            ([good, export[:index]], "truncated"),
            ([good, damaged], "damaged|truncated|format version"),
        ]
    for given, message in cases:
        with pytest.raises(ValueError, match=message):
            receiver.guard.restore_pages([1, 2], given)
    assert torch.equal(receiver.guard.export_pages([1, 2], TOKENS), before)
    with pytest.raises(ValueError, match="format version 2"):
        whole.restore_pages([1, 2], before)
    with pytest.raises(ValueError, match="expected one, as this Guard has no `heads`"):
        whole.restore_pages([1], [whole.export_pages([1])] * 2)


def test_an_export_of_no_tokens_is_restored(device):
    rank = Rank(device, range(2))
    rank.export()
    rank.guard.restore_pages([], [rank.guard.export_pages([])] * 2)
    assert rank.audit() == []


@pytest.mark.parametrize(
    ("heads", "error", "message"),
    [
        (range(2), TypeError, "heads: expected a mapping"),
        ({"v": [0, 1]}, ValueError, "heads: expected names of sources"),
        ({"k": 2}, TypeError, "expected a sequence"),
        ({"k": [0]}, ValueError, "one for each index of axis 2"),
        ({"k": [1, 1]}, ValueError, "different heads"),
        ({"k": [-1, 0]}, ValueError, "expected 0 to"),
        ({"k": itertools.count()}, ValueError, "1 to 4096"),
        ({"k[1]": [0]}, ValueError, "one for each index of axis 2"),
        ({"k": [0, 1]}, ValueError, "also that of another source's head"),
    ],
)
def test_bad_heads(heads, error, message):
    with pytest.raises(error, match=message):
        Guard({"k": torch.zeros(2, 2, 2, 4), "k[1]": torch.zeros(2, 2)}, heads=heads)


def test_heads_that_a_guard_lacks_cannot_be_exported(device, guard):
    for sender in (guard, Rank(device, [2, 3]).guard):
        with pytest.raises(ValueError, match="heads: expected those that this Guard was given, got 1"):
            sender.export_pages([1], heads=[1, 2])
