"""Wrong arguments raise before any launch; wild values on the device are reported and never followed."""

import dataclasses
import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import canary_calls
import guard_calls as calls
from kvcanary import Guard, Reason


@pytest.mark.parametrize(
    ("error", "message", "make"),
    [
        (TypeError, "sources: expected a mapping", lambda k: Guard([k])),
        (ValueError, "sources: expected at least one", lambda k: Guard({})),
        (TypeError, "names that are strings", lambda k: Guard({0: k})),
        (TypeError, "source 'k': expected a torch.Tensor", lambda k: Guard({"k": None})),
        (ValueError, "source 'k': expected a non-empty view", lambda k: Guard({"k": k.flatten()})),
        (ValueError, "source 'k': expected a non-empty view", lambda k: Guard({"k": k[:, :, :0]})),
        (
            ValueError,
            r"source 'v': expected shape \[64, 16, ...\], like source 'k'",
            lambda k: Guard({"k": k, "v": k[1:]}),
        ),
        (ValueError, "source 'k': .*meta", lambda k: Guard({"k": k.to("meta")})),
        (ValueError, "sources: expected 1 to 4096", lambda k: Guard({str(i): k for i in range(4097)})),
        (ValueError, "slots: expected 1 to", lambda k: Guard({"k": k[:1].expand(2**27, -1, -1)})),
        (
            ValueError,
            "reserved_pages: expected 0 to 63, got 64",
            lambda k: Guard({"k": k}, reserved_pages=[64]),
        ),
        (TypeError, "reserved_pages", lambda k: Guard({"k": k}, reserved_pages=0)),
        (ValueError, "scrub_period", lambda k: Guard({"k": k}, scrub_period=0)),
        (TypeError, "scrub_period", lambda k: Guard({"k": k}, scrub_period=1.5)),
        (ValueError, "window", lambda k: Guard({"k": k}, window=-1)),
        (ValueError, "window", lambda k: Guard({"k": k}, window=torch.tensor(0))),
        (ValueError, "ring_size: expected 8 to", lambda k: Guard({"k": k}, window=8, ring_size=4)),
        (ValueError, "ring_size: expected none", lambda k: Guard({"k": k}, ring_size=4)),
        (TypeError, "num_tokens: expected an integer", lambda k: Guard({"k": k}).audit_pages([1], 2.5)),
        (ValueError, "scrub_period: expected 1 to", lambda k: Guard({"k": k}, scrub_period=2**31)),
        (TypeError, "block_table: expected an argument .* dict", lambda k: Guard({"k": k}).verify({})),
        (TypeError, "verify_slot_indices: .* NoneType", lambda k: Guard({"k": k}).sweep(None)),
        (
            ValueError,
            "pages: expected at most",
            lambda k: Guard({"k": k}).export_pages(k.new_zeros(1).long().expand(2**27)),
        ),
        (
            ValueError,
            "source: expected at most 1048576",
            lambda k: Guard({"k": k}).copy_slots(*[k.new_zeros(1).long().expand(2**31)] * 2),
        ),
        (ValueError, "source: expected at most", lambda k: Guard({"k": k}).copy_pages(itertools.count(), [])),
        (TypeError, "pages: .*bool", lambda k: Guard({"k": k}).free_pages([True, False])),
        (TypeError, "reserved_pages: .*bool", lambda k: Guard({"k": k}, reserved_pages=[True])),
        (TypeError, "scrub_period: .*bool", lambda k: Guard({"k": k}, scrub_period=True)),
        (ValueError, "log_capacity", lambda k: Guard({"k": k}, log_capacity=0)),
        (ValueError, "on_violation", lambda k: Guard({"k": k}, on_violation="ignore")),
        (
            ValueError,
            "pages: expected indices from 0 to 63, got -1",
            lambda k: Guard({"k": k}).free_pages([-1]),
        ),
        (ValueError, "target: expected 2 indices", lambda k: Guard({"k": k}).copy_pages([1, 2], [3])),
        (
            ValueError,
            "target: expected each index once",
            lambda k: Guard({"k": k}).copy_pages([1, 2], [3, 3]),
        ),
        (ValueError, "num_tokens", lambda k: Guard({"k": k}).export_pages([1], 17)),
        (TypeError, "pages: expected dtype", lambda k: Guard({"k": k}).audit_pages(k[0, 0])),
    ],
)
def test_bad_arguments(pool, error, message, make):
    with pytest.raises(error, match=message):
        make(pool["k"])


@pytest.mark.parametrize(
    ("error", "field", "spoil"),
    [
        (TypeError, "block_table", lambda b: b.block_table.float()),
        (ValueError, "block_table", lambda b: b.block_table[0]),
        (TypeError, "prefix_lens", lambda b: [0]),
        (ValueError, "prefix_lens", lambda b: b.query_starts),
        (ValueError, "query_starts", lambda b: b.prefix_lens),
        (ValueError, "positions", lambda b: b.positions[1:]),
        (TypeError, "slots", lambda b: b.slots.short()),
        (ValueError, "slots", lambda b: None),
        (ValueError, "history", lambda b: b.tokens),
        (ValueError, "request_ids", lambda b: b.tokens),
        (ValueError, "identities", lambda b: b.tokens),
        (ValueError, "parents", lambda b: b.prefix_lens),
        (ValueError, "ring_starts", lambda b: b.prefix_lens),
        (ValueError, "window_map", lambda b: b.tokens[:0]),
    ],
)
def test_a_bad_batch_raises_before_any_launch(pool, device, error, field, spoil):
    guard = Guard(pool)
    batch = calls.prefill(device, [1], 16)
    for call in (guard.verify, guard.record, guard.audit):
        with pytest.raises(error, match=field):
            call(dataclasses.replace(batch, **{field: spoil(batch)}))
    assert not any(dataclasses.astuple(guard.stats()))


def test_record_needs_tokens(pool, device):
    with pytest.raises(ValueError, match="expected all four, got 0"):
        Guard(pool).record(calls.reading(device, ([1], 0)))


@pytest.mark.cuda
def test_a_batch_on_another_device():
    guard = Guard({"k": torch.zeros(4, 4, device="cuda")})
    with pytest.raises(
        ValueError, match="block_table: expected device cuda:0, like the Guard's cache, got cpu"
    ):
        guard.verify(calls.prefill("cpu", [1], 4))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_index_tensors_of_either_width_and_any_stride(pool, device, dtype):
    def strided(batch):
        fields = {f.name: getattr(batch, f.name) for f in dataclasses.fields(batch)}
        return dataclasses.replace(
            batch,
            **{k: torch.stack([v, -v], -1).to(dtype)[..., 0] for k, v in fields.items() if v is not None},
        )

    guard = Guard(pool)
    guard.record(strided(calls.prefill(device, [7, 3], 16)))
    guard.audit(
        strided(
            calls.reading(
                device,
                ([7, -3], 17),
                ([7, 3], 3),
                history=[[-1, -1, -1], [100, -9, 102]],
                request_ids=[-4, 5],
            )
        )
    )
    assert calls.summary(guard.drain()) == [(Reason.RANGE, -4, 16, None, ()), (Reason.TOKEN, 5, 1, 113, ())]


@pytest.mark.parametrize("padding", [0, -1])
def test_a_bad_offset_costs_only_its_own_request(pool, device, padding):
    guard = Guard(pool)
    table, starts = [[1], [2]] + [[0]] * 6, [0, 3, 6] + [padding] * 6
    guard.record(
        calls.batch(
            device,
            block_table=table,
            prefix_lens=[0] * 8,
            query_starts=starts,
            tokens=[5] * 6,
            positions=[0, 1, 2] * 2,
            slots=[16, 17, 18, 32, 33, 34],
        )
    )
    guard.audit(calls.reading(device, ([1], 3), ([2], 3)))
    violations = guard.drain()
    assert {v.reasons for v in violations} == {Reason.RANGE}
    assert min(v.request for v in violations) == 2


def test_empty_batches(pool, device):
    guard = Guard(pool, check_padding=True)
    for requests in (0, 2):
        batch = calls.batch(
            device,
            block_table=[],
            prefix_lens=[0] * requests,
            query_starts=[0] * (requests + 1),
            tokens=[],
            positions=[],
            slots=[],
        )
        batch.block_table = batch.block_table.view(requests, 0)
        for call in (guard.verify, guard.record, guard.audit):
            call(batch)
    guard.copy_pages([], [])
    guard.restore_pages([], guard.export_pages([]))
    assert (guard.drain(), guard.stats().steps) == ([], 2)


WILD = [-(2**63), -(2**31), -7, -1, 0, 1, 3, 64, 1024, 2**30, 2**31 - 1, 2**31, 2**32 + 1, 2**60, 2**63 - 1]


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32))
@pytest.mark.repetitive
def test_wild_values_in_any_field_leave_the_guard_working(device, seed):
    rng = random.Random(seed)
    cache = canary_calls.random_bytes(64, 16, 16, device=device)
    window = rng.choice([None, 5, 32])
    guard = Guard(
        {"k": cache},
        reserved_pages=[0],
        scrub_period=2,
        window=window,
        check_padding=True,
        on_violation=lambda v: None,
    )
    for step in range(4):
        positions = [20 * step + j for _ in range(2) for j in range(20)]
        fields = {
            "block_table": [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]],
            "prefix_lens": [20 * step] * 2,
            "query_starts": [0, 20, 40],
            "tokens": positions,
            "positions": positions,
            "slots": [16 + p + 80 * (t >= 20) for t, p in enumerate(positions)],
        }
        optional = {
            "history": [list(range(70))] * 2,
            "identities": [0, 0],
            "parents": list(range(-1, 19)) * 2,
            "window_map": list(range(150)),
        }
        optional |= {"ring_starts": [0, 0]} if window else {}
        batch = calls.batch(device, **fields, **{k: v for k, v in optional.items() if rng.random() < 0.4})
        tensors = [t for f in dataclasses.fields(batch) if (t := getattr(batch, f.name)) is not None]
        for tensor in rng.choices(tensors, k=rng.randint(1, 6)):
            tensor.view(-1)[rng.randrange(tensor.numel())] = rng.choice(WILD)
        for call in (guard.verify, guard.record, guard.audit):
            call(batch)
        wild = canary_calls.longs(rng.sample(WILD, 4), device)
        guard.copy_pages(wild, wild.flip(0))
        guard.copy_slots(wild, wild.flip(0))
        guard.audit_pages(wild)
        guard.free_pages(wild)
        guard.sweep(canary_calls.verify_plan([rng.choices(WILD, k=4) for _ in range(8)], device))
        violations = guard.drain()
        assert all(v.slot is None or 0 <= v.slot < 1024 for v in violations)
        assert guard.affected(violations, batch).pages <= set(range(1, 64))

    guard.record(calls.prefill(device, [40], 16))
    cache[40, 15, 0] ^= 1
    guard.audit(calls.reading(device, ([40], 16)))
    assert calls.summary(guard.drain()) == [(Reason.BYTES, 0, 15, 655, ("k",))]
