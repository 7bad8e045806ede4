import pytest

import canary_calls as calls
import oracle
from kvcanary import endpoint, ops


def log_of(context):
    return endpoint.ViolationLog(
        violation_ring=context.violation_ring, violation_write_index=context.violation_write_index
    )


def test_a_clean_log(device):
    report = endpoint.decode_violations(endpoint.ViolationLog.allocate(ring_capacity=2, device=device))
    assert (bool(report), report.total, report.overflowed, str(report)) == (False, 0, False, "no violation")


def test_a_verify_row_says_what_was_found_and_expected(device):
    kv = calls.random_bytes(8, 16, device=device)
    context = calls.make_context(device, 8, [calls.source(kv)])
    calls.write(context, [calls.sequence([1, 2])])
    kv[2, 0] ^= 1
    calls.verify(context, [(2, 7, 0, -1)])
    (violation,) = endpoint.decode_violations(log_of(context)).violations
    found, expected = oracle.link(100, 0, oracle.anchor()), oracle.anchor()
    assert violation == endpoint.RingViolation(
        tag=ops.CanaryLaunchTag.TAIL_V_FULL,
        reasons=oracle.CHAIN | oracle.POSITION | oracle.KV | oracle.TOKEN,
        slot=2,
        position=1,
        token=101,
        chain_hash=found,
        expected_token=7,
        expected_position=None,
        expected_chain_hash=expected,
    )
    assert str(violation) == (
        f"TAIL_V_FULL, slot 2, position 1: its chain hash is {found:#018x}, not {expected:#018x}; "
        "it holds another position than the one it is read at; its KV bytes have changed since they were "
        "written; it holds token 101, not 7"
    )


def test_write_and_range_rows(device):
    context = calls.make_context(device, 8)
    calls.write(context, [(-1, [(1, 100, 0, 7, 3)])], assert_inputs=True)
    calls.verify(context, [(2**63 - 1, -1, 5, -1)])
    assert str(endpoint.decode_violations(log_of(context))).splitlines() == [
        "TAIL_V_FULL, slot 1, position 0: it was written with token 100, not 7; it was written at position 0, not 3",
        "TAIL_V_FULL, no slot, position 5: an index is outside its tensor",
    ]


@pytest.mark.parametrize(("count", "dropped"), [(3, 0), (4, 1), (9, 6)])
def test_overflow_is_stated(device, count, dropped):
    context = calls.make_context(device, 8, ring=3)
    calls.verify(context, [(100 + i, -1, 0, -1) for i in range(count)])
    report = endpoint.decode_violations(log_of(context), start=1)
    assert [violation.slot for violation in report.violations] == [101, 102]
    assert (report.total, report.dropped, report.overflowed) == (count, dropped, dropped > 0)
    assert (f"overflowed: {dropped} of {count}" in str(report)) == (dropped > 0)
    # Once the ring is full, having no new row does not mean that all is well.
    assert bool(endpoint.decode_violations(log_of(context), start=count)) == (dropped > 0)


def test_a_row_from_a_later_version_is_still_shown():
    log = endpoint.ViolationLog.allocate(ring_capacity=1, device="cpu")
    log.violation_ring[0] = calls.longs([99, 1, 2, 3, -1, 0, 0, 1024], "cpu")
    log.violation_write_index.fill_(1)
    assert str(endpoint.decode_violations(log)) == "tag 99, slot 1, position 2: no known reason"


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="ring_capacity"):
        endpoint.ViolationLog.allocate(ring_capacity=0, device="cpu")
    log = endpoint.ViolationLog.allocate(ring_capacity=1, device="cpu")
    with pytest.raises(ValueError, match="start"):
        endpoint.decode_violations(log, start=-1)
    log.violation_write_index.fill_(-1)
    with pytest.raises(ValueError, match="violation_write_index"):
        endpoint.decode_violations(log)
