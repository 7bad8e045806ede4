import random
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcanary.compress import PlanFault, make_plan, plan_prefill

MAX = 2**32 - 1
UNTOUCHED = 0x5A


def oracle(extend_lens, seq_lens, ratio, overlap, keep_last=0):
    """Visits every token."""
    compress, write, span, ragged_id = [], [], ratio * (2 if overlap else 1), 0
    for batch_id, (extend, seq) in enumerate(zip(extend_lens, seq_lens, strict=True)):
        start = max(seq // ratio * ratio - (ratio if overlap else 0), 0)
        for j in range(extend):
            position = seq - extend + j
            row = (ragged_id, batch_id, position, span - min(j + 1, span))
            ragged_id += 1
            if (position + 1) % ratio == 0:
                compress.append(row)
            if position >= start or extend - j <= keep_last:
                write.append(row)
    return compress, write


def packed(rows):
    return b"".join(struct.pack("<4I", *row) for row in rows)


class Buffers:
    """Two plans and a status, with bytes around the plans that must stay as they are."""

    def __init__(self, device, capacity, offset=16):
        self.capacity, self.offset = capacity, offset
        self.memory = torch.full((2, capacity * 16 + 48), UNTOUCHED, dtype=torch.uint8, device=device)
        self.plans = [side[offset:][: capacity * 16].view(capacity, 16) for side in self.memory]
        self.status = torch.full((1,), -7, dtype=torch.int32, device=device)

    def plan(self, extend, seq, ratio, overlap, pad, keep_last=0):
        lengths = (torch.as_tensor(n, dtype=torch.int64, device=self.memory.device) for n in (extend, seq))
        return plan_prefill(
            *lengths, *self.plans, ratio, overlap, pad, status=self.status, keep_last=keep_last
        )

    def assert_holds(self, plans, padded, status):
        untouched = bytes([UNTOUCHED])
        for side, rows in zip(self.memory.cpu(), plans, strict=True):
            want = untouched * self.offset + packed(rows).ljust(self.capacity * 16 * padded, b"\xff")
            assert torch.equal(
                side, torch.frombuffer(bytearray(want.ljust(len(side), untouched)), dtype=torch.uint8)
            )
        assert self.status.item() == status


def check(device, extend, seq, ratio, overlap, pad=False, spare=0, offset=16, keep_last=0):
    buffers = Buffers(device, sum(extend) + spare, offset)
    want = oracle(extend, seq, ratio, overlap, keep_last)
    padded = pad or device.type == "cuda"
    counts = buffers.plan(extend, seq, ratio, overlap, pad, keep_last)
    assert counts == tuple(buffers.capacity if padded else len(rows) for rows in want)
    buffers.assert_holds(want, padded, status=0)
    return want


def check_refused(device, extend, seq, capacity, faults, message):
    buffers = Buffers(device, capacity)
    if device.type == "cuda":
        assert buffers.plan(extend, seq, 4, True, False) == (capacity, capacity)
        buffers.assert_holds(([], []), padded=True, status=faults)
    else:
        with pytest.raises(ValueError, match=message):
            buffers.plan(extend, seq, 4, True, True)
        buffers.assert_holds(([], []), padded=False, status=-7)


def test_worked_examples(device):
    compress, write = check(device, [6, 6], [6, 6], 4, True, spare=2036)
    assert compress == [(3, 0, 3, 4), (9, 1, 3, 4)]
    assert [row[0] for row in write] == list(range(12))
    compress, write = check(device, [3, 0], [130, 0], 128, False)
    assert (compress, write) == ([(0, 0, 127, 127)], [(1, 0, 128, 126), (2, 0, 129, 125)])


@pytest.mark.parametrize("capacity", [None, 2])
def test_keep_last_writes_the_state_that_a_rejected_draft_needs_again(device, capacity):
    lengths = torch.tensor([[2], [128]], device=device)
    assert not make_plan(*lengths, 128, capacity=capacity).write.valid.any()
    assert make_plan(*lengths, 128, capacity=capacity, keep_last=2).write.position.tolist() == [126, 127]


@settings(max_examples=250)
@given(
    requests=st.lists(
        st.tuples(st.integers(0, 9) | st.integers(0, 300), st.integers(0, 300) | st.integers(MAX - 600, MAX)),
        max_size=12,
    ),
    ratio=st.sampled_from([1, 2, 3, 4, 7, 128, 2**31 - 1, 2**31, MAX]),
    overlap=st.booleans(),
    pad=st.booleans(),
    spare=st.sampled_from([0, 1, 989]),
    offset=st.sampled_from([16, 16, 1, 4, 8]),
    keep_last=st.sampled_from([0, 0, 0, 1, 2, 10, 130, MAX, 2**32, 2**63 - 1]),
)
def test_any_good_batch(device, requests, ratio, overlap, pad, spare, offset, keep_last):
    extend, seq = [n for n, _ in requests], [min(n + prefix, MAX) for n, prefix in requests]
    check(device, extend, seq, ratio, overlap and ratio < 2**31, pad, spare, offset, keep_last)


@pytest.mark.every_isa
def test_group_boundaries_for_any_ratio(device):
    rng = random.Random(0)
    for bits in range(1, 33):
        for ratio in (2**bits - 1, 2 ** (bits - 1), rng.randrange(2 ** (bits - 1), 2**bits)):
            edges = [ratio * groups for groups in (1, MAX // ratio, rng.randint(1, MAX // ratio))]
            seq = [min(edge + past, MAX) for edge in edges for past in (-1, 0, 1)]
            check(device, [min(n, 3) for n in seq], seq, ratio, bits % 2 == 1)


@pytest.mark.parametrize(
    ("batch", "longest"), [(0, 0), (2, 200_000), (256, 64), (257, 64), (1024, 9), (1025, 9), (70_001, 5)]
)
@pytest.mark.every_isa
def test_any_batch_size(device, batch, longest):
    rng = random.Random(batch)
    extend = [rng.randint(0, longest) for _ in range(batch)]
    seq = [n + rng.randint(0, 999) for n in extend]
    check(device, extend, seq, 4, True, pad=True, spare=70_000)
    check(device, extend, seq, 128, False, offset=3)
    check(device, extend[:1025], seq[:1025], 4, False, keep_last=3)


@pytest.mark.parametrize("before", [0, 3000])
@pytest.mark.parametrize(
    ("extend", "seq", "fault", "message"),
    [
        (-1, 5, PlanFault.NEGATIVE_LENGTH, "no negative length, got -1 and 5 for request"),
        (0, -5, PlanFault.NEGATIVE_LENGTH, "no negative length"),
        (6, 5, PlanFault.EXTEND_PAST_SEQ, "extend <= seq, got 6 and 5"),
        (1, 2**32, PlanFault.LENGTH_PAST_32_BITS, "fit in 32 bits"),
        (2**32 + 1, 2**32 + 1, PlanFault.LENGTH_PAST_32_BITS, "fit in 32 bits"),
        (9, 9, PlanFault.OVER_CAPACITY, "the plans' capacity"),
        (MAX, MAX, PlanFault.OVER_CAPACITY, "the plans' capacity"),
    ],
)
def test_one_bad_request_voids_the_batch(device, before, extend, seq, fault, message):
    lengths = ([4] * before + [bad, 4] for bad in (extend, seq))
    check_refused(device, *lengths, 4 * before + 12, fault, message)


HOSTILE = st.integers(0, 20) | st.sampled_from([-1, -(2**63), 2**31, MAX, 2**32, 2**32 + 3, 2**63 - 1])


@settings(max_examples=250)
@given(requests=st.lists(st.tuples(HOSTILE, HOSTILE), max_size=5), capacity=st.integers(0, 40))
def test_hostile_lengths(device, requests, capacity):
    faults, tokens = 0, 0
    for extend, seq in requests:
        if min(extend, seq) < 0:
            faults |= PlanFault.NEGATIVE_LENGTH
        elif extend > seq:
            faults |= PlanFault.EXTEND_PAST_SEQ
        elif seq > MAX:
            faults |= PlanFault.LENGTH_PAST_32_BITS
        else:
            tokens += extend
    faults |= PlanFault.OVER_CAPACITY * (tokens > capacity)
    extend, seq = [n for n, _ in requests], [n for _, n in requests]
    if faults:
        check_refused(device, extend, seq, capacity, faults, "extend_lens")
    else:
        check(device, extend, seq, 4, True, spare=capacity - tokens)


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ValueError, "compress_ratio: expected 1 to", lambda b: {"compress_ratio": 0}),
        (ValueError, "compress_ratio: expected 1 to", lambda b: {"compress_ratio": -4}),
        (ValueError, "span fits in 32 bits", lambda b: {"compress_ratio": 2**31}),
        (ValueError, "span fits in 32 bits", lambda b: {"compress_ratio": 2**32 + 4, "is_overlap": False}),
        (ValueError, "compress_ratio: expected", lambda b: {"compress_ratio": 2**64}),
        (TypeError, "compress_ratio: expected an integer", lambda b: {"compress_ratio": 4.0}),
        (ValueError, "keep_last: expected 0 or more, got -1", lambda b: {"keep_last": -1}),
        (TypeError, "keep_last: expected an integer", lambda b: {"keep_last": None}),
        (ValueError, "write_plan: .* overlaps compress_plan", lambda b: {"write_plan": b.plans[0]}),
        (ValueError, "overlaps compress_plan", lambda b: {"write_plan": b.memory[0, 32:160].view(8, 16)}),
        (ValueError, "overlaps seq_lens", lambda b: {"seq_lens": b.plans[1][7].view(torch.int64)}),
        (ValueError, "status: .* overlaps", lambda b: {"status": b.plans[1][7].view(torch.int32)[3]}),
        (ValueError, r"write_plan: expected shape \[8, 16\]", lambda b: {"write_plan": b.plans[1][:7]}),
        (ValueError, "compress_plan: expected a contig", lambda b: {"compress_plan": b.plans[0][::2]}),
        (TypeError, "write_plan: expected dtype uint8", lambda b: {"write_plan": b.plans[1].int()}),
        (ValueError, r"seq_lens: expected shape \[2\]", lambda b: {"seq_lens": b.status.long()}),
        (ValueError, "seq_lens: expected a contig", lambda b: {"seq_lens": b.status.long().expand(2)}),
        (TypeError, "seq_lens: expected dtype int64", lambda b: {"seq_lens": b.status.repeat(2)}),
        (ValueError, "status: expected one element", lambda b: {"status": b.status[:0]}),
    ],
)
def test_bad_arguments_raise_on_either_device(device, error, message, change):
    buffers, lengths = Buffers(device, 8), torch.tensor([4, 4], device=device)
    good = {"extend_lens": lengths, "seq_lens": lengths, "compress_ratio": 4, "is_overlap": True}
    good |= {"compress_plan": buffers.plans[0], "write_plan": buffers.plans[1], "use_cuda_graph": True}
    with pytest.raises(error, match=message):
        plan_prefill(**good | change(buffers))
    buffers.assert_holds(([], []), padded=False, status=-7)


@pytest.mark.cuda
def test_pinned_memory_is_host_memory_and_devices_do_not_mix():
    lengths, plans = torch.tensor([6, 6]).pin_memory(), torch.zeros(2, 12, 16, dtype=torch.uint8).pin_memory()
    assert plan_prefill(lengths, lengths, *plans, 4, True, False) == (2, 12)
    with pytest.raises(ValueError, match="compress_plan: expected device cpu"):
        plan_prefill(lengths, lengths, *plans.cuda(), 4, True, False)


@pytest.mark.cuda
def test_a_graph_follows_lengths_that_change_between_replays():
    buffers, lengths = Buffers("cuda", 9000), torch.zeros(2, 300, dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        buffers.plan(*lengths, 4, True, True)
    rng = random.Random(0)
    for longest in (30, 3, 900, 0, 20):
        extend = [rng.randint(0, longest) for _ in range(300)]
        seq = [n + rng.randint(0, 99) for n in extend]
        lengths.copy_(torch.tensor([extend, seq]))
        graph.replay()
        if sum(extend) > 9000:
            buffers.assert_holds(([], []), padded=True, status=PlanFault.OVER_CAPACITY)
        else:
            buffers.assert_holds(oracle(extend, seq, 4, True), padded=True, status=0)


@pytest.mark.cuda
@pytest.mark.large
def test_plans_past_4_gib():
    tokens = 2**28 + 5
    lengths = torch.tensor([tokens], device="cuda")
    plan = make_plan(lengths, lengths, 1, capacity=tokens + 1)
    assert torch.equal(plan.compress.position[:-1], torch.arange(tokens, device="cuda"))
    assert not plan.compress.valid[-1]
    assert not plan.write.valid.any()


@pytest.mark.parametrize("capacity", [None, 20])
@pytest.mark.parametrize("extend", [[6, 0, 5], [0, 0, 0]])
def test_make_plan_names_the_columns(device, capacity, extend):
    seq = [6, 0, MAX]
    lengths = torch.tensor(extend, dtype=torch.int32, device=device), torch.tensor(seq, device=device)
    plan = make_plan(*lengths, 4, True, capacity=capacity)
    for got, want in zip((plan.compress, plan.write), oracle(extend, seq, 4, True), strict=True):
        unused = len(got) - len(want)
        assert len(got) == (capacity or len(want))
        columns = torch.stack([got.ragged_id, got.batch_id, got.position, got.window_len], 1)
        assert columns.tolist() == [list(row) for row in want] + [[-1] * 4] * unused
        assert got.valid.tolist() == [True] * len(want) + [False] * unused
        assert got.data.device.type == device.type
    assert plan.status.item() == 0


def test_make_plan_takes_lists_and_refuses_bad_ones_before_allocating():
    assert make_plan([3, 0], [130, 0], 128).write.position.tolist() == [128, 129]
    assert len(make_plan([], [], 4).write) == 0
    for extend, seq, message in [
        ([2**50], [2**50], "32 bits"),
        ([MAX, MAX], [MAX, MAX], "32 bits"),
        ([2**70], [2**70], "extend_lens: expected"),
        ([-3], [4], "negative"),
        ([1, 2], [4], "seq_lens: expected shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_plan(extend, seq, 4)
    with pytest.raises(TypeError, match="seq_lens: expected"):
        make_plan([1], [1.5], 4)
    with pytest.raises(ValueError, match="compress_ratio: expected"):
        make_plan([MAX], [MAX], 0)
    with pytest.raises(ValueError, match="capacity: expected"):
        make_plan([1], [1], 4, capacity=-1)
