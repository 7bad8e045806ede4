import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import canary_calls as calls
import oracle
from kvcanary import ops

TOP = 2**63 - 1  # the slot of an index that could not be looked up
UNTOUCHED = -7
INPUTS = ("req_pool_indices", "prefix_lens", "extend_seq_lens")


def model(
    rows, prefixes, extends, table, *, capacity, window=0, mapping=None, tokens=None, lens=None, offset=0
):
    """The entries (None if they do not fit), the write offsets and the seeds."""

    def slot(row, position):
        if not (0 <= row < len(table) and 0 <= position < len(table[row])):
            return TOP
        found = table[row][position]
        if mapping is None or found < 0:
            return found
        return mapping[found] if found < len(mapping) else TOP

    def entry(request, row, position):
        previous = slot(row, position - 1) if position else -1
        if tokens is not None and not 0 <= row < len(tokens):
            return TOP, -1, position, previous
        known = tokens is not None and 0 <= position + offset < min(lens[request], len(tokens[row]))
        return slot(row, position), tokens[row][position + offset] if known else -1, position, previous

    spans, offsets, seeds = [], [0], []
    for row, prefix, extend in zip(rows, prefixes, extends, strict=True):
        prefix, extend = (max(prefix, 0), max(extend, 0)) if row else (0, 0)
        spans.append(range(max(0, prefix - window) if window else 0, prefix))
        offsets.append(min(offsets[-1] + extend, TOP))
        seeds.append(slot(row, min(prefix, len(table[0])) - 1) if prefix and extend else -1)
    if sum(map(len, spans)) > capacity:
        return None, offsets, seeds
    return [entry(r, rows[r], p) for r, span in enumerate(spans) for p in span], offsets, seeds


def padded_table(rows, device):
    """With a row stride wider than its rows."""
    table = torch.full((len(rows), len(rows[0]) + 3), UNTOUCHED, dtype=torch.int32, device=device)[:, :-3]
    return table.copy_(torch.tensor(rows, dtype=torch.int32))


def arguments(
    device,
    rows,
    prefixes,
    extends,
    table,
    *,
    capacity,
    window=0,
    mapping=None,
    tokens=None,
    lens=None,
    offset=0,
):
    verify = ops.VerifyPlan.allocate(verify_capacity=capacity, device=device)
    write = ops.WritePlan.allocate(write_req_capacity=len(rows) + 3, device=device)
    for plan in (verify, write):
        for field in plan.__slots__:
            getattr(plan, field).fill_(UNTOUCHED)
    return {
        "verify_plan_out": verify,
        "write_plan_out": write,
        **{
            name: calls.longs(values, device)
            for name, values in zip(INPUTS, (rows, prefixes, extends), strict=True)
        },
        "req_to_token": padded_table(table, device),
        "swa_window_size": window,
        "full_to_swa_index_mapping": None if mapping is None else calls.longs(mapping, device),
        "verify_capacity": capacity,
        "req_to_verify_expected_tokens": None if tokens is None else padded_table(tokens, device),
        "req_to_verify_expected_tokens_valid_lens": None if lens is None else calls.longs(lens, device),
        "kv_token_id_vs_position_offset": offset,
    }


def assert_planned(given, expected, *, fresh=True):
    entries, offsets, seeds = expected
    verify, write, capacity = given["verify_plan_out"], given["write_plan_out"], given["verify_capacity"]
    stored = calls.entries_in(verify, capacity)
    count = len(entries or ())
    assert stored[:count] == (entries or [])
    assert not fresh or set(stored[count:]) <= {(UNTOUCHED,) * 4}
    assert (verify.verify_num_valid.item(), verify.enable.item()) == (
        (capacity, 0) if entries is None else (count, 1)
    )
    assert write.write_offsets.tolist() == [*offsets, 0, 0, 0]
    assert write.write_seed_slot_indices.tolist() == seeds + [UNTOUCHED] * 3
    assert write.write_num_valid_reqs.item() == len(seeds)


def check(device, *batch, **options):
    given = arguments(device, *batch, **options)
    ops.launch_canary_plan_kernels(**given)
    assert_planned(given, model(*batch, **options))
    return given


TABLE = [[0, 0, 0, 0], [5, 6, 7, 8], [9, 3, 4, 2]]


def test_a_plan_worked_out_by_hand(device):
    given = arguments(
        device,
        [2, 0, 1],
        [3, 4, 1],
        [1, 5, 2],
        TABLE,
        capacity=3,
        window=2,
        mapping=[0, 0, 0, 30, 40, 50, 0, 0, 0, 0],
        tokens=[[0] * 4, [10, 11, 12, 13], [20, 21, 22, 23]],
        lens=[3, 4, 4],
        offset=1,
    )
    ops.launch_canary_plan_kernels(**given)
    assert_planned(given, ([(30, 22, 1, 0), (40, -1, 2, 30), (50, 11, 0, -1)], [0, 1, 1, 3], [40, -1, 50]))


def hostile(low, high):
    wild = st.sampled_from([-1, -(2**63), TOP, TOP - 1, 2**62, 2**32, 2**32 + 1, 2**31, -(2**32) + 1])
    return st.one_of(*[st.integers(low, high)] * 7, st.integers(low - 2, high + 2), wild)


@pytest.mark.repetitive
@settings(max_examples=250)
@given(data=st.data(), count=st.integers(0, 6), width=st.integers(0, 9), seed=st.integers(0, 99))
def test_hostile_indices_and_lengths(device, data, count, width, seed):
    def column(values):
        return data.draw(st.lists(values, min_size=count, max_size=count))

    def table(rows, columns):
        values = [*range(-1, 22), 2**31 - 1, -(2**31)]
        return [rng.choices(values, k=columns) for _ in range(rows)]

    rng = random.Random(seed)
    options = {"capacity": data.draw(st.sampled_from([1, 7, 80, 80])), "offset": data.draw(hostile(-1, 2))}
    if data.draw(st.booleans()):
        options["mapping"] = rng.choices(range(-1, 50), k=20)
        options["window"] = data.draw(st.sampled_from([0, 1, 3, 9, TOP]))
    if data.draw(st.booleans()):
        options.update(tokens=table(rng.choice([3, 5, 5]), rng.randint(0, 10)), lens=column(hostile(0, 10)))
    batch = column(hostile(0, 4)), column(hostile(0, width)), column(hostile(0, 5)), table(5, width)
    check(device, *batch, **options)


@pytest.mark.parametrize(
    ("count", "width"), [(511, 5), (512, 5), (513, 40), (1024, 2), (4097, 9), (70_001, 2), (3, 60_011)]
)
def test_any_batch_size(device, count, width):
    rng = random.Random(count)
    table = [rng.choices(range(10**6), k=width) for _ in range(9)]
    # Long stretches of padding leave whole chunks of the batch without entries.
    rows = [0 if 1500 < request < 2900 else rng.randint(count < 9, 8) for request in range(count)]
    prefixes = [rng.randint(width // 2, width) for _ in rows]
    total = sum(prefix for row, prefix in zip(rows, prefixes, strict=True) if row)
    batch = rows, prefixes, rng.choices(range(4), k=count), table
    assert (
        check(device, *batch, capacity=total, tokens=table, lens=prefixes)["verify_plan_out"].enable.item()
        == 1
    )
    assert check(device, *batch, capacity=total - 1)["verify_plan_out"].enable.item() == 0


def test_lengths_whose_sum_wraps_do_not_look_small(device):
    given = check(device, [1] * 5, [2**62] * 4 + [1], [2**62] * 4 + [1], TABLE, capacity=8)
    assert given["verify_plan_out"].enable.item() == 0


@pytest.mark.parametrize(("row", "prefix", "positions"), [(3, 2, [0, 1]), (-1, 1, [0]), (1, 6, [4, 5])])
def test_an_index_outside_the_table_becomes_a_violation(device, row, prefix, positions):
    context = calls.make_context(device, 10)
    calls.write(context, [calls.sequence(TABLE[1])])
    plan = check(device, [row], [prefix], [0], TABLE, capacity=8)["verify_plan_out"]
    ops.launch_canary_verify_kernel(context=context, plan=plan, check_verify_expected_token=True)
    assert [(row[2], row[7]) for row in calls.rows(context)] == [(p, oracle.OUT_OF_RANGE) for p in positions]


def test_lengths_without_a_token_table_are_ignored(device):
    check(device, [1], [2], [1], TABLE, capacity=2, lens=[4])


@pytest.mark.cuda
def test_a_graph_follows_lengths_that_change():
    batches = [
        ([1, 2], [4, 1], [1, 2]),
        ([2, 0], [2, 3], [0, 1]),
        ([1, 2], [4, 4], [1, 1]),
        ([0, 1], [0, 3], [1, 1]),
    ]
    given = arguments("cuda", *batches[0], TABLE, capacity=6)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.launch_canary_plan_kernels(**given)
    for batch in batches:
        for name, values in zip(INPUTS, batch, strict=True):
            given[name].copy_(torch.tensor(values))
        graph.replay()
        assert_planned(given, model(*batch, TABLE, capacity=6), fresh=False)


LENS = "req_to_verify_expected_tokens_valid_lens"


@pytest.mark.parametrize(
    ("error", "name", "change"),
    [
        (TypeError, "req_pool_indices", torch.Tensor.int),
        (ValueError, "req_pool_indices", lambda rows: rows.repeat(9)),
        (ValueError, "prefix_lens", lambda lens: lens[:1]),
        (ValueError, "extend_seq_lens", lambda lens: lens.repeat(2)[::2]),
        (ValueError, "extend_seq_lens", lambda lens: lens.to("meta")),
        (TypeError, "req_to_token", torch.Tensor.long),
        (ValueError, "req_to_token", torch.Tensor.t),
        (ValueError, "req_to_token", lambda table: table[0]),
        (ValueError, "swa_window_size", lambda _: -1),
        (TypeError, "swa_window_size", float),
        (ValueError, "full_to_swa_index_mapping", lambda _: None),
        (ValueError, "full_to_swa_index_mapping", lambda table: table[:0]),
        (TypeError, "full_to_swa_index_mapping", torch.Tensor.int),
        (ValueError, "verify_capacity", lambda capacity: capacity + 1),
        (TypeError, "req_to_verify_expected_tokens", torch.Tensor.long),
        (ValueError, LENS, lambda _: None),
        (ValueError, LENS, lambda lens: lens[:1]),
        (TypeError, "kv_token_id_vs_position_offset", lambda _: None),
    ],
)
def test_a_bad_argument_is_named(device, error, name, change):
    given = arguments(
        device,
        [1, 2],
        [1, 1],
        [1, 1],
        TABLE,
        capacity=4,
        window=2,
        mapping=[0] * 10,
        tokens=TABLE,
        lens=[1, 1],
    )
    with pytest.raises(error, match=f"^{name}: expected"):
        ops.launch_canary_plan_kernels(**{**given, name: change(given[name])})
    assert given["verify_plan_out"].enable.item() == UNTOUCHED


def test_a_plan_that_overlaps_its_input_is_refused(device):
    given = arguments(device, [1, 2], [1, 1], [1, 1], TABLE, capacity=4)
    given["prefix_lens"] = given["write_plan_out"].write_offsets[:2]
    with pytest.raises(ValueError, match="overlaps prefix_lens"):
        ops.launch_canary_plan_kernels(**given)
