"""What is sent, and in which order."""

import itertools
import threading
import time

import pytest

from consistency.loopback import serve
from consistency.toy_engine import BOS, ToyEngine
from kvcanary.consistency import Options, Sample, Scenario, Verdict, build_scenarios, connect


def branch(group, number, turns=1):
    suffixes = [[900 + turn, 901] for turn in range(turns - 1)]
    return Sample([100 * (group + 1) + i for i in range(8)] + [10 + number] * 3, 8, suffixes)


def sent_order(engine, samples):
    inputs = [list(sample.input_ids) for sample in samples]
    return [inputs.index(generated.ids) for generated in engine.generated]


@pytest.mark.parametrize("kind", ["cold", "prefill-hit", "decode-hit", "aba"])
def test_each_turn_is_the_last_input_and_output_and_a_suffix(check, kind):
    samples = [branch(0, 0, turns=4), branch(0, 1, turns=2), branch(1, 0, turns=1)]
    report = check(ToyEngine(), [Scenario(kind, samples)])
    assert [(t.sample, t.turn) for t in report.turns if not t.visit] == [
        *[(0, 0), (0, 1), (0, 2), (0, 3), (1, 0), (1, 1), (2, 0)]
    ]
    assert all(len(turn.gaps) == 8 for turn in report.turns)
    for before, turn in itertools.pairwise(report.turns):
        if turn.turn:
            suffix = samples[turn.sample].suffixes[before.turn]
            assert turn.input_ids == before.input_ids + before.output_ids + suffix


@pytest.mark.parametrize("bos", [False, True])
def test_cold_requests_never_hit_even_when_all_begin_alike(check, bos):
    report = check(ToyEngine(page_size=1, bos=bos), build={"turns": 3})
    assert report.verdict is Verdict.CONSISTENT, report.explain()
    assert [turn.cached_tokens for turn in report.scenarios["cold"]] == [0] * 12
    assert all((turn.input_ids[0] == BOS) == bos and BOS not in turn.input_ids[1:] for turn in report.turns)


def test_prefixes_are_seeded_once_and_each_replay_batch_follows_a_flush(check):
    engine = ToyEngine()
    samples = [branch(0, 0), branch(0, 1), branch(1, 0)]
    report = check(engine, [Scenario("prefill-hit", samples)], replay_batch_size=2)
    assert (
        " ".join(engine.events)
        == "flush seed seed generate generate generate flush replay replay flush replay"
    )
    assert [turn.cached_tokens for turn in report.turns] == [8, 8, 8]


def test_later_turns_reuse_the_output(check):
    report = check(ToyEngine(page_size=1), [Scenario("decode-hit", [branch(0, 0, turns=3)])])
    assert [turn.cached_tokens for turn in report.turns] == [0, 11 + 8 - 1, 21 + 8 - 1]


def test_aba_comes_back_to_a_after_b(check):
    engine = ToyEngine()
    samples = [branch(group, 0) for group in range(4)]
    report = check(engine, [Scenario("aba", samples)], batch_size=1)
    assert sent_order(engine, samples) == [0, 1, 2, 3, 0, 1, 2]
    assert [(t.sample, t.visit, t.hit) for t in report.turns[:2]] == [(0, 0, False), (0, 1, True)]


def test_interleaving_changes_the_order_of_submission_and_not_of_results(check):
    samples = [branch(2, 0), *(branch(0, n) for n in range(3)), *(branch(1, n) for n in range(2))]
    for interleave, order in ((False, [0, 1, 2, 3, 4, 5]), (True, [1, 4, 2, 5, 3, 0])):
        engine = ToyEngine()
        report = check(engine, [Scenario("prefill-hit", samples)], batch_size=1, interleave=interleave)
        assert sent_order(engine, samples) == order
        assert [turn.input_ids for turn in report.turns] == [sample.input_ids for sample in samples]


def test_a_batch_is_in_flight_together_and_the_next_waits(check):
    together, arrivals = threading.Barrier(3, timeout=30), []

    def intercept(request, answer):
        if request.path == "/generate" and request.body["sampling_params"]["max_new_tokens"]:
            arrivals.append(time.monotonic())
            together.wait()
        return answer(request)

    scenario = Scenario("cold", [branch(group, 0) for group in range(6)])
    check(ToyEngine(intercept=intercept), [scenario], batch_size=3, batch_delay=0.2)
    assert len(arrivals) == 6
    assert arrivals[3] - arrivals[2] >= 0.2


def built(engine, *args, **kwargs):
    with serve(engine) as url, connect(url, flush=True) as server:
        return build_scenarios(server, *args, **kwargs)


def test_built_in_prefixes_end_on_and_beside_page_boundaries():
    scenarios = built(ToyEngine(page_size=16), prompt_tokens=70, branches=3)
    assert [scenario.name for scenario in scenarios] == ["cold", "prefill-hit", "decode-hit", "aba"]
    samples = scenarios[-1].samples
    assert [(s.prefix_len, len(s.input_ids)) for s in samples[::3]] == [
        (64, 80),
        (63, 79),
        (65, 81),
        (64, 80),
    ]
    assert len({s.prefix for s in samples}) == 4
    assert len({s.input_ids[: s.prefix_len + 1] for s in samples}) == 12


def test_the_seed_chooses_the_text():
    assert built(ToyEngine(), seed=1) == built(ToyEngine(), seed=1) != built(ToyEngine(), seed=2)


@pytest.mark.parametrize("prompts", [[range(10, 41)], [[7]], [[7], [8]], [range(10, 41)] * 2])
def test_given_prompts_are_sent_whole_and_are_enough_for_a_verdict(check, prompts):
    scenarios = built(ToyEngine(), prompts, prompt_tokens=16, turns=1)
    assert scenarios[0].samples[0].input_ids == tuple(prompts[0])
    assert check(ToyEngine(), scenarios).verdict is Verdict.CONSISTENT


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sample([]), "input_ids: expected at least one token"),
        (lambda: Sample("text"), "input_ids: expected a sequence of token ids"),
        (lambda: Sample([1, -2]), "at least 0, got -2"),
        (lambda: Sample([1, 2], 3), "prefix_len: expected at most 2, got 3"),
        (lambda: Sample([1, 2], 1, [3, 4]), "suffixes: expected a sequence of token ids"),
        (lambda: Scenario("warm", [Sample([1])]), "kind: expected one of"),
        (lambda: Scenario("cold", []), "samples: expected one or more"),
        (lambda: Scenario("prefill-hit", [Sample([1])]), "needs a prefix"),
        (lambda: Scenario("decode-hit", [Sample([1])]), "needs a second turn"),
        (lambda: Scenario("aba", [branch(0, 0), branch(0, 1)]), "needs two groups"),
        (lambda: Options(max_new_tokens=0), "max_new_tokens: expected an integer of at least 1, got 0"),
        (lambda: Options(temperature=float("nan")), "temperature: expected a finite number"),
        (lambda: built(ToyEngine(), "one prompt"), "prompts: expected a list"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
