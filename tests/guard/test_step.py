"""The life of a step: its order, its streams and threads, and graphs."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import canary_calls
import guard_calls as calls
from kvcanary import Guard, Reason, Verdict


def decode(device):
    """The step after the `guard` fixture's 20 tokens."""
    return calls.prefill(device, [1, 2], 16, 21, start=20, request_ids=[7])


def test_a_step_leaves_what_verify_and_record_leave(pool, device):
    stepped, plain = Guard(pool), Guard(pool)
    for number, (start, end) in enumerate([(0, 20), (20, 21), (21, 40)], 1):
        batch = calls.prefill(device, [5, 2, 9], 16, end, start=start)
        assert calls.verdict(stepped, batch) == Verdict(step=number, ok=True, requests={}, pages=frozenset())
        plain.verify(batch)
        plain.record(batch)
    assert calls.exported_rows(stepped, [5, 2, 9]) == calls.exported_rows(plain, [5, 2, 9])
    counts = [(s.steps, s.slots_recorded, s.slots_checked) for s in (stepped.stats(), plain.stats())]
    assert counts == [(3, 40, 41)] * 2


def test_bytes_are_checked_after_the_forward(guard, pool, device):
    verdict = calls.verdict(guard, decode(device), lambda: pool["v"][1, 3].bitwise_not_(), audit=[True])
    assert (verdict.ok, verdict.requests, verdict.pages) == (False, {7: (3, 0)}, {1, 2})
    assert verdict.requests[7].position == 3
    assert verdict.requests[7].last_good_step == guard.drain()[0].last_good_step == 0


def test_new_tokens_are_hashed_as_the_forward_leaves_them(guard, pool, device):
    assert calls.verdict(guard, decode(device), lambda: pool["k"][2, 4].bitwise_not_()).ok
    guard.audit(calls.reading(device, ([1, 2], 21)))
    assert guard.drain() == []


def test_only_the_requests_in_audit_are_hashed_whole(pool, device):
    guard = Guard(pool, scrub_period=None)
    for page in (1, 2):
        guard.record(calls.prefill(device, [page], 16))
    pool["k"][1:3, 5, 0] ^= 1
    batch = calls.reading(device, ([1], 16), ([2], 16))
    assert calls.verdict(guard, batch, audit=[False, True]).requests.keys() == {1}
    assert guard.stats().bytes_checked == 16 * 96


def test_no_later_step_spoils_an_unread_verdict(guard, pool, device):
    batch, audit, steps = decode(device), torch.tensor([True], device=device), []
    for _ in range(6):
        pool["k"][2, 1, 0] ^= 1
        with guard.step(batch, audit=audit) as step:
            steps.append(step)
        step.done()
    with ThreadPoolExecutor(3) as threads:
        verdicts = list(threads.map(lambda step: step.verdict(), steps[::-1] * 2))
    assert [(v.step, v.ok, v.pages) for v in verdicts] == [
        (number, number % 2 == 0, {2} if number % 2 else set()) for number in range(6, 0, -1)
    ] * 2


def test_a_reused_step_keeps_nothing_of_the_one_before(guard, pool, device):
    for ok in (False, True, True, False):
        original = pool["k"][1].clone()
        pool["k"][1] ^= not ok
        verdict = calls.verdict(guard, decode(device), audit=[True])
        assert (verdict.ok, bool(verdict.requests), bool(verdict.pages)) == (ok, not ok, not ok)
        pool["k"][1] = original


def test_rows_pick_from_tables_that_last(pool, device):
    guard, tokens = Guard(pool), list(range(100, 132))
    tables = {
        "block_table": [[9, 9], [3, 4], [9, 9], [1, 2]],
        "history": [[0] * 32, tokens, [0] * 32, tokens],
        "identities": [0, 11, 0, 33],
    }
    written = calls.batch(
        device,
        **tables,
        rows=[3, 1, -1],  # the last is padding
        prefix_lens=[0, 0, 0],
        query_starts=[0, 20, 23, 23],
        tokens=tokens[:20] + tokens[:3],
        positions=[*range(20), *range(3)],
        slots=[*range(16, 36), *range(48, 51)],
    )
    assert calls.verdict(guard, written).ok
    assert [calls.exported_rows(guard, [page], 1)[0][4] for page in (1, 3)] == [33, 11]
    assert calls.verdict(guard, calls.batch(device, **tables, rows=[1, 3], prefix_lens=[3, 20])).ok
    assert guard.stats().slots_checked == 23
    wrong = calls.verdict(guard, calls.batch(device, **tables, rows=[3, 4, 0], prefix_lens=[20, 3, 1]))
    assert wrong.requests.keys() == {1, 2}
    assert [(v.request, v.reasons) for v in guard.drain()] == [(1, Reason.RANGE), (2, Reason.UNWRITTEN)]


def test_a_failed_forward_leaves_no_record_and_loses_no_check(guard, pool, device):
    pool["k"][1, 3, 0] ^= 1
    audit = torch.tensor([True], device=device)
    with pytest.raises(ZeroDivisionError), guard.step(decode(device), audit=audit) as step:
        raise ZeroDivisionError
    with pytest.raises(RuntimeError, match="forward failed"):
        step.verdict()
    calls.verdict(guard, calls.reading(device, ([1, 2], 21)))
    assert [(v.reasons, v.position) for v in guard.drain()] == [(Reason.BYTES, 3), (Reason.UNWRITTEN, 20)]


def test_calls_out_of_order_are_refused_and_harm_nothing(guard, device):
    step = guard.step(batch := decode(device))
    for call in (step.done, step.verdict):
        with pytest.raises(RuntimeError, match="has not begun"):
            call()
    with step:
        for call in (step.done, step.verdict):
            with pytest.raises(RuntimeError, match="has not ended"):
                call()
        for call in (guard.verify, lambda b: guard.step(b).__enter__(), lambda _: guard.free_pages([1])):
            with pytest.raises(RuntimeError, match="middle of a step"):
                call(batch)
        assert guard.drain() == []
    with pytest.raises(RuntimeError, match="entered before"):
        step.__enter__()
    guard.audit(calls.reading(device, ([1, 2], 21)))  # with no `done`
    assert (step.verdict().ok, guard.drain()) == (True, [])


def test_a_step_outlives_its_guard_and_its_batch(pool, device):
    with Guard(pool).step(calls.without_new_tokens(calls.reading(device, ([1], 1)))) as step:
        pass
    assert step.verdict().pages == {1}


def test_a_step_that_is_dropped_open_frees_the_guard(guard, device):
    guard.step(decode(device)).__enter__()
    assert calls.verdict(guard, decode(device)).ok


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (TypeError, "audit: expected dtype bool", {"audit": torch.tensor([1])}),
        (TypeError, "audit: expected a torch.Tensor", {"audit": [True]}),
        (ValueError, r"audit: expected shape \[1\]", {"audit": torch.tensor([True, True])}),
        (ValueError, r"prefix_lens: expected shape \[2\]", {"rows": torch.tensor([0, 0])}),
        (TypeError, "rows: expected dtype int32 or int64", {"rows": torch.tensor([0.0])}),
        (ValueError, "expected all four", {"slots": None}),
    ],
)
def test_bad_arguments(guard, device, error, message, change):
    change = {name: v.to(device) if isinstance(v, torch.Tensor) else v for name, v in change.items()}
    audit = change.pop("audit", None)
    with (
        pytest.raises(error, match=message),
        guard.step(dataclasses.replace(decode(device), **change), audit=audit),
    ):
        pass
    assert calls.verdict(guard, decode(device)).step == 1


@pytest.mark.cuda
def test_a_step_replays_in_a_graph_and_no_replay_is_lost():
    cache = canary_calls.random_bytes(8, 16, 64, device="cuda")
    guard = Guard({"k": cache}, scrub_period=8, on_violation=lambda violation: None)
    guard.record(calls.prefill("cuda", range(8), 16, 64))
    batch, graph = calls.prefill("cuda", range(8), 16, 65, start=64), torch.cuda.CUDAGraph()
    audit = torch.tensor([False], device="cuda")
    with torch.cuda.graph(graph):
        with guard.step(batch, audit=audit) as step:
            cache.view(128, 64).index_fill_(0, batch.slots, 7)
        step.done()
        for field in (batch.prefix_lens, batch.tokens, batch.positions, batch.slots):
            field += 1
    with pytest.raises(RuntimeError, match="not been replayed"):
        step.verdict()
    audit.fill_(True)
    for number in range(1, 11):
        graph.replay()
        assert step.verdict() == Verdict(step=number, ok=True, requests={}, pages=frozenset())
    for _ in range(2):  # damage, seen by one replay, and its repair
        cache[2, 5, 0] ^= 1
        graph.replay()
    assert step.verdict() == Verdict(step=12, ok=False, requests={0: (37, 10)}, pages={2, 3, 4})
    graph.replay()
    assert step.verdict().ok
    assert calls.verdict(guard, batch).step == 14


@pytest.mark.cuda
@pytest.mark.large
def test_a_graph_says_so_when_too_many_bad_verdicts_went_unread():
    guard = Guard({"k": canary_calls.random_bytes(8, 16, 64, device="cuda")})
    batch, graph = calls.without_new_tokens(calls.reading("cuda", ([1], 1))), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with guard.step(batch) as step:
            pass
        step.done()
    for _ in range(4000):
        graph.replay()
    with pytest.raises(RuntimeError, match="a verdict was lost"):
        step.verdict()
    assert step.verdict().pages == {1}


@pytest.mark.cuda
@pytest.mark.large  # a sanitizer makes every launch wait
def test_a_step_neither_allocates_nor_waits_and_its_verdict_waits_for_nothing_else():
    guard = Guard({"k": canary_calls.random_bytes(8, 16, 64, device="cuda")})
    batch = calls.prefill("cuda", range(8), 16, 9, start=8)

    def run():
        with guard.step(batch) as step:
            pass
        step.done()
        guard.verify(batch)
        guard.record(batch)
        return step

    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert len([run() for _ in range(8)]) == 8  # the first take their mailboxes
        guard.drain()
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        torch.cuda._sleep(10**9)
        slept = side.record_event()
        step = [run() for _ in range(8)][-1]
        assert (guard.poll(), slept.query()) == ([], False)
        torch.cuda._sleep(10**9)
        assert not step.verdict().ok
        assert (slept.query(), side.query()) == (True, False)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert {v.reasons for v in guard.drain()} == {Reason.UNWRITTEN}


@pytest.mark.parametrize("field", ["block_table", "slots"])
def test_a_batch_that_moves_during_its_step_is_named(field):
    guard, batch = Guard({"k": torch.ones(4, 16)}), calls.prefill("cpu", [1, 2], 16, 21, start=20)
    with pytest.raises(RuntimeError, match=f"{field}: its memory has moved"), guard.step(batch):
        getattr(batch, field).untyped_storage().resize_(0)
    assert calls.verdict(guard, calls.prefill("cpu", [3], 16)).ok


@pytest.mark.parametrize("field", ["query_starts", "prefix_lens", "slots", "block_table"])
@pytest.mark.parametrize("value", [0, -7, 2**40])
def test_a_batch_that_changes_during_its_step_is_not_followed(field, value):
    guard = Guard({"k": torch.full((4, 16), torch.nan)}, check_padding=True)
    batch = calls.prefill("cpu", [1, 2], 16, 21, request_ids=[7])
    assert not calls.verdict(guard, batch, lambda: getattr(batch, field).fill_(value)).ok
