"""Healthy servers pass, faulty ones fail, and a check that saw nothing does neither."""

import json
import math

import pytest

from consistency.toy_engine import GENERATE_PATHS, ToyEngine
from kvcanary.consistency import Gaps, Limits, Sample, Scenario, Turn, Verdict

DIALECTS = ["sglang", "vllm", "llama.cpp"]


def outcome(report):
    return report.verdict.value, {finding.test for finding in report.findings}


def after_hits(nats, token=None):
    return lambda cached, index: nats if cached and token in (None, index) else 0


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(("page_size", "last_token_cached"), [(1, False), (1, True), (7, False)])
def test_healthy(check, dialect, page_size, last_token_cached):
    report = check(ToyEngine(dialect, page_size, last_token_cached=last_token_cached))
    assert outcome(report) == ("consistent", set()), report.explain()
    assert report
    assert report.floor.kl == pytest.approx(0.03**2 / 2, rel=0.7)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_one_bad_token_is_located(check, dialect):
    report = check(ToyEngine(dialect, error=after_hits(2.0, token=7)))
    assert report.verdict is Verdict.INCONSISTENT
    assert not report
    found = {(f.scenario, f.sample, f.visit, f.turn, f.token) for f in report.findings if f.test == "token"}
    assert found == {(t.scenario, t.sample, t.visit, t.turn, 7) for t in report.turns if t.cached_tokens}


def test_the_token_test_sees_what_a_mean_hides(check):
    """The generation is too sure of one token, which adds only |r| - 1 to the sum."""
    engine = ToyEngine(noise=0.1, error=lambda cached, index: -3.0 if cached and index == 100 else 0)
    assert outcome(check(engine, max_new_tokens=200, build={"branches": 1})) == ("inconsistent", {"token"})


def test_the_mean_test_sees_a_small_shift_of_every_token(check):
    assert outcome(check(ToyEngine(noise=0.01, error=after_hits(0.1)))) == ("inconsistent", {"mean"})


def test_the_same_shift_is_within_a_noisier_floor(check):
    assert outcome(check(ToyEngine(noise=0.1, error=after_hits(0.1)))) == ("consistent", set())


def test_a_floor_above_the_ceiling_excuses_nothing(check):
    report = check(ToyEngine(noise=0.6))
    assert outcome(report) == ("inconsistent", {"ceiling"})
    assert report.findings[0].scenario == "cold"
    assert check(ToyEngine(noise=0.6), limits=Limits(noise_ceiling=0.5))


def test_fixed_threshold(check):
    assert outcome(check(ToyEngine(), limits=Limits(max_kl=1e-4))) == ("inconsistent", {"max-kl"})
    assert check(ToyEngine(), limits=Limits(max_kl=1e-2))


def test_exact_mode(check):
    assert check(ToyEngine(noise=0), limits=Limits(exact=True))
    assert check(ToyEngine(noise=0, error=after_hits(1e-7)))
    report = check(ToyEngine(noise=0, error=after_hits(1e-7)), limits=Limits(exact=True))
    assert outcome(report) == ("inconsistent", {"exact"})


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_logprob_that_is_not_finite_fails_even_if_not_replayed(check, dialect, value):
    report = check(ToyEngine(dialect, error=after_hits(value, token=1)))
    assert outcome(report) == ("inconsistent", {"non-finite"})
    assert {finding.token for finding in report.findings} == {1}
    assert json.loads(report.to_json(), parse_constant=pytest.fail)["verdict"] == "inconsistent"


def test_a_huge_gap_does_not_overflow(check):
    assert outcome(check(ToyEngine(error=after_hits(9000, token=0)))) == ("inconsistent", {"mean", "token"})


def damage(field, how, replays_only=False):
    def walk(node):
        if isinstance(node, dict):
            return {key: how(value) if key == field and value else walk(value) for key, value in node.items()}
        return [walk(item) for item in node] if isinstance(node, list) else node

    def intercept(request, answer):
        wanted = request.path in GENERATE_PATHS and (not replays_only or "logit_bias" in request.body)
        return walk(answer(request)) if wanted else answer(request)

    return intercept


@pytest.mark.parametrize("how", [lambda _: None, lambda values: values[:-1]], ids=["missing", "short"])
@pytest.mark.parametrize(
    ("dialect", "field", "replays_only"),
    [
        ("sglang", "output_token_logprobs", False),
        ("sglang", "input_token_logprobs", False),
        ("vllm", "token_logprobs", False),
        ("vllm", "prompt_logprobs", False),
        ("llama.cpp", "completion_probabilities", False),
        ("llama.cpp", "completion_probabilities", True),
    ],
)
def test_missing_or_short_logprobs_never_pass(check, dialect, field, replays_only, how):
    report = check(ToyEngine(dialect, intercept=damage(field, how, replays_only)), build={"branches": 1})
    assert outcome(report) == ("inconclusive", {"missing", "no-tokens", "no-floor"})


def test_null_is_how_json_writes_nan(check):
    def nulls(entries):
        return [[None, *entry[1:]] for entry in entries]

    report = check(ToyEngine(intercept=damage("input_token_logprobs", nulls)))
    assert outcome(report) == ("inconsistent", {"non-finite"})


def test_output_that_stops_early_is_inconclusive(check):
    def intercept(request, answer):
        if request.path == "/generate" and request.body["sampling_params"]["max_new_tokens"]:
            request.body["sampling_params"]["max_new_tokens"] = 5
        return answer(request)

    report = check(ToyEngine(intercept=intercept))
    assert outcome(report) == ("inconclusive", {"missing"})
    assert "5 tokens instead of 8" in report.explain()


@pytest.mark.parametrize(
    ("dialect", "flag"),
    [("sglang", "--disable-radix-cache"), ("vllm", "--enable-prefix-caching"), ("llama.cpp", "--cache-ram")],
)
def test_no_hit_is_inconclusive_and_names_the_flag(check, dialect, flag):
    report = check(ToyEngine(dialect, caching=False))
    assert outcome(report) == ("inconclusive", {"no-hit"})
    assert flag in report.explain()


def test_a_hit_on_the_first_token_alone_is_no_hit(check):
    report = check(ToyEngine("llama.cpp", report_count=lambda cached: min(cached, 1)))
    assert outcome(report) == ("inconclusive", {"no-hit"})


def test_vllm_without_counts_cannot_pass_but_can_fail(check):
    report = check(ToyEngine("vllm", report_count=lambda _: None))
    assert outcome(report) == ("inconclusive", {"no-hit"})
    assert "--enable-prompt-tokens-details" in report.explain()
    faulty = ToyEngine("vllm", report_count=lambda _: None, error=after_hits(3.0))
    assert check(faulty).verdict is Verdict.INCONSISTENT


def test_a_flush_that_does_nothing_is_noticed(check):
    assert outcome(check(ToyEngine(flushes=False))) == ("inconclusive", {"flush"})


def test_cold_alone_or_no_cold_at_all_is_inconclusive(check):
    samples = [Sample(range(10, 30), 8, [[5]])]
    assert outcome(check(ToyEngine(), [Scenario("cold", samples)])) == ("inconclusive", {"no-hit"})
    assert outcome(check(ToyEngine(), [Scenario("decode-hit", samples)])) == ("inconclusive", {"no-floor"})
    assert check(ToyEngine(noise=0), [Scenario("decode-hit", samples)], limits=Limits(exact=True))


@pytest.mark.parametrize("change", [-4, 4])
def test_a_count_that_breaks_its_rule_fails(check, change):
    report = check(ToyEngine(report_count=lambda cached: cached and cached + change))
    assert outcome(report) == ("inconsistent", {"cached-count"})
    expected = f"prefill-hit, sample 0, turn 0: {16 + change} of 24 input tokens were cached, expected 16"
    assert str(report.findings[0]) == expected


def test_any_function_can_be_the_rule(check):
    def never(reuse):
        return 0, 0

    report = check(ToyEngine(), rule=never)
    assert outcome(report) == ("inconsistent", {"cached-count"})
    assert report.settings["rule"] == "never"


@pytest.mark.parametrize(
    "info",
    [{"max_total_num_tokens": 20}, {"dp_size": 2}, {"speculative_algorithm": "EAGLE"}],
    ids=["eviction", "data-parallel", "speculation"],
)
def test_a_low_count_passes_where_the_server_promises_no_more(check, info):
    assert check(ToyEngine(info=info, report_count=lambda cached: cached // 8 * 4))


def test_output_that_no_turn_reused_is_noted(check):
    scenario = Scenario("decode-hit", [Sample(range(10, 50), suffixes=[[5]])])
    report = check(ToyEngine(page_size=32), [scenario])
    assert report.notes == (
        "decode-hit reused no generated token, or only one: ask for more new tokens than a page holds",
    )


def test_kl_is_the_mean_of_exp_r_minus_one_minus_r():
    turn = Turn(
        scenario="s",
        sample=0,
        turn=0,
        input_ids=(1,),
        output_ids=(2, 3, 4),
        logprobs=(-2.0, -9.0, -1.0),
        replay_logprobs={0: -1.0, 2: -3.0},
        cached_tokens=0,
        expected_cached=(0, 0),
    )
    assert turn.gaps == {0: 1.0, 2: -2.0}
    assert Gaps.of([turn]) == Gaps(2, pytest.approx((math.e - 2 + math.exp(-2) + 1) / 2), 2.0)


def test_a_large_page_is_completed_by_generated_tokens(check):
    report = check(ToyEngine(page_size=64), max_new_tokens=32)
    first = {
        turn.sample: len(turn.input_ids)
        for turn in report.turns
        if turn.scenario == "decode-hit" and turn.turn == 0
    }
    reused = [
        turn.cached_tokens - first[turn.sample]
        for turn in report.turns
        if turn.scenario == "decode-hit" and turn.turn == 1
    ]
    assert (bool(report), report.notes) == (True, ())
    assert min(reused) >= 15


def test_a_few_noisy_tokens_accuse_nobody(check):
    engine = ToyEngine(error=lambda cached, index: 0.33 if cached else 0, noise=0)
    report = check(engine, build={"turns": 1, "branches": 1}, max_new_tokens=1)
    assert outcome(report) == ("inconclusive", {"no-floor"})


def test_constant_logprobs_do_not_pass(check):
    def flatten(request, answer):
        reply = answer(request)
        for key in ("input_token_logprobs", "output_token_logprobs"):
            for entry in reply["meta_info"].get(key, []) if request.path == "/generate" else []:
                entry[0] = entry[0] and 0.0
        return reply

    assert outcome(check(ToyEngine(intercept=flatten))) == ("inconclusive", {"missing"})
