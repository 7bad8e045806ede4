"""A cache of short rows, for which the Guard keeps 16 bits a row and a checksum for each group of rows."""

import itertools

import pytest
import torch

import canary_calls
import guard_calls as calls
import oracle
from kvcanary import Guard, Reason

SOURCES, PAGES = 40, 256


def guard_over(cache, **options):
    return Guard({str(index): source for index, source in enumerate(cache)}, **options)


@pytest.fixture
def cache(device):
    return canary_calls.random_bytes(SOURCES, PAGES, 16, 16, device=device)


@pytest.fixture
def guard(cache, device):
    guard = guard_over(cache, scrub_period=32, on_violation=lambda violation: None)
    assert guard.nbytes < PAGES * 16 * SOURCES * 8
    guard.record(calls.prefill(device, [0, 1], 16))
    return guard


def change_unseen_by_its_tag(row):
    data = bytes(row.tolist())
    others = (count.to_bytes(8, "little") + data[8:] for count in itertools.count())
    tag = oracle.digest(data) % 2**16
    row.copy_(torch.tensor(list(next(other for other in others if oracle.digest(other) % 2**16 == tag))))


@pytest.mark.parametrize(
    ("dtype", "scales", "share"),
    [(torch.bfloat16, False, 0.01), (torch.float8_e4m3fn, False, 0.02), (torch.float8_e4m3fn, True, 0.035)],
)
@pytest.mark.parametrize(
    ("sources", "width"), [(64, 1024), (160, 128), (96, 512), (61, 576), (32, 512), (72, 256)]
)
@pytest.mark.parametrize("page_size", [1, 16])
def test_memory(dtype, scales, share, sources, width, page_size):
    shape = (2**17 // page_size, page_size)
    views = [torch.empty(width, dtype=dtype).expand(*shape, -1)] * sources
    views += [torch.empty(1).expand(*shape, -1)] * (sources * scales)
    assert guard_over(views).nbytes <= share * sum(view.numel() * view.element_size() for view in views)


def test_a_finding_names_its_sources(guard, cache, device):
    cache[[3, 38], 1, 2, 0] ^= 1
    guard.audit(calls.reading(device, ([0, 1], 32)))
    assert calls.summary(guard.drain()) == [(Reason.BYTES, 0, 18, 18, ("3", "38"))]


@pytest.mark.large
def test_a_change_that_its_tag_misses_is_still_found_within_a_period(guard, cache, device):
    batch, row = calls.reading(device, ([0, 1], 32)), cache[17, 0, 5]
    original = row.clone()
    change_unseen_by_its_tag(row)
    changed, good = row.clone(), 0
    for wait in range(0, 40, 3):
        row.copy_(original)
        for _ in range(wait):
            good = (verdict := calls.verdict(guard, batch)).step
            assert verdict.ok
        row.copy_(changed)
        verdicts = (calls.verdict(guard, batch) for _ in range(32))
        assert next(v for v in verdicts if not v.ok).requests[0].last_good_step <= good
        (violation,) = guard.drain()
        assert (violation.slot, "17" in violation.sources) == (5, True)


def test_an_export_is_that_of_a_guard_with_whole_digests(guard, cache, device):
    small = guard_over(cache[:, :4])
    small.record(calls.prefill(device, [0, 1], 16))
    assert calls.exported_rows(guard, [0, 1]) == calls.exported_rows(small, [0, 1])


@pytest.mark.parametrize("receiver", ["itself", "tags", "whole digests"])
@pytest.mark.parametrize("damaged_first", [True, False])
def test_damage_travels_with_the_records(guard, cache, receiver, damaged_first):
    if damaged_first:
        cache[9, 1, 4, 0] ^= 1
    cache[:, 2:4] = cache[:, :2]
    if receiver == "itself":
        guard.copy_pages([0, 1], [2, 3])
    else:
        export = guard.export_pages([0, 1])
        guard = guard_over(cache if receiver == "tags" else cache[:, :4], on_violation=lambda violation: None)
        guard.restore_pages([2, 3], export)
    if not damaged_first:
        cache[9, 3, 4, 0] ^= 1
    guard.audit_pages([2, 3])
    assert calls.summary(guard.drain()) == [(Reason.BYTES, None, 20, 52, ("9",))]


def test_a_new_guard_takes_over_a_cache_that_has_moved(guard, cache):
    saved, storage = cache.clone(), cache.untyped_storage()
    before = guard.export_pages([0, 1])
    storage.resize_(0)
    with pytest.raises(ValueError, match="source '0': expected a tensor with memory"):
        guard.export_pages([0, 1])
    squatter = torch.zeros_like(saved)
    storage.resize_(squatter.nbytes)
    cache.copy_(saved)
    assert torch.equal(guard.export_pages([0, 1]), before)


def test_a_skipped_store_is_seen(guard, device):
    batch = calls.prefill(device, [0], 16, 1)
    batch.tokens += 1
    guard.record(batch)
    assert [v.reasons for v in guard.drain()] == [Reason.STALE_BYTES]
