import dataclasses
import itertools
import random
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import canary_calls as calls
import oracle
from kvcanary import _native, ops

WILD = [-(2**63), -7, -1, 2**31, 2**32 + 5, 2**63 - 1]


def random_sources(rng, device, slots):
    sources = []
    for seed in range(rng.choice([0, 1, 2, 4, 5, 33])):
        page_size, slot_bytes = rng.choice([1, 3, 16]), rng.choice([1, 16, 20, 48, 272, 584])
        shift, slack = rng.choice([0, 0, 1, 4, 8]), rng.choice([0, 0, 2, 16])
        pages = -(-slots // page_size) - rng.choice([0, 0, 0, 0, 0, 1])
        pool = calls.random_bytes(pages, shift + page_size * slot_bytes + slack, device=device, seed=seed)
        view = pool[:, shift : shift + page_size * slot_bytes]
        sources.append(calls.source(view, page_size, rng.choice([slot_bytes, rng.randint(1, slot_bytes)])))
    return sources


def sometimes(rng, value, others, rate=0.03):
    return rng.choice(others) if rng.random() < rate else value


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32))
def test_random_steps_with_wild_indices_match_the_oracle(device, seed):
    rng = random.Random(seed)
    slots = 211
    mode = rng.choice([*ops.RealKvHashMode, ops.RealKvHashMode.ALL])
    context = calls.make_context(
        device,
        slots,
        random_sources(rng, device, slots),
        mode=mode,
        width=rng.choice([32, 48]),
        assert_chain=rng.random() < 0.7,
    )
    context.canary_buf.copy_(calls.random_bytes(*context.canary_buf.shape, device=device))
    spare_columns = context.canary_buf[:, 32:].clone()
    model = oracle.Canary(context)
    free = rng.sample(range(slots), slots)
    held = [[], [], []]
    for _ in range(2):
        assert_inputs = rng.random() < 0.5
        requests = []
        for own in held:
            new = [free.pop() for _ in range(min(rng.choice([0, 1, 5, 32, 33, 70]), len(free)))]
            tokens = []
            for p, slot in enumerate(new, len(own)):
                actual = (sometimes(rng, 100 + p, WILD), sometimes(rng, p, WILD))
                tokens.append(
                    (
                        sometimes(rng, slot, [*WILD, slots, new[0]]),
                        *actual,
                        *((100 + p, p) if assert_inputs else actual),
                    )
                )
            requests.append((sometimes(rng, own[-1] if own else -1, [*WILD, slots], 0.1), tokens))
            own += new
        calls.write(context, requests, assert_inputs=assert_inputs)
        model.write(requests)
        calls.assert_matches(context, model)

    for source in context.real_kv_sources[-1:]:
        source.tensor[rng.randrange(len(source.tensor))] ^= 1
    model.sources = oracle.Canary(context).sources
    entries = [
        tuple(sometimes(rng, field, [*WILD, 0, 7, slots]) for field in entry)
        for own in held
        for entry in calls.entries_of(own)
    ]
    check_tokens = rng.random() < 0.5
    calls.verify(context, entries, check_tokens)
    model.verify(entries, check_tokens)
    calls.assert_matches(context, model)
    assert torch.equal(context.canary_buf[:, 32:], spare_columns)


@pytest.fixture
def written(device):
    """A context whose slots 1 to 989 hold one healthy request."""
    sources = [calls.source(calls.random_bytes(990, 64, device=device, seed=seed)) for seed in range(2)]
    context = calls.make_context(device, 990, sources)
    calls.write(context, [calls.sequence(range(1, 990))])
    return context


def test_healthy_records_pass_and_a_flipped_bit_does_not(written):
    entries = calls.entries_of(range(1, 990))
    calls.verify(written, entries)
    assert calls.rows(written) == []
    written.real_kv_sources[1].tensor[700, 63] ^= 128
    calls.verify(written, entries)
    prev = calls.records(written)[700][2]
    assert calls.rows(written) == [
        [3, 700, 699, 799, 799, prev, prev, ops.FailReason.VERIFY_REAL_KV_HASH_MISMATCH]
    ]


def test_rows_keep_their_order_within_32_entries_and_within_a_request(written):
    calls.verify(
        written,
        [(slot, 0, position, previous) for slot, _, position, previous in calls.entries_of(range(1, 990))],
    )
    positions = [row[2] for row in calls.rows(written)]
    assert sorted(positions) == list(range(989))
    assert all(b == a + 1 for a, b in itertools.pairwise(positions) if b % 32)

    written.violation_write_index.zero_()
    requests = [(5, [(10 + j, 1, 2 * j, 2, 2 * j) for j in range(111)])]
    model = oracle.Canary(written)
    calls.write(written, requests, assert_inputs=True)
    model.write(requests)
    assert calls.rows(written) == model.rows
    assert len(model.rows) == 222


def test_the_last_write_to_a_slot_wins(device):
    context = calls.make_context(device, 4)
    calls.write(context, [calls.sequence([1, 2, 0] * 23)])
    assert [record[1] for record in calls.records(context)] == [68, 66, 67, 0]


def test_a_slot_that_many_requests_write_holds_one_whole_record(device):
    context = calls.make_context(device, 2)
    calls.write(context, [(-1, [(1, r, r, 0, 0), (0, r, r + 1, 0, 0)]) for r in range(989)])
    token, position, prev, _ = calls.records(context)[0]
    assert (position, prev) == (token + 1, oracle.signed(oracle.link(token, token, oracle.anchor())))


@pytest.mark.parametrize(
    ("enable", "num_valid", "checked"), [(0, 5, 0), (1, 0, 0), (1, -3, 0), (1, 2, 2), (1, 99, 5)]
)
def test_verify_takes_its_count_from_the_device(written, device, enable, num_valid, checked):
    plan = calls.verify_plan([(slot, -1, 999, 0) for slot in range(1, 6)], device, spare=0)
    plan.enable.fill_(enable)
    plan.verify_num_valid.fill_(num_valid)
    ops.launch_canary_verify_kernel(context=written, plan=plan, check_verify_expected_token=False)
    assert (len(calls.rows(written)), written.slot_run_counter.item(), written.kernel_run_counter.item()) == (
        checked,
        989 + checked,
        2,
    )


@pytest.mark.parametrize(("start", "end"), [(0, 989), (2**31 - 500, 2**31 - 1), (2**31 - 1, 2**31 - 1)])
def test_the_ring_fills_once_and_its_counter_saturates(written, start, end):
    backing = torch.zeros(10, 8, dtype=torch.int64, device=written.canary_buf.device)
    context = dataclasses.replace(written, violation_ring=backing[:4])
    context.violation_write_index.fill_(start)
    calls.verify(context, [(slot, -1, -5, 0) for slot in range(1, 990)])
    assert context.violation_write_index.item() == end
    assert backing.any(dim=1).tolist() == [start == 0] * 4 + [False] * 6


@pytest.mark.parametrize(
    ("offsets", "written_slots", "rows"),
    [
        ([0, 2, 2**40, 6], [1, 2], 2),
        ([-1, 2, 4, 6], [3, 4, 5, 6], 1),
        ([0, 2, 1, 2], [1, 2], 1),
        ([1, 2, 2, 4], [2, 3, 4], 0),
    ],
)
def test_only_tokens_in_a_valid_range_are_written(device, offsets, written_slots, rows):
    context = calls.make_context(device, 8, [calls.source(calls.random_bytes(8, 16, device=device))])
    arguments = calls.write_arguments([calls.sequence(slots) for slots in ([1, 2], [3, 4], [5, 6])], device)
    arguments["plan"].write_offsets[:4] = calls.longs(offsets, device)
    ops.launch_canary_write_kernel(context=context, **arguments)
    assert [slot for slot, record in enumerate(calls.records(context)) if any(record)] == written_slots
    assert all(calls.records(context)[slot][3] for slot in written_slots)
    assert [row[7] for row in calls.rows(context)] == [ops.FailReason.INDEX_OUT_OF_RANGE] * rows


def test_more_requests_than_the_plan_holds_are_reported(device):
    context = calls.make_context(device, 8)
    arguments = calls.write_arguments([calls.sequence([1, 2])], device)
    arguments["plan"].write_offsets[2:] = 2
    arguments["plan"].write_num_valid_reqs.fill_(2**31 - 1)
    ops.launch_canary_write_kernel(context=context, **arguments)
    assert [row[7] for row in calls.rows(context)] == [ops.FailReason.INDEX_OUT_OF_RANGE]
    assert context.slot_run_counter.item() == 2


def test_the_scrub_hashes_each_slot_once_a_period(written, device):
    written.real_kv_sources[0].tensor.bitwise_not_()
    plan = calls.verify_plan(calls.entries_of(range(1, 990)), device)
    visits = torch.zeros(990, dtype=torch.int32, device=device)
    for _ in range(7):
        _native.canary_verify(written, plan, True, visits, 7)
    assert sorted(row[1] for row in calls.rows(written)) == list(range(1, 990))


def test_any_object_with_the_right_attributes_will_do(written, device):
    def lookalike(instance):
        return types.SimpleNamespace(
            **{f.name: getattr(instance, f.name) for f in dataclasses.fields(instance)}
        )

    context = lookalike(written)
    context.real_kv_sources = [lookalike(source) for source in written.real_kv_sources]
    plan = lookalike(calls.verify_plan([(1, 5, 0, -1)], device))
    ops.launch_canary_verify_kernel(context=context, plan=plan, check_verify_expected_token=True)
    assert [row[7] for row in calls.rows(written)] == [ops.FailReason.VERIFY_TOKEN_MISMATCH]


@pytest.mark.cuda
@pytest.mark.parametrize("num_sources", [1, 70])
def test_a_graph_replays_with_new_counts(num_sources):
    sources = [
        calls.source(calls.random_bytes(64, 32, device="cuda", seed=seed)) for seed in range(num_sources)
    ]
    context = calls.make_context("cuda", 64, sources)
    requests = [calls.sequence(range(1, 41)), calls.sequence(range(41, 50))]
    arguments = calls.write_arguments(requests, "cuda")
    entries = calls.entries_of(range(1, 41)) + calls.entries_of(range(41, 50))
    plan = calls.verify_plan(entries, "cuda")
    model = oracle.Canary(context)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.launch_canary_write_kernel(context=context, **arguments)
        ops.launch_canary_verify_kernel(context=context, plan=plan, check_verify_expected_token=True)
    for count in (1, 2):
        arguments["plan"].write_num_valid_reqs.fill_(count)
        graph.replay()
        model.write(requests[:count])
        model.verify(entries, True)
        calls.assert_matches(context, model)
    assert len(model.rows) == 9
