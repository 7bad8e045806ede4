"""Guard.sweep."""

import pytest
import torch

import canary_calls
import guard_calls as calls
from kvcanary import Guard, Reason
from kvcanary.sweep import build_verify_plan_radix_sweep
from sweep.trees import Node, cache


def test_a_disabled_plan_counts_as_skipped(guard, device):
    plan = canary_calls.verify_plan(canary_calls.entries_of(range(16, 36)), device)
    plan.enable.zero_()
    guard.sweep(plan)
    assert (guard.stats().slots_checked, guard.stats().slots_skipped) == (0, 20)


def test_a_sweep_checks_records_and_bytes_from_a_plan(guard, pool, device):
    entries = canary_calls.entries_of(range(16, 36))
    guard.sweep(canary_calls.verify_plan(entries, device))
    assert (guard.drain(), guard.stats().bytes_checked) == ([], 20 * 96)
    pool["k"][1, 2, 0] ^= 1
    entries[9] = (25, 109, 9, 20)
    entries[12] = (28, 5, 12, 27)
    guard.sweep(canary_calls.verify_plan([*entries, (1024, -1, 20, 35)], device))
    assert [(v.reasons, v.slot) for v in guard.drain()] == [
        (Reason.BYTES, 18),
        (Reason.CHAIN, 25),
        (Reason.TOKEN, 28),
        (Reason.RANGE, None),
    ]


def test_a_real_slot_0_is_checked_as_a_predecessor(pool, device):
    guard = Guard(pool)
    guard.record(calls.prefill(device, [0], 16))
    plan = canary_calls.verify_plan([(1, 101, 1, 0)], device)
    guard.sweep(plan)
    assert guard.drain() == []
    other = calls.prefill(device, [0], 16, 1)
    other.tokens += 1
    pool["k"][0, 0] ^= 1
    guard.record(other)
    guard.sweep(plan)
    assert [(v.reasons, v.slot) for v in guard.drain()] == [(Reason.CHAIN, 1)]


def test_predecessor_0_means_evicted_where_slot_0_holds_another_position(pool, device):
    guard = Guard(pool)
    guard.record(calls.prefill(device, [0, 1], 16))
    guard.sweep(canary_calls.verify_plan([(16, 116, 16, 0)], device))
    assert (guard.drain(), guard.stats().slots_checked) == ([], 1)


@pytest.mark.parametrize(("reserved", "slot_0_is_used"), [([0], False), ([], False), ([], True)])
def test_slots_evicted_from_a_window_are_skipped(pool, device, reserved, slot_0_is_used):
    guard = Guard(pool, window=4, reserved_pages=reserved)
    guard.record(calls.prefill(device, [1], 16, 8))
    if slot_0_is_used:
        guard.record(calls.prefill(device, [0], 16, 1))
    plan = build_verify_plan_radix_sweep(
        radix_cache=cache(device, Node(range(1, 9), device)),
        swa_window_size=4,
        full_to_swa_index_mapping=torch.tensor([0] * 5 + [20, 21, 22, 23], device=device),
    )
    guard.sweep(plan)
    assert (guard.drain(), guard.stats().slots_checked, guard.stats().slots_skipped) == ([], 4, 4)
