"""What `record` makes of a step's new tokens."""

import random
import time
import timeit

import pytest
import torch

import guard_calls as calls
import oracle
from kvcanary import Batch, Guard, Reason


@pytest.mark.parametrize("length", [10, 200])
@pytest.mark.parametrize("drafts", [0, 70])
def test_a_tree_chains_through_tokens_that_a_window_left_unstored(pool, device, length, drafts):
    rng, pages = random.Random(0), range(1, 20)
    parents = [*range(-1, length - 1), *(rng.randrange(length - 3, length + n) for n in range(drafts))]
    positions, prevs = [], []
    for parent in parents:
        positions.append(0 if parent < 0 else positions[parent] + 1)
        prevs.append(
            oracle.anchor() if parent < 0 else oracle.link(100 + parent, positions[parent], prevs[parent])
        )
    batch = calls.prefill(device, pages, 16, len(parents), parents=parents)
    batch.positions = batch.positions.new_tensor(positions)
    batch.slots[: length - 4] = -1
    guard = Guard(pool, window=4)
    guard.record(batch)
    stored = [row[2] % 2**64 for row in calls.exported_rows(guard, pages, len(parents))]
    assert (stored[length - 4 :], guard.drain()) == (prevs[length - 4 :], [])


@pytest.mark.parametrize("check", [True, False])
def test_stale_bytes_name_the_new_token_and_can_be_switched_off(pool, device, check):
    guard, batch = Guard(pool, check_stale_bytes=check), calls.prefill(device, [1], 16, 1)
    guard.record(batch)
    batch.tokens += 5
    guard.record(batch)
    found = [(v.reasons, v.slot, v.expected, v.found) for v in guard.drain()]
    assert found == [(Reason.STALE_BYTES, 16, None, 105)] * check


@pytest.mark.parametrize("copied", [True, False])
def test_a_guard_over_a_copy_of_the_cache_draws_one_warning(device, caplog, copied):
    head_major = torch.zeros(16, 2, 16, 8, device=device)
    view = head_major.transpose(1, 2)
    guard = Guard({"k": view.flatten(2) if copied else view})
    for page in range(16):
        head_major[page, :, 1:] = page + 1  # a few zero slots are no cause
        guard.record(calls.prefill(device, [page], 16))
        assert guard.drain() == []
    assert caplog.text.count("all zeros") == copied


def test_padding_among_a_windows_tokens_is_not_chained(device):
    guard = Guard({"k": torch.ones(4, 4, 8, device=device)}, window=4)
    new = {"tokens": [10, 0, 11, 0], "positions": [0, 0, 1, 3], "slots": [4, -1, 5, -1]}
    guard.record(calls.batch(device, block_table=[[1]], prefix_lens=[0], query_starts=[0, 4], **new))
    guard.verify(calls.reading(device, ([1], 2)))
    assert (guard.drain(), guard.stats().slots_checked) == ([], 2)


@pytest.mark.parametrize("slots", [[4, 5, 6, -1], [-1, 4, 5, 6]])
def test_padding_does_not_hide_the_end_of_a_page(device, slots):
    cache = torch.ones(4, 4, 8, device=device)
    cache[1, 3, 0] = torch.nan
    guard, positions = Guard({"k": cache}, check_padding=True), [slot % 4 for slot in slots]
    new = {"tokens": positions, "positions": positions, "slots": slots}
    guard.verify(calls.batch(device, block_table=[[1]], prefix_lens=[0], query_starts=[0, 4], **new))
    assert [(v.reasons, v.slot) for v in guard.drain()] == [(Reason.NON_FINITE, 7)]


def nested(device, depth, order):
    """Request r writes position r, after the prefix that the others are writing."""
    order = torch.tensor(order, device=device)
    table = torch.arange(depth, device=device).expand(depth, -1)
    starts = torch.arange(depth + 1, device=device)
    return Batch(
        block_table=table,
        prefix_lens=order,
        query_starts=starts,
        tokens=order + 100,
        positions=order,
        slots=order,
    )


@pytest.mark.parametrize("arrange", [list.sort, list.reverse, random.Random(0).shuffle])
def test_nested_requests_are_linked_in_any_order(device, arrange):
    cache, order = torch.ones(50, 1, 8, device=device), list(range(50))
    arrange(order)
    guard, plain = Guard({"k": cache}), Guard({"k": cache})
    assert calls.verdict(guard, nested(device, 50, order)).ok
    plain.record(calls.prefill(device, range(50), 1))
    assert calls.exported_rows(guard, range(50)) == calls.exported_rows(plain, range(50))


def padded(device, size, _):
    zeros = torch.zeros(size + 1, dtype=torch.int64, device=device)
    each = zeros[1:]
    return Batch(
        block_table=each[:, None],
        prefix_lens=each,
        query_starts=zeros,
        tokens=each,
        positions=each,
        slots=each,
    )


@pytest.mark.parametrize("make_batch", [nested, padded])
@pytest.mark.large
def test_time_grows_no_faster_than_the_batch(device, make_batch):
    def seconds(size):
        guard = Guard({"k": torch.ones(size, 1, 8, device=device)})
        batch = make_batch(device, size, list(range(size))[::-1])
        # On a busy machine, the threads that only the larger batch wakes may wait long for a core.
        clock = time.process_time if device.type == "cpu" else time.perf_counter
        return min(
            timeit.repeat(lambda: (guard.record(batch), guard.drain()), timer=clock, number=1, repeat=5)
        )

    assert seconds(32000) < 64 * seconds(2000)
