"""What `record` makes of a step's new tokens."""

import random

import pytest
import torch

import guard_calls as calls
import oracle
from kvcanary import Guard, Reason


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
