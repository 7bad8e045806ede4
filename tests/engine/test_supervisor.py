import pytest

from engine.findings import bad_bytes
from kvcanary import CorruptionError
from kvcanary.engine._events import Events
from kvcanary.engine._groups import Block
from kvcanary.engine._report import Report, merge
from kvcanary.engine._results import Findings
from kvcanary.engine._supervisor import Supervisor
from kvcanary.engine._terms import Terms
from kvcanary.guard._results import Damage

TABLES = {"a": [1, 2, 3], "heir": [7, 2, 4], "grandchild": [8, 9, 4, 5], "stranger": [6]}


def blocks(*ids):
    return {Block(0, each) for each in ids}


def blocks_of(request_id):
    return [(4 * number, Block(0, each)) for number, each in enumerate(TABLES[request_id], 1)]


def supervisor(mode="heal"):
    made = Supervisor(mode, Findings(lambda _: None), Events("toy", None))
    made.admit("a", 1, 0)
    return made


def hit(judge, step=5, last_good_step=4, *, newest=None, position=4, **options):
    found = bad_bytes(page=2, step=step, last_good_step=last_good_step)
    report = Report(step, {"a": Damage(position, last_good_step)}, blocks(2), [found])
    return judge.judge(report, newest or step, blocks_of, **options)


@pytest.mark.parametrize(
    ("sent", "audited", "heals"), [(0, 0, True), (2, 0, True), (3, 0, False), (3, 3, True), (4, 3, False)]
)
def test_a_request_heals_unless_a_doubtful_token_has_left(sent, audited, heals):
    judge = supervisor()
    judge.audited("a", audited)
    judge.sent(["a"], sent)
    decision = hit(judge, last_good_step=2)
    assert (decision.heal, list(decision.fail)) == ((["a"], []) if heals else ([], ["a"]))
    assert (decision.evict, decision.positions) == (blocks(2, 3), {"a": 4})
    assert decision.trusted_through == {"a": max(2, audited)}


def test_the_other_modes():
    assert "the mode is fail" in hit(supervisor("fail")).fail["a"]
    assert hit(judge := supervisor("log")) is None
    assert len(judge.findings.violations()) == 1
    with pytest.raises(CorruptionError, match="request 'a'"):
        hit(supervisor("raise"))


def test_a_request_that_the_engine_cannot_take_back_fails():
    (judge := supervisor()).forbid_recompute("a")
    assert "cannot take its last tokens back" in hit(judge).fail["a"]


def test_a_request_that_is_gone_still_has_its_blocks_evicted():
    (judge := supervisor()).forget("a")
    decision = hit(judge)
    assert (decision.heal, decision.fail, decision.evict) == ([], {}, blocks(2, 3))


def test_tokens_of_a_forgotten_request_do_not_count_against_the_next_of_its_name():
    (judge := supervisor()).forget("a")
    judge.sent(["a"], 3)
    judge.admit("a", 4, 8)
    assert hit(judge, last_good_step=0).heal == ["a"]


def test_steps_in_flight_are_no_further_hits_and_the_third_hit_fails():
    judge = supervisor()
    assert hit(judge, 5, newest=7).heal == ["a"]
    judge.audited("a", 7)  # of pages that it has since lost
    assert [hit(judge, 6), hit(judge, 7)] == [None, None]
    second = hit(judge, 8, 0)
    assert (second.heal, second.trusted_through) == (["a"], {"a": 0})
    assert "hit 3 times" in hit(judge, 9, 0).fail["a"]
    assert (judge.findings.stats().requests_healed, judge.findings.stats().requests_failed) == (2, 1)


@pytest.mark.parametrize(("admitted", "heirs"), [(5, ["heir", "grandchild"]), (4, [])])
def test_those_who_took_a_block_after_the_damage_are_its_heirs(admitted, heirs):
    judge = supervisor()
    for name, step, inherited in (("heir", admitted, 8), ("grandchild", 6, 12), ("stranger", 6, 4)):
        judge.admit(name, step, inherited)
    decision = hit(judge, newest=6)
    assert decision.heal == ["a", *heirs]
    assert decision.evict == (blocks(2, 3, 4, 5) if heirs else blocks(2, 3))


@pytest.mark.parametrize(("inherits", "fails"), [(False, []), (True, ["heir"])])
def test_damage_to_a_drafters_pool_fails_only_a_request_that_has_inherited_worse(inherits, fails):
    (judge := supervisor()).admit("heir", 5 if inherits else 4, 8)
    judge.forbid_recompute("heir")
    report = Report(5, {"a": Damage(4, 4), "heir": Damage(9, 5)}, blocks(2), drafts={"heir"})
    decision = judge.judge(report, 5, blocks_of)
    assert (decision.heal, list(decision.fail)) == (["a"], fails)
    assert decision.positions == {"a": 4, "heir": 7 if inherits else 9}


def test_a_block_wears_out_at_its_third_damage_not_its_third_report():
    judge = supervisor()
    dates = [(5, 4), (6, 4), (7, 4), (9, 8), (10, 8), (12, 11), (14, 13)]
    retired = [(decision := hit(judge, *each)) and decision.retire for each in dates]
    assert retired == [set()] * 5 + [blocks(2), set()]


def test_people_are_told_in_the_adapters_terms(caplog):
    class Public(Terms):
        def name(self, request_id):
            return f"client-{request_id}"

    assert hit(supervisor(), terms=Public()).heal == ["a"]
    assert "healing request 'client-a'" in caplog.text


def test_ranks_reports_merge_to_the_worst_of_each():
    first, second = (
        Report(5, {"a": Damage(4, 2)}, blocks(2)),
        Report(5, {"a": Damage(1, 3)}, blocks(1), fault="x"),
    )
    assert merge([None, first, second]) == Report(5, {"a": Damage(1, 2)}, blocks(1, 2), fault="x")
    assert merge([None, None]) is None
