"""Who and what a verdict names. `affected` must give the same answer."""

import random

import pytest
import torch

import canary_calls
import guard_calls as calls
from kvcanary import Guard, Reason


def judged(guard, batch, **options):
    verdict = calls.verdict(guard, batch, **options)
    affected = guard.affected(guard.drain(), batch)
    assert (affected.requests, affected.pages) == (verdict.requests.keys(), verdict.pages)
    return verdict


def quiet(sources, **options):
    return Guard(sources, on_violation=lambda violation: None, **options)


@pytest.mark.parametrize(("requests", "width"), [(2560, 1), (64, 256)])
@pytest.mark.parametrize("log_capacity", [1, 1024])
@pytest.mark.large
def test_a_flood_loses_no_request_and_no_page(device, requests, width, log_capacity):
    pages, length = requests * width, 4 * width
    cache = canary_calls.random_bytes(pages + 2, 4, 16, device=device)
    guard = quiet({"k": cache}, log_capacity=log_capacity)
    table = torch.arange(pages).view(requests, width).tolist()
    positions = list(range(length)) * requests
    guard.record(
        calls.batch(
            device,
            block_table=table,
            prefix_lens=[0] * requests,
            query_starts=list(range(0, 4 * pages + 1, length)),
            tokens=positions,
            positions=positions,
            slots=list(range(4 * pages)),
        )
    )
    guard.record(calls.prefill(device, [pages], 4))
    cache[:pages] ^= 1
    batch = calls.reading(device, *((row, length) for row in table), ([pages], 4))
    verdict = judged(guard, batch, audit=[True] * (requests + 1))
    assert guard.stats().violations_dropped > 0
    assert verdict.requests == dict.fromkeys(range(requests), (0, 0))
    assert verdict.pages == set(range(pages))


def test_every_reader_of_a_shared_page_is_named_with_what_it_computed_after(pool, device):
    guard, tables = quiet(pool), [[1, 2, 3], [1, 2, 4], [1, 5, 6]]
    for table in tables:
        guard.record(calls.prefill(device, table, 16))
    pool["k"][2, 3, 0] ^= 1
    batch = calls.reading(device, *((table, 48) for table in tables), request_ids=[10, 11, 12])
    verdict = judged(guard, batch, audit=[True, False, False])
    assert (verdict.requests, verdict.pages) == ({10: (19, 0), 11: (19, 0)}, {2, 3, 4})


def test_a_second_reader_under_a_window_is_named(pool, device):
    guard = quiet(pool, window=8)
    guard.record(calls.prefill(device, [1, 2, 3], 16, 40))
    pool["k"][2, 15, 0] ^= 1
    batch = calls.reading(device, ([1, 2, 3], 33), ([-1, 2, 3], 38), ([-1, -1, 3], 40))
    verdict = judged(guard, batch, audit=[True, False, False])
    assert (verdict.requests, verdict.pages) == ({0: (31, 0), 1: (31, 0)}, {2, 3})


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0]])
def test_damage_reaches_followers_that_never_read_it(device, order):
    """Each request reads only the page that the one before it writes in this step."""
    cache = canary_calls.random_bytes(8, 4, 16, device=device)
    guard = quiet({"k": cache}, window=4)
    guard.record(calls.prefill(device, [0], 4))
    cache[0, 1, 0] ^= 1
    positions = [4 * (request + 1) + offset for request in order for offset in range(4)]
    batch = calls.batch(
        device,
        block_table=[[0, 1, 2, 3]] * 3,
        prefix_lens=positions[::4],
        query_starts=[0, 4, 8, 12],
        tokens=positions,
        positions=positions,
        slots=positions,
        request_ids=order,
    )
    verdict = judged(guard, batch, audit=[True] * 3)
    assert (verdict.requests, verdict.pages) == ({0: (1, 0), 1: (4, 0), 2: (8, 0)}, {0, 1, 2, 3})


def test_a_wrong_record_is_dated_to_the_step_before_unless_it_is_new(guard, device):
    history = [list(range(100, 132))]
    for start in range(20, 23):
        assert calls.verdict(
            guard, calls.prefill(device, [1, 2], 16, start + 1, start=start, history=history)
        ).ok
    for position, last_good_step, pages in [(22, 0, {2}), (5, 4, {1, 2})]:
        batch = calls.reading(device, ([1, 2], 23), history=history)
        batch.history[0, position] = 7
        verdict = judged(guard, batch)
        assert (verdict.requests, verdict.pages) == ({0: (position, last_good_step)}, pages)


@pytest.mark.parametrize(
    ("table", "length", "position", "pages"),
    [([1, 99], 20, 16, set()), ([0, 2], 20, 0, {2}), ([1, 2], 99, 0, set())],
)
def test_a_request_with_a_wild_index_is_named(guard, device, table, length, position, pages):
    verdict = judged(guard, calls.reading(device, ([1], 0), (table, length)))
    assert (verdict.ok, verdict.requests, verdict.pages) == (False, {1: (position, 0)}, pages)


def test_a_token_in_the_wrong_slot_spoils_both_pages(guard, device):
    batch = calls.prefill(device, [1, 2], 16, 21, start=20)
    batch.slots += 16
    verdict = judged(guard, batch)
    assert (verdict.requests.keys(), verdict.pages) == ({0}, {2, 3})


def test_known_damage_keeps_every_step_that_reads_it_from_being_clean(guard, pool, device):
    batch = calls.reading(device, ([1, 2], 20))
    for _ in range(3):
        calls.verdict(guard, batch, audit=[True])
    pool["v"][2, 1, 9] ^= 1
    guard.audit_pages([2])
    assert [calls.verdict(guard, batch).requests for _ in range(5)] == [{0: (17, 3)}] * 5


def test_a_finding_in_no_request_is_still_not_ok(device):
    cache = torch.ones(4, 4, 8, device=device)
    guard = quiet({"k": cache}, reserved_pages=[0], check_padding=True)
    cache[0, 1, 0] = torch.nan
    verdict = calls.verdict(guard, calls.prefill(device, [1], 4))
    assert (verdict.ok, verdict.requests, verdict.pages) == (False, {}, set())
    assert [v.reasons for v in guard.drain()] == [Reason.NON_FINITE]


@pytest.mark.parametrize("page_size", [1, 16, 48])
@pytest.mark.parametrize("history_width", [0, 200, 400])
@pytest.mark.large
def test_one_wrong_entry_among_many_readers_of_a_prefix_is_found(device, page_size, history_width):
    """A GPU checks what neighbouring requests share only once."""
    rng, requests, length = random.Random(0), 1100, 384
    pages = length // page_size
    guard = quiet({"k": torch.ones(pages + 1, page_size, 8, device=device)})
    guard.record(calls.prefill(device, range(pages), page_size))
    batch = calls.reading(
        device,
        *[(range(pages), length)] * requests,
        history=[list(range(100, 100 + history_width))] * requests,
    )
    assert calls.verdict(guard, batch).ok
    for position in (0, 1, 127, 128, 199, 255, 256, 383, *rng.sample(range(length), 8)):
        request, column = rng.randrange(requests), position // page_size
        batch.block_table[request, column] = pages
        assert calls.verdict(guard, batch).requests[request].position == column * page_size
        batch.block_table[request, column] = column
        assert {v.request for v in guard.drain()} == {request}
        if position < history_width:
            batch.history[request, position] += 1
            calls.verdict(guard, batch)
            batch.history[request, position] -= 1
            assert calls.summary(guard.drain()) == [(Reason.TOKEN, request, position, position, ())]


def test_a_fault_that_lasts_is_never_dated_later(pool, device):
    guard = quiet(pool)
    guard.record(calls.prefill(device, [1, 2, 3, 4], 16))
    for _ in range(4):
        assert calls.verdict(guard, calls.reading(device, ([1, 2, 3, 4], 64))).ok
    batch = calls.reading(device, ([1, 3, 2, 4], 64), ([1, 99, 3, 4], 20))
    dates = [calls.verdict(guard, batch).requests for _ in range(3)]
    assert [(date[0].last_good_step, date[1].last_good_step) for date in dates] == [(4, 0), (0, 0), (0, 0)]


def test_an_overwritten_page_keeps_its_date_when_it_is_found_again(pool, device):
    guard, batch = quiet(pool, scrub_period=32), calls.reading(device, ([1, 2, 3, 4], 64))
    guard.record(calls.prefill(device, [1, 2, 3, 4], 16))
    for _ in range(5):
        assert calls.verdict(guard, batch).ok
    for source in pool.values():
        source[2].add_(1)
    verdicts = [calls.verdict(guard, batch, audit=audit) for audit in (None, None, [True])]
    assert [verdict.requests for verdict in verdicts] == [{0: (16, 5)}] * 3


class Ring:
    """One request in a ring of two pages, which is its whole window."""

    def __init__(self, pool, device):
        self.guard, self.device, self.length = quiet(pool, window=32), device, 0
        for _ in range(40):
            assert self.step().ok

    def step(self, audit=False):
        position, self.length = self.length, self.length + 1
        batch = calls.batch(
            self.device,
            block_table=[[0, 1]],
            prefix_lens=[position],
            query_starts=[0, 1],
            tokens=[position % 32],
            positions=[position],
            slots=[position % 32],
            ring_starts=[max(position - 32, 0) % 32],
        )
        return calls.verdict(self.guard, batch, audit=[audit])


@pytest.mark.large
def test_a_ring_hashes_every_row_before_it_is_overwritten(pool, device):
    ring = Ring(pool, device)
    for trial in range(80):
        slot, written = (ring.length - 1) % 32, ring.length
        pool["kv"[trial % 2]].view(1024, -1)[slot, 0] ^= 1
        verdicts = [ring.step() for _ in range(32)]
        first = next(index for index, verdict in enumerate(verdicts) if not verdict.ok)
        assert verdicts[first].requests[0].last_good_step == written
        # To the step that overwrites it.
        assert all(v.requests[0].last_good_step <= written for v in verdicts[first:])
        assert ring.step().ok
