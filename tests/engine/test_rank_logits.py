"""NaN or Inf in a request's logits, from a rank's check to the decision, without an engine."""

import json
import math

import pytest
import torch

from engine.test_rank import SIZE, TABLE, Toy
from kvcanary import CorruptionError, Reason
from kvcanary._report.document import describe
from kvcanary._report.incidents import find_incidents
from kvcanary._report.log import read_log
from kvcanary.engine._events import Events
from kvcanary.engine._groups import Block
from kvcanary.engine._logits import LogitsReader
from kvcanary.engine._report import merge
from kvcanary.engine._results import Findings
from kvcanary.engine._supervisor import Supervisor

LENGTH = 2 * SIZE


def named(toy, logits, masked=False):
    check = toy.step(0, LENGTH)
    check.read_logits(logits, lambda row: (str(row), LENGTH))
    if masked:
        check.logits = check.logits._replace(masked=True)
    report = check.report()
    return [] if report is None else [int(name) for name in report.requests]


@pytest.mark.every_isa
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [1, 67, 5003, 40_000])
@pytest.mark.parametrize("masked", [False, True])
def test_only_rows_that_cannot_be_sampled_are_named(device, dtype, width, masked):
    values = [math.nan, math.inf, -math.inf, torch.finfo(dtype).max, torch.finfo(dtype).min]
    columns = [0, width // 2, width - 1, slice(None), slice(1, None), slice(-1), slice(1024)]
    cases = [(column, value, rest) for column in columns for value in values for rest in [*values[2:], 1]]
    logits = torch.empty(len(cases), width + 1, dtype=dtype)
    for row, (column, value, rest) in zip(logits[:, 1:], cases, strict=True):
        row[:] = rest
        row[column] = value
    bad = logits[:, 1:].double().softmax(1).isnan().any(1)
    if masked:
        bad &= ~logits[:, 1:].isneginf().all(1)
    assert named(Toy(device), logits.to(device)[:, 1:], masked=masked) == bad.nonzero().flatten().tolist()


def test_shapes_may_change_and_no_row_is_left_over(device):
    toy = Toy(device)
    for rows, columns, bad in [(5, 40, [4]), (3, 40, []), (600, 40, [0, 599]), (2, 3000, [1]), (0, 40, [])]:
        logits = torch.randn(rows, columns, device=device)
        logits[bad, -1] = math.inf
        for view in (logits, logits.double(), logits.t().contiguous().t()):
            assert named(toy, view) == bad
    assert named(toy, None) == []


def test_steps_in_flight_keep_their_own_verdicts(device):
    """The next step rewrites a buffer. Any other tensor is dropped, for the allocator to reuse."""
    toy, buffer, checks = Toy(device), torch.empty(8, 2**17, device=device), []
    for step in range(8):
        logits = (buffer if step % 2 else torch.empty_like(buffer)).zero_()
        logits[step, -1:].fill_(math.nan)
        checks.append(check := toy.step(step, step + 1))
        check.read_logits(logits, lambda row: (str(row), 0))
        del logits
        buffer.fill_(math.nan)
        torch.full_like(buffer, math.nan)
    assert [list(check.report().requests) for check in checks] == [[str(step)] for step in range(8)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_column_is_read_at_any_alignment(device, dtype):
    toy = Toy(device)
    for width in (5, 131, 1031):
        logits = torch.zeros(2 * width, width, dtype=dtype, device=device)
        logits[::2].fill_diagonal_(math.nan)
        assert named(toy, logits) == list(range(0, 2 * width, 2))
    long = torch.zeros(64, 300_007, dtype=dtype, device=device)
    long[range(63), range(4761, 300_007, 4761)] = math.inf
    assert named(toy, long) == list(range(63))


def test_logits_that_were_never_read_do_not_pass_for_clean(device):
    reader = LogitsReader(torch.device(device), 4)
    reader.start(torch.zeros(3, 9, device=device))
    assert reader.take_bad_rows(3, masked=False) == []
    with pytest.raises(RuntimeError, match="never read"):
        reader.take_bad_rows(3, masked=False)


def nan_step(toy, owner=lambda row: ("a", LENGTH) if row == 1 else None, **options):
    check = toy.step(0, LENGTH, **options)
    check.read_logits(torch.full((3, 50), math.nan, device=toy.cache.device), owner)
    return check.report()


def test_a_row_that_gives_no_token_is_no_finding(device):
    assert nan_step(Toy(device), lambda row: None) is None


class Scheduler:
    def __init__(self, mode, folder):
        self.path = folder / "events.jsonl"
        self.supervisor = Supervisor(mode, Findings(lambda _: None), Events("toy", str(self.path)))
        self.supervisor.admit("a", 1, 0)

    def judge(self, report, in_flight=0):
        blocks = [(SIZE * number, Block(0, block)) for number, block in enumerate(TABLE[:2], 1)]
        return self.supervisor.judge(report, report.step + in_flight, lambda _: blocks)

    def damage(self):
        lines = map(json.loads, self.path.read_text().splitlines())
        return [line for line in lines if line["event"] == "damage"]

    def incidents(self):
        return list(map(describe, find_incidents(read_log([self.path], lambda _: None).events())))


def test_it_is_healed_twice_and_then_fails_and_no_block_is_blamed(device, tmp_path, caplog):
    toy, scheduler = Toy(device), Scheduler("heal", tmp_path)
    decisions = [scheduler.judge(nan_step(toy)) for _ in range(3)]
    assert [each.heal for each in decisions] == [["a"], ["a"], []]
    assert decisions[-1].fail["a"].startswith(f"NaN or Inf in the logits from position {LENGTH}")
    assert not any(each.evict or each.retire for each in decisions)
    seen = [(line["part"], line["reasons"], line["page"], line["layers"]) for line in scheduler.damage()]
    assert seen == [("logits", ["non_finite"], None, [])] * 3
    assert f"NaN or Inf in the logits: rank 1, request 'a', position {LENGTH}" in caplog.text
    totals = scheduler.supervisor.events.tally.totals(scheduler.supervisor.findings.stats())
    assert {("findings", "non_finite", 3), ("violations_found", None, 3)} <= set(totals)
    (incident,) = scheduler.incidents()
    assert (incident["cause"], incident["pages"], incident["requests"]["failed"]) == ("model", 0, ["a"])
    assert "logits" in incident["evidence"][0]


def test_a_step_that_was_in_flight_is_no_second_hit(device, tmp_path):
    toy, scheduler = Toy(device), Scheduler("heal", tmp_path)
    assert scheduler.judge(nan_step(toy), in_flight=1).heal == ["a"]
    assert scheduler.judge(nan_step(toy)) is None
    assert len(scheduler.damage()) == 1
    assert [incident["cause"] for incident in scheduler.incidents()] == ["unknown"]  # it did not come again


def test_the_mode_log_tells_of_a_request_once(device, tmp_path):
    toy, scheduler = Toy(device), Scheduler("log", tmp_path)
    assert [scheduler.judge(nan_step(toy)) for _ in range(4)] == [None] * 4
    (violation,) = scheduler.supervisor.findings.violations()
    assert (violation.reasons, violation.sources, violation.step) == (Reason.NON_FINITE, ("logits",), 1)


def test_the_mode_raise(device, tmp_path):
    with pytest.raises(CorruptionError, match="non_finite in 'logits'"):
        Scheduler("raise", tmp_path).judge(nan_step(Toy(device)))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("in_the_cache", [False, True])
def test_one_nan_is_one_finding_on_any_number_of_ranks(device, tmp_path, in_the_cache, order):
    stores = {position: position + 1 for position in range(LENGTH)} | {5: math.nan if in_the_cache else 9}
    reports = [nan_step(Toy(device), stores=stores), nan_step(Toy(device)), nan_step(Toy(device))]
    scheduler = Scheduler("heal", tmp_path)
    decision = scheduler.judge(merge(reports[::order]))
    assert [line.get("part") for line in scheduler.damage()] == [None if in_the_cache else "logits"]
    assert (decision.heal, decision.evict) == (["a"], {Block(0, TABLE[1])} if in_the_cache else set())
    assert scheduler.supervisor.findings.stats().violations_found == 1
