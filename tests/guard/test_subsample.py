"""Pools that keep a row for every n-th token, against a row-by-row account."""

import random
from itertools import accumulate

import pytest
import torch

import guard_calls as calls
import oracle
from canary_calls import longs, random_bytes
from kvcanary import Guard, Reason


def batch_of(device, tables, texts, spans, page_size, dtype=torch.int64):
    new = [(row, p) for row, span in enumerate(spans) for p in range(*span)]
    return calls.batch(
        device,
        dtype,
        block_table=tables,
        prefix_lens=[start for start, _ in spans],
        query_starts=[0, *accumulate(end - start for start, end in spans)],
        tokens=[texts[row][p] for row, p in new] + [0],
        positions=[p for _, p in new] + [0],
        slots=[tables[row][p // page_size] * page_size + p % page_size for row, p in new] + [-1],
        history=texts,
    )


@pytest.mark.parametrize(("stride", "offset"), [(1, None), (2, None), (4, None), (128, None), (4, 0), (3, 1)])
def test_any_chunks_and_rollbacks_give_each_row_its_record(device, stride, offset):
    rng, rows = random.Random(stride), random_bytes(16, 4, 132, device=device)
    guard, tables = Guard({"rows": rows}, scrub_period=2), [[3, 9, 1, 7, 5], [2, 4, 8, 6, 15]]
    texts, lengths = [rng.choices(range(9), k=20 * stride) for _ in tables], [0, 0]
    while min(lengths) < 20 * stride:
        starts = [max(length - rng.choice([0, 0, 0, 2]), 0) for length in lengths]
        lengths = [
            min(start + rng.choice([0, 1, 1, stride, 3 * stride + 1]), 20 * stride) for start in starts
        ]
        spans = list(zip(starts, lengths, strict=True))
        batch = batch_of(device, tables, texts, spans, 4 * stride, rng.choice([torch.int32, torch.int64]))
        assert calls.verdict(guard, batch.subsample(stride, offset=offset)).ok
    for table, text in zip(tables, texts, strict=True):
        prev, expected = oracle.anchor(), []
        for row in range(20):
            token = text[row * stride + (stride - 1 if offset is None else offset)]
            expected.append([token, row, oracle.signed(prev)])
            prev = oracle.link(token, row, prev)
        assert [row[:3] for row in calls.exported_rows(guard, table)] == expected
    assert guard.stats().bytes_checked > 0


@pytest.mark.parametrize("row", [-1, 6])
def test_a_row_that_a_chunk_leaves_out_or_misplaces_is_missed_at_the_next_read(device, row):
    guard, texts = Guard({"rows": random_bytes(2, 4, 8, device=device)}), [list(range(16))]
    guard.record(batch_of(device, [[1]], texts, [(0, 6)], 16).subsample(4))
    guard.record(
        batch_of(device, [[1]], texts, [(6, 8)], 16).subsample(4, slots=longs([-1, row, -1], device))
    )
    guard.audit(calls.reading(device, ([1], 8)).subsample(4))
    assert calls.summary(guard.drain()) == [(Reason.UNWRITTEN, 0, 1, 5, ())]


def test_wild_values_stay_wild(device):
    batch = batch_of(device, [[0]], [list(range(4))], [(3, 4)], 4)
    batch.prefix_lens[0], batch.slots[0] = -1, -3
    rows = batch.subsample(4, offset=0)
    assert (rows.prefix_lens.tolist(), rows.slots.tolist()) == ([-1], [-3, -1])


def test_packed_values_and_their_block_scales_are_sources(device):
    values = random_bytes(4, 4, 2, 64, device=device)
    scales = {"nvfp4": torch.float8_e4m3fn, "mxfp8": torch.float8_e8m0fnu}
    raw = {name: random_bytes(4, 2, 4, 8, device=device).transpose(1, 2) % 100 for name in scales}
    guard = Guard({"values": values} | {name: raw[name].view(dtype) for name, dtype in scales.items()})
    guard.record(calls.prefill(device, [1], 4))
    for view in raw.values():
        view[1, 2, 1, 7] += 1
    guard.audit_pages([1])
    assert calls.summary(guard.drain()) == [(Reason.BYTES, None, 2, 6, ("nvfp4", "mxfp8"))]


@pytest.mark.parametrize(
    ("fields", "options", "error", "name"),
    [
        ({}, {"stride": 0}, ValueError, "stride"),
        ({}, {"stride": 2.0}, TypeError, "stride"),
        ({}, {"stride": 4, "offset": 4}, ValueError, "offset"),
        ({}, {"stride": 4, "slots": [1]}, TypeError, "slots"),
        ({}, {"stride": 4, "slots": torch.arange(9)}, ValueError, "slots"),
        ({"parents": torch.arange(5)}, {"stride": 4}, ValueError, "parents"),
        ({"history": torch.arange(5)}, {"stride": 4}, ValueError, "history"),
        ({"prefix_lens": torch.ones(1)}, {"stride": 4}, TypeError, "prefix_lens"),
    ],
)
def test_bad_input(fields, options, error, name):
    batch = batch_of("cpu", [[0]], [list(range(4))], [(0, 4)], 4)
    for field, value in fields.items():
        setattr(batch, field, value)
    with pytest.raises(error, match=f"{name}: expected"):
        batch.subsample(**options)
