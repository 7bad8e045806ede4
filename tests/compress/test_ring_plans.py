import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compress.ring_oracle import COMPRESS, DECODE, UNUSED, WRITE, Call, Case
from kvcanary.compress import PlanFault

MAX = 2**32 - 1
RINGS = [
    {"ring": 8, "swa_page": 16},
    {"ring": 16, "swa_page": 256},
    {"ring": 4, "swa_page": 4},
    {"ring": 12, "swa_page": 36},
    {"ring": 8, "swa_page": 0, "req_ring": True},
    {"ring": 20, "req_ring": True},
    {"ratio": 128, "ring": 128},
    {"ratio": 128, "ring": 256, "req_ring": True},
]


def check(case, device, spare=0, pad=False):
    prefill, want = Call(case, device, sum(case.extend) + spare), case.want_prefill()
    padded = pad or device.type == "cuda"
    assert prefill(use_cuda_graph=pad) == tuple(prefill.capacity if padded else len(rows) for rows in want)
    prefill.assert_holds(want, padded, status=0)
    decode = Call(case, device)
    decode()
    decode.assert_holds([case.want_decode()], True, status=0)
    return *want, case.want_decode()


def check_faulty(call, plans, faults, message, **changes):
    """Both devices write the same rows. Then the CPU raises, and a GPU sets the status."""
    if call.status.is_cuda:
        call(**changes)
        call.assert_holds(plans, True, faults)
    else:
        with pytest.raises(ValueError, match=message):
            call(**changes)
        call.assert_holds(plans, True, status=-7)


def test_worked_example_with_a_ring_for_each_page(device):
    # Position p has slot p + 40 and state p + 48, so pages 3 and 4 and the rings at 24 and 32.
    table = torch.arange(80, dtype=torch.int32).view(2, 40)
    compress, write, decode = check(Case([24], [26], [1], table, torch.arange(80) + 8), device)
    assert compress[:3] == [(4, 1, 6, 6, 6), (8, 5, 2, 6, 7), (12, 9, 0, -1, 0)]
    page_tail = [(10, 28), (11, 29), (12, 30), (13, 31)]
    assert write == [*page_tail, (18, 36), (19, 37), (20, 38), (21, 39), (22, 32), (23, 33)]
    assert decode == [(26, 33, 9, 8)]


def test_worked_example_with_a_ring_for_each_request(device):
    case = Case(
        [0, 2], [0, 128], [0, 3], torch.empty(4, 0, dtype=torch.int32), torch.arange(0), 128, ring=128
    )
    assert check(case, device) == ([(128, 1, 126, 3, 3)], [], [UNUSED[DECODE], (128, 511, 3, 3)])
    # A longer ring means speculation, so the state that a rejected draft needs again is kept.
    assert check(replace(case, ring=256), device)[1] == [(0, 894), (1, 895)]


@settings(max_examples=150)
@given(
    requests=st.lists(st.tuples(st.integers(0, 9) | st.integers(0, 300), st.integers(0, 300)), max_size=6),
    ring=st.sampled_from(RINGS),
    spare=st.sampled_from([0, 1, 300]),
    pad=st.booleans(),
)
def test_any_good_batch(device, requests, ring, spare, pad):
    case = Case.random([n for n, _ in requests], [n + prefix for n, prefix in requests], **ring)
    check(case, device, spare, pad)


@pytest.mark.parametrize("ring", RINGS[:4], ids=str)
def test_every_start_and_end_within_a_page(device, ring):
    page = ring["swa_page"]
    near_edges = sorted({(edge + offset) % (2 * page) for edge in (0, page) for offset in range(-6, 3)})
    spans = [
        (start, end) for start in near_edges for end in range(2 * page - 6, 2 * page + 20, 1 + page // 64)
    ]
    spans = [(start, end) for start, end in spans if start <= end]
    check(Case.random([end - start for start, end in spans], [end for _, end in spans], **ring), device)


@pytest.mark.parametrize(("batch", "longest"), [(256, 9), (257, 9), (1024, 5), (1025, 5), (5000, 2)])
def test_any_batch_size(device, batch, longest):
    rng = random.Random(batch)
    extend = [rng.randint(0, longest) for _ in range(batch)]
    check(Case.random(extend, [n + rng.randint(0, 99) for n in extend]), device, spare=700, pad=True)


def test_the_limits_of_the_format(device):
    compress, write, _ = check(Case.random([65536], [65536], swa_page=256), device)
    assert compress[-1][1] == write[-1][0] == 65535
    # The longest sequence, and the last ring whose locs fit in an int32.
    far = replace(Case.random([300], [300], ratio=128, ring=2**30), seq=[MAX], rid=[1])
    assert check(far, device)[1][-1] == (299, 2**31 - 2)


def spoil(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


# Request 1 is on row 0, where position p has slot p. Both of its rows for position 7 also look position 3 up.
GOOD = Case([4, 4, 4], [4, 8, 4], [1, 0, 2], torch.arange(24, dtype=torch.int32).view(3, 8), torch.arange(24))


@pytest.mark.parametrize(
    ("message", "change"),
    [
        *(
            (
                f"rid: expected one of the first 3 rows of req_to_token, got {rid} for request 1",
                {"rid": [1, rid, 2], "req_ring": own},
            )
            for rid in (-1, 3, 2**32, -(2**63))
            for own in (False, True)
        ),
        ("rid: expected one of the first 2 rows", {"req_ring": True, "ring": 2**30}),
        ("req_to_token: expected a column for position 7 of request 1, got 7", {"table": GOOD.table[:, :7]}),
        (
            "req_to_token: expected a slot .* position 7 of request 1",
            {"table": spoil(GOOD.table, (0, 7), 24)},
        ),
        (
            "req_to_token: expected a slot .* position 3 of request 1",
            {"table": spoil(GOOD.table, (0, 3), -1)},
        ),
        ("full_to_state: expected a state .* position 7 of request 1", {"states": spoil(GOOD.states, 7, -1)}),
        ("full_to_state: expected a state .* position 3", {"states": spoil(GOOD.states, 3, 2**31)}),
        ("full_to_state: expected a state", {"states": spoil(GOOD.states, 7, 2**32 + 7)}),
    ],
)
def test_a_bad_index_leaves_only_its_rows_unused(device, message, change):
    case = replace(GOOD, **change)
    want = case.want_prefill()
    assert want[0].count(UNUSED[COMPRESS]) == 1
    assert want[1].count(UNUSED[WRITE]) <= 4
    check_faulty(Call(case, device, 12), want, PlanFault.BAD_INDEX, message, use_cuda_graph=True)
    check_faulty(Call(case, device), [case.want_decode()], PlanFault.BAD_INDEX, message)


def test_an_index_that_no_row_follows_may_be_anything(device):
    check(
        replace(GOOD, extend=[0, 4, 0], seq=[0, 8, 0], rid=[-1, 0, 99], table=spoil(GOOD.table, 1, -1)),
        device,
    )


@pytest.mark.parametrize(
    ("extend", "seq", "fault", "message"),
    [
        (-1, 5, PlanFault.NEGATIVE_LENGTH, "no negative length, got -1 and 5 for request 1"),
        (6, 5, PlanFault.EXTEND_PAST_SEQ, "extend <= seq"),
        (1, 2**32, PlanFault.LENGTH_PAST_32_BITS, "fit in 32 bits"),
        (5, 8, PlanFault.OVER_CAPACITY, "the plans' capacity"),
    ],
)
def test_a_bad_length_voids_a_prefill(device, extend, seq, fault, message):
    call = Call(replace(GOOD, extend=[4, extend, 4], seq=[4, seq, 4]), device, 12)
    if device.type == "cuda":
        call()
        call.assert_holds(([], []), padded=True, status=fault)
    else:
        with pytest.raises(ValueError, match=message):
            call(use_cuda_graph=True)
        call.assert_holds(([], []), padded=False, status=-7)


@pytest.mark.parametrize(
    ("seq", "fault"), [(-1, PlanFault.NEGATIVE_LENGTH), (2**32 + 4, PlanFault.LENGTH_PAST_32_BITS)]
)
def test_a_bad_length_voids_one_row_of_a_decode(device, seq, fault):
    case = replace(GOOD, seq=[4, seq, 4])
    check_faulty(Call(case, device), [case.want_decode()], fault, f"seq_lens: .* got {seq} for request 1")


def misaligned(plan):
    return plan.new_empty(plan.numel() + 4)[4:].view(plan.shape)


@pytest.mark.parametrize(
    ("error", "message", "name", "change"),
    [
        (ValueError, "expected 4 or 128, got 8", "compress_ratio", lambda _: 8),
        (ValueError, "expected a positive multiple of compress_ratio = 4", "ring_size", lambda _: 6),
        (ValueError, "expected a positive multiple", "ring_size", lambda _: 0),
        (ValueError, "expected .* fits in an int32", "ring_size", lambda _: 2**32 + 8),
        (ValueError, "expected a positive multiple of ring_size = 8", "swa_page_size", lambda _: 12),
        (TypeError, "expected an integer", "swa_page_size", lambda _: None),
        (ValueError, r"expected shape \[3\]", "rid", lambda rid: rid[:2]),
        (TypeError, "expected dtype int64", "rid", lambda rid: rid.int()),
        (TypeError, "expected dtype int32", "req_to_token", lambda table: table.long()),
        (ValueError, "expected", "req_to_token", lambda table: table.T),
        (TypeError, "expected a torch.Tensor", "full_to_state", lambda _: None),
        (ValueError, r"expected shape \[3\]", "extend_lens", lambda lengths: lengths[:2]),
        (ValueError, "expected a capacity of 0 to 65536 rows", "compress_plan", None),
        (ValueError, "expected memory aligned to 16", "compress_plan", misaligned),
        (ValueError, "expected memory aligned to 8", "write_plan", misaligned),
        (ValueError, r"expected shape \[12, 8\]", "write_plan", lambda plan: plan.repeat(1, 2)),
        (ValueError, r"expected shape \[3, 16\]", "decode_plan", lambda plan: plan[:2]),
        (ValueError, "expected memory aligned to 16", "decode_plan", misaligned),
    ],
)
def test_bad_arguments_raise_on_either_device(device, error, message, name, change):
    calls = [Call(GOOD, device, 12 if change else 65537), Call(GOOD, device)]
    for call in (call for call in calls if name in call.arguments):
        with pytest.raises(error, match=f"{name}: {message}"):
            call(**{name: change(call.arguments[name])} if change else {})
        assert call.status.item() == -7
        assert all((memory == Call.FILL).all() for memory in call.memory.values())


@pytest.mark.parametrize("capacity", [12, None])
def test_an_output_may_overlap_no_other_argument(device, capacity):
    call = Call(GOOD, device, capacity)
    words = call.arguments[[*call.layouts][-1]].view(torch.int64).flatten()
    with pytest.raises(ValueError, match=r"_plan: .* overlaps full_to_state"):
        call(full_to_state=words)
    with pytest.raises(ValueError, match=r"status: .* overlaps .*_plan"):
        call(status=words.view(torch.int32)[:1])
    with pytest.raises(ValueError, match=r"status: .* overlaps rid"):
        call(status=call.arguments["rid"].view(torch.int32)[:1])


@pytest.mark.cuda
@pytest.mark.parametrize("capacity", [12, None])
def test_a_graph_follows_its_inputs_and_clears_the_status(capacity):
    call, graph = Call(GOOD, "cuda", capacity), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    for case, status in [
        (replace(GOOD, rid=[1, 7, 2]), PlanFault.BAD_INDEX),
        (replace(GOOD, seq=[5, 7, 6]), 0),
    ]:
        for name in ("rid", "seq_lens"):
            call.arguments[name].copy_(case.arguments("cpu")[name])
        graph.replay()
        call.assert_holds(case.want_prefill() if capacity else [case.want_decode()], True, status)
