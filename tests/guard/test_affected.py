"""What to drop after a violation."""

import pytest

import guard_calls as calls
from kvcanary import Guard, Reason


def test_a_broken_link_taints_the_pages_before_it_too(pool, device):
    guard = Guard(pool)
    guard.record(calls.prefill(device, [1, 2], 16))
    foreign = calls.prefill(device, [1], 16)
    foreign.tokens += 1
    pool["k"][1] ^= 1
    guard.record(foreign)
    guard.verify(batch := calls.reading(device, ([1, 2], 32)))
    assert calls.summary(violations := guard.drain()) == [(Reason.CHAIN, 0, 16, 32, ())]
    assert guard.affected(violations, batch).pages == {1, 2}


def test_affected_names_every_holder_of_a_damaged_page_and_what_followed_it(pool, device):
    guard = Guard(pool, reserved_pages=[0])
    tables = [[1, 2, 3], [1, 2, 4], [1, 5, 6], [1, 2, 0]]
    for table in tables[:3]:
        guard.record(calls.prefill(device, table, 16))
    batch = calls.reading(device, *zip(tables, [48, 40, 48, 16], strict=True), request_ids=[10, 11, 12, 13])
    pool["k"][2, 3, 0] ^= 1
    guard.audit(batch)
    affected = guard.affected(guard.drain(), batch)
    assert (affected.requests, affected.pages) == ({10, 11}, {2, 3, 4})
    assert guard.affected([], batch).requests == set()


@pytest.mark.parametrize("mapped", [False, True])
def test_every_reader_of_a_reserved_page_is_named(pool, device, mapped):
    guard = Guard(pool, reserved_pages=[0])
    for table in ([1, 2, 3], [4, 5, 6], [7]):
        guard.record(calls.prefill(device, table, 16))
    if mapped:
        window_map = [0 if slot // 16 in (2, 5) else slot for slot in range(1024)]
        batch = calls.reading(device, ([1, 2, 3], 48), ([4, 5, 6], 48), ([7, 0], 16), window_map=window_map)
    else:
        batch = calls.reading(device, ([1, 0, 3], 48), ([4, 0, 6], 48), ([7, 0], 16))
    guard.verify(batch)
    affected = guard.affected(guard.drain(), batch)
    assert (affected.requests, affected.pages) == ({0, 1}, {3, 6})


@pytest.mark.parametrize(("new", "pages"), [(1, {2, 3, 7}), (40, {2, 3, 4, 5, 7, 8, 9})])
def test_a_window_reaches_back_from_the_cached_tokens(pool, device, new, pages):
    guard, tables = Guard(pool, window=4), [[1, 2, 3, 4, 5], [1, 2, 7, 8, 9]]
    for table in tables:
        guard.record(calls.prefill(device, table, 16, 35))
    pool["k"][2, 15, 0] ^= 1
    batch = calls.reading(device, *((table, 35) for table in tables))
    guard.audit(batch)
    batch.query_starts = batch.prefix_lens.new_tensor([0, new, 2 * new])
    affected = guard.affected(guard.drain(), batch)
    assert (affected.requests, affected.pages) == ({0, 1}, pages)


def test_a_ring_is_held_from_its_start(pool, device):
    guard = Guard(pool, window=32)
    written = calls.prefill(device, [2], 16, 3, ring_starts=[16])
    written.block_table = written.block_table.new_tensor([[1, 2]])
    guard.record(written)
    pool["k"][2, 1, 0] ^= 1
    guard.audit(batch := calls.reading(device, ([1, 2], 3), ([3, 2], 3), ring_starts=[16, 16]))
    assert calls.summary(violations := guard.drain()) in [
        [(Reason.BYTES, reader, 1, 33, ("k",))] for reader in (0, 1)
    ]
    assert guard.affected(violations, batch).requests == {0, 1}


def test_a_batch_of_the_wrong_shape_is_refused(guard, device):
    batch = calls.reading(device, ([1, 2], 20), ([1, 2], 20))
    batch.prefix_lens = batch.prefix_lens[:1]
    with pytest.raises(ValueError, match=r"prefix_lens: expected shape \[2\]"):
        guard.affected([], batch)
