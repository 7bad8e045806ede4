"""The scrub's promise: a byte that a step reads was hashed within `scrub_period` verifies of its page."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import canary_calls
import guard_calls as calls
from kvcanary import Guard, Reason

SLOT_BYTES = 96


def damage_everything(pool):
    """From here on, the violations of a step are exactly the slots that it hashed."""
    pool["v"].bitwise_not_()


def hashed_slots(guard):
    violations = guard.drain()
    assert {(v.reasons, v.count) for v in violations} <= {(Reason.BYTES, 1)}
    return {v.slot for v in violations}


@settings(max_examples=15)
@given(seed=st.integers(0, 2**32), period=st.sampled_from([1, 2, 3, 8]))
@pytest.mark.repetitive
def test_the_promise_holds_while_requests_grow_move_and_take_turns(device, seed, period):
    rng = random.Random(seed)
    cache = canary_calls.random_bytes(24, 4, 16, device=device)
    guard = Guard({"k": cache}, scrub_period=period, on_violation=lambda violation: None)
    pages = rng.sample(range(24), 24)
    tables = [pages[:8], pages[8:16], pages[:3] + pages[16:21]]
    for table in tables:
        guard.record(calls.prefill(device, table, 4))
    cache.bitwise_not_()
    lengths = [rng.randint(1, 9) for _ in tables]
    age = dict.fromkeys(range(24 * 4), 0)
    for _ in range(5 * period + 5):
        turn = rng.sample(range(3), rng.randint(1, 3))
        guard.verify(calls.reading(device, *((tables[r], lengths[r]) for r in turn)))
        read = {tables[r][p // 4] * 4 + p % 4 for r in turn for p in range(lengths[r])}
        included = {slot // 4 for slot in read}
        hashed = hashed_slots(guard)
        assert hashed <= read
        for slot in age:
            age[slot] = 0 if slot in hashed else age[slot] + (slot // 4 in included)
        assert max(age[slot] for slot in read) < period
        for r in turn:
            lengths[r] = min(lengths[r] + rng.choice([0, 1, 1, 5]), 32)


@pytest.mark.repetitive
def test_a_period_hashes_everything_once_and_a_shared_prefix_only_once(pool, device):
    guard = Guard(pool, scrub_period=8)
    guard.record(calls.prefill(device, range(64), 16))
    damage_everything(pool)
    batch = calls.reading(device, *[(range(64), 1024)] * 50)
    for _ in range(2):
        steps = []
        for _ in range(8):
            guard.verify(batch)
            steps.append(hashed_slots(guard))
        assert sorted(slot for step in steps for slot in step) == list(range(1024))
        assert max(map(len, steps)) <= 2 * 1024 / 8, "a prefill must not come due all at once"
    stats = guard.stats()
    assert (stats.steps, stats.slots_checked) == (16, 16 * 50 * 1024)
    assert (stats.bytes_checked, stats.bytes_skipped) == (
        2 * 1024 * SLOT_BYTES,
        (16 * 50 - 2) * 1024 * SLOT_BYTES,
    )


@pytest.mark.repetitive
def test_without_a_scrub_only_an_audit_reads_bytes(pool, device):
    guard = Guard(pool, scrub_period=None)
    guard.record(calls.prefill(device, [3], 16))
    damage_everything(pool)
    batch = calls.reading(device, ([3], 10))
    for _ in range(200):
        guard.verify(batch)
    assert (guard.drain(), guard.stats().bytes_checked) == ([], 0)
    guard.audit(batch)
    assert hashed_slots(guard) == set(range(48, 58))
    assert guard.stats().steps == 200


@pytest.mark.repetitive
def test_moved_bytes_are_hashed_at_once_and_then_spread_again(pool, device):
    guard = Guard(pool, scrub_period=8)
    guard.record(calls.prefill(device, range(64), 16))
    damage_everything(pool)
    guard.copy_pages(range(64), range(64))
    sizes = []
    for _ in range(9):
        guard.verify(calls.reading(device, (range(64), 1024)))
        sizes.append(len(hashed_slots(guard)))
    assert (sizes[0], sum(sizes[1:])) == (1024, 1024)
    assert max(sizes[1:]) < 512


def test_a_short_window_is_scrubbed_before_it_moves_on(pool, device):
    guard = Guard(pool, window=8)
    guard.record(calls.prefill(device, [3], 16, 8))
    damage_everything(pool)
    for _ in range(7):  # in a ring, the eighth would overwrite it
        guard.verify(calls.reading(device, ([3], 8)))
    assert hashed_slots(guard) == set(range(48, 56))


def test_an_audit_reads_the_slots_that_its_batch_just_wrote(pool, device):
    guard = Guard(pool)
    batch = calls.prefill(device, [3], 16)
    guard.record(batch)
    damage_everything(pool)
    batch.prefix_lens += 16
    guard.audit(batch)
    assert hashed_slots(guard) == set(range(48, 64))


@pytest.mark.cuda
def test_verify_and_record_replay_in_a_graph_and_the_scrub_moves_on():
    cache = canary_calls.random_bytes(8, 16, 64, device="cuda")
    guard = Guard({"k": cache}, scrub_period=8)
    guard.record(calls.prefill("cuda", range(8), 16, 64))
    step = calls.prefill("cuda", range(8), 16, 65, start=64)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        guard.verify(step)
        guard.record(step)
        for field in (step.prefix_lens, step.tokens, step.positions, step.slots):
            field += 1
    for _ in range(20):
        graph.replay()
    assert guard.drain() == []
    cache.view(128, 64)[:84] ^= 1
    for _ in range(8):
        graph.replay()
    assert hashed_slots(guard) == set(range(84))
    assert guard.stats().steps == 28
