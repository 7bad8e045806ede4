"""The whole check against replies that real servers gave."""

import math

import pytest

from consistency.loopback import serve
from consistency.recording import play, small_check
from kvcanary.consistency import Gaps, LooseRule, RadixRule, Verdict


@pytest.mark.parametrize(
    ("name", "rule", "tokens"), [("sglang", RadixRule(4), 6 * 18), ("llama.cpp", LooseRule(), 4 * 18)]
)
def test_a_healthy_server_is_consistent(name, rule, tokens):
    with serve(play(name)) as url:
        report = small_check(url)
    assert report.verdict is Verdict.CONSISTENT, report.explain()
    assert (report.settings["dialect"], report.settings["rule"]) == (name, repr(rule))
    assert Gaps.of(report.turns).tokens == tokens
    assert all(turn.hit for turn in report.scenarios["decode-hit"] if turn.turn == 1)

    cold = report.scenarios["cold"]
    ratios = [
        math.exp(value - turn.logprobs[i]) for turn in cold for i, value in turn.replay_logprobs.items()
    ]
    assert report.floor.kl == pytest.approx(sum(x - 1 - math.log(x) for x in ratios) / len(ratios))
    assert 0 < report.floor.kl < 0.01


def test_sglang_with_a_wrong_page_is_inconsistent():
    with serve(play("sglang-wrong-page")) as url:
        report = small_check(url)
    assert report.verdict is Verdict.INCONSISTENT
    assert {finding.scenario for finding in report.findings} == {"prefill-hit", "decode-hit", "aba"}
