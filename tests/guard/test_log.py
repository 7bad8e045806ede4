"""How violations reach the caller."""

import dataclasses
import logging
import operator
import pickle

import pytest

import guard_calls as calls
from kvcanary import CorruptionError, Guard, Reason, Violation
from kvcanary.guard import _alerts, _guard


def damaged(pool, device, slots=1, **options):
    """A Guard over one request of 1024 tokens, and a batch that reads it, with the first `slots` of "v" changed."""
    guard = Guard(pool, **options)
    guard.record(calls.prefill(device, range(64), 16))
    pool["v"].view(1024, -1)[:slots, 0] ^= 1
    return guard, calls.reading(device, (range(64), 1024), request_ids=[2**40 + 7])


def test_a_violation_says_where_and_what(pool, device):
    guard = Guard(pool)
    guard.record(calls.prefill(device, [5, 2], 16))
    batch = calls.reading(
        device, ([9], 0), ([5, 2], 20), request_ids=[3, -(2**50)], history=[[0] * 20, list(range(100, 120))]
    )
    guard.verify(batch)
    batch.history[1, 17] = 2**45
    guard.verify(batch)
    assert guard.drain() == [
        Violation(
            reasons=Reason.TOKEN,
            request=-(2**50),
            position=17,
            slot=33,
            page=2,
            sources=(),
            step=2,
            count=1,
            expected=2**45,
            found=117,
        )
    ]


@pytest.mark.repetitive
def test_a_repeat_raises_the_count_and_a_drained_log_takes_it_anew(pool, device):
    guard, batch = damaged(pool, device)
    for repeats in (5, 1, 300):
        for _ in range(repeats):
            guard.audit(batch)
        assert [(v.slot, v.sources, v.count) for v in guard.drain()] == [(0, ("v",), repeats)]
        assert guard.drain() == []
    assert (guard.stats().violations_found, guard.stats().violations_dropped) == (306, 0)


def test_other_sources_make_another_entry(pool, device):
    guard, batch = damaged(pool, device)
    guard.audit(batch)
    pool["k"][0, 0, 0] ^= 1
    guard.audit(batch)
    assert {v.sources for v in guard.drain()} == {("v",), ("k", "v")}


def test_a_slot_with_a_wrong_record_and_wrong_bytes_is_one_violation(pool, device):
    guard, _ = damaged(pool, device)
    guard.audit(calls.reading(device, ([0], 1), history=[[9]]))
    assert calls.summary(guard.drain()) == [(Reason.TOKEN | Reason.BYTES, 0, 0, 0, ("v",))]


def test_many_readers_of_one_bad_slot_make_one_violation(pool, device):
    guard, _ = damaged(pool, device)
    guard.audit(calls.reading(device, ([], 0), *[([0], 16)] * 200, history=[[100, 9]] * 201))
    assert sorted((v.slot, v.reasons, v.count) for v in guard.drain()) == [
        (0, Reason.BYTES, 1),
        (1, Reason.TOKEN, 200),
    ]


def test_a_full_log_counts_what_it_drops_and_recovers(pool, device):
    guard, batch = damaged(pool, device, slots=1000, log_capacity=16)
    for round_ in (1, 2, 3):
        guard.audit(batch)
        guard.audit(batch)
        assert sorted(v.count for v in guard.drain()) == [1] + [2] * 16
        stats = guard.stats()
        assert (stats.violations_found, stats.violations_dropped) == (2000 * round_, 1967 * round_)


def test_one_long_bad_request_hides_no_other(pool, device, caplog):
    guard, _ = damaged(pool, device, slots=1024, log_capacity=16, on_violation=lambda violation: None)
    guard.audit(calls.reading(device, (range(62), 992)))
    pool["k"][62, 0, 0] ^= 1
    guard.audit(calls.reading(device, (range(62), 992), ([99], 1), ([62], 1)))
    assert {(v.request, v.reasons) for v in guard.drain()} == {
        (0, Reason.BYTES),
        (1, Reason.RANGE),
        (2, Reason.POSITION | Reason.CHAIN | Reason.BYTES),
    }
    assert "findings have been dropped" in caplog.text


def test_what_poll_returned_is_counted_without_a_wait(pool, device):
    guard, batch = damaged(pool, device, slots=3)
    guard.audit(batch)
    batch.prefix_lens.item()
    assert len(guard.poll()) == guard.stats(wait=False).violations_found == 3


def test_raise_mode_raises_in_drain_with_everything(pool, device):
    guard, batch = damaged(pool, device, slots=3, on_violation="raise")
    guard.audit(batch)
    with pytest.raises(
        CorruptionError, match=r"bytes in 'v': request 1099511627783, position 0.*and 2 more"
    ) as caught:
        guard.drain()
    assert [v.slot for v in pickle.loads(pickle.dumps(caught.value)).violations] == [0, 1, 2]
    assert guard.drain() == []


def test_a_callback_that_raises_loses_nothing(pool, device, caplog):
    seen = []

    def callback(violation):
        seen.append(violation.slot)
        if len(seen) == 1:
            raise KeyError

    guard, batch = damaged(pool, device, slots=3, on_violation=callback)
    guard.audit(batch)
    assert seen == []
    with pytest.raises(KeyError):
        guard.drain()
    guard.poll()
    assert seen == [0, 1, 2]
    assert "on_violation raised): bytes" in caplog.text


def test_log_mode_is_rate_limited_and_says_what_it_withheld(pool, device, caplog, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(_alerts.time, "monotonic", lambda: now[0])
    guard, batch = damaged(pool, device, slots=25)
    for _ in range(2):
        guard.audit(batch)
        guard.stats()  # waits
        assert len(guard.poll()) == 25
    assert [record.levelno for record in caplog.records] == [logging.ERROR] * 10
    now[0] += 11
    guard.poll()
    assert caplog.messages[10:] == ["corrupt KV cache: 40 more violations were not logged"]


@pytest.mark.parametrize("ending", ["drain", "del"])
def test_what_was_withheld_is_logged_at_the_end(pool, device, caplog, ending):
    guard, batch = damaged(pool, device, slots=25)
    guard.audit(batch)
    guard.stats()
    guard.poll()
    if ending == "drain":
        guard.drain()
    else:
        del guard
    assert caplog.messages[10:] == ["corrupt KV cache: 15 more violations were not logged"]


def test_a_callback_that_always_raises_hoards_nothing(pool, device, caplog, monkeypatch):
    monkeypatch.setattr(_alerts, "MOST_WAITING", 30)
    seen, broken = [], [True]

    def callback(violation):
        seen.append(violation)
        if broken:
            raise KeyError

    guard, batch = damaged(pool, device, slots=25, on_violation=callback)
    for _ in range(4):
        guard.audit(batch)
        with pytest.raises(KeyError):
            guard.drain()
    broken.clear()
    guard.poll()
    logged = sum(message.startswith("corrupt KV cache: bytes") for message in caplog.messages)
    counted = sum(int(message.split()[3]) for message in caplog.messages if "more violations" in message)
    assert (len(seen), logged + counted) == (4 + 30, 100 - 34)


@pytest.mark.parametrize("target", ["decode", "callback"])
def test_an_interrupted_poll_loses_nothing(pool, device, monkeypatch, target):
    seen = []
    guard, batch = damaged(pool, device, slots=3, on_violation=lambda violation: seen.append(note(violation)))

    def interrupt(*_):
        raise KeyboardInterrupt

    guard.audit(batch)
    with monkeypatch.context() as patch:
        note = interrupt
        if target == "decode":
            patch.setattr(_guard, "decode", interrupt)
        with pytest.raises(KeyboardInterrupt):
            guard.drain()
    note = operator.attrgetter("slot")
    assert [v.slot for v in guard.poll()] == seen == [0, 1, 2]
    assert guard.stats(wait=False).violations_found == 3


@pytest.mark.large
def test_polling_beside_the_gpu_loses_no_repeat_and_no_counter_falls(pool, device):
    guard, batch = damaged(pool, device, slots=3, on_violation=lambda v: None)
    polled, last = 0, dataclasses.astuple(guard.stats())
    for _ in range(3000):
        guard.verify(batch)
        guard.audit(batch)
        polled += sum(violation.count for violation in guard.poll())
        now = dataclasses.astuple(guard.stats(wait=False))
        assert all(map(operator.ge, now, last))
        last = now
    polled += sum(violation.count for _ in range(2) for violation in guard.drain())
    assert polled == guard.stats().violations_found >= 9000


def test_a_source_name_stays_text_in_the_log(pool, device, caplog):
    name = "v\n\x1b[2Jforged %s"
    guard = Guard({name: pool["v"]})
    guard.record(calls.prefill(device, [0], 16))
    pool["v"][0, 0, 0] ^= 1
    guard.audit_pages([0])
    assert guard.drain()[0].sources == (name,)
    assert caplog.messages[0].isprintable()


@pytest.mark.repetitive
def test_steps_that_check_nothing_draw_one_warning(pool, device, caplog):
    guard, healthy = damaged(pool, device, slots=0)
    for batch, warnings in [(healthy, 0), (calls.reading(device, ([0], 0)), 1), (healthy, 1)]:
        for _ in range(150):
            guard.verify(batch)
            guard.poll()
        guard.drain()
        assert sum("nothing was checked" in message for message in caplog.messages) == warnings


@pytest.mark.repetitive
def test_recording_without_verifying_draws_the_warning(pool, device, caplog):
    guard, batch = Guard(pool), calls.prefill(device, [1], 16)
    for _ in range(70):
        guard.record(batch)
        guard.drain()
    assert caplog.text.count("nothing was checked") == 1


def test_stats_show_missing_history(pool, device):
    guard, _ = damaged(pool, device, slots=0)
    guard.verify(calls.reading(device, ([0], 10)))
    guard.verify(calls.reading(device, ([0], 10), history=[list(range(100, 107))]))
    guard.verify(calls.reading(device, ([0], 10), history=[list(range(100, 116))]))
    stats = guard.stats()
    assert (stats.slots_recorded, stats.slots_checked, stats.slots_without_history) == (1024, 30, 13)
    assert guard.drain() == []
