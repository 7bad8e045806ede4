"""`kvcanary probe` passes a healthy server, fails a poisoned one, and does neither when it has tested nothing."""

import json
import math

import pytest
from typer.testing import CliRunner

from consistency.loopback import serve
from consistency.toy_chat import CHAT, COMPLETIONS, VOCABULARY, ToyChat
from kvcanary.cli import app
from kvcanary.consistency._first_token import Reading
from kvcanary.consistency._probe_verdict import Comparison, Tolerance, is_suspect

OWNERS = ["vllm", "sglang", "llamacpp", "some gateway"]
PROMPT = " ".join(f"rule{number}" for number in range(39))
IDS = list(range(100, 140))


@pytest.fixture
def probe(tmp_path):
    """Gives the exit status and the report."""

    def probe(engine, *arguments, prompts=(PROMPT,)):
        lines = [json.dumps({"text" if isinstance(each, str) else "input_ids": each}) for each in prompts]
        (tmp_path / "prompts.jsonl").write_text("\n".join(lines))
        given = [f"--prompts={tmp_path / 'prompts.jsonl'}"] if prompts else []
        with serve(engine) as url:
            result = CliRunner().invoke(app, ["probe", url, "--json", *given, *arguments])
        return result.exit_code, json.loads(result.stdout, parse_constant=pytest.fail)

    return probe


def ending(status, report):
    return status, *(entry["test"] for entry in report["prompts"])


def with_top(change, when=lambda body: True):
    """Changes the list of likeliest tokens in the chat replies."""

    def intercept(request, answer):
        reply = answer(request)
        if request.path == CHAT and when(request.body):
            token = reply["choices"][0]["logprobs"]["content"][0]
            token["top_logprobs"] = change(token["top_logprobs"])
        return reply

    return intercept


def all_become(value):
    return lambda top: [entry | {"logprob": value} for entry in top]


def is_shared(body):
    return "cache_salt" not in body


@pytest.mark.parametrize("route", ["chat", "completions"])
@pytest.mark.parametrize("owner", OWNERS)
def test_healthy_and_poisoned(probe, owner, route):
    other = f"Other {PROMPT}"
    engine = ToyChat(owner).hold(PROMPT, chat=route == "chat").hold(other, 1.0, chat=route == "chat")
    status, report = probe(engine, f"--route={route}", prompts=[PROMPT, other])
    assert ending(status, report) == (1, None, "gap")
    assert (report["format_version"], report["verdict"]) == (1, "inconsistent")
    healthy, poisoned = report["prompts"]
    assert (healthy["verdict"], healthy["route"]) == ("consistent", route)
    assert healthy["cached_tokens"] == (40 if route == "chat" else 36)
    assert poisoned["gap"] == pytest.approx(1.0, abs=0.1)
    assert poisoned["floor"] == pytest.approx(0.034, abs=0.02)


def test_a_healthy_prompt_costs_six_requests_of_one_token_and_no_flush(probe):
    engine = ToyChat().hold(PROMPT)
    assert ending(*probe(engine)) == (0, None)
    assert [request.path for request in engine.requests] == ["/v1/models", *[CHAT] * 6]
    assert {body["max_tokens"] for body in engine.asked} == {1}
    probe(engine)
    assert len({body.get("cache_salt") for body in engine.asked} - {None}) == 4


def test_the_evidence_stays(probe):
    engine = ToyChat().hold(PROMPT, 1.0)
    assert [ending(*probe(engine)) for _ in range(2)] == [(1, "gap")] * 2


def test_the_bound_follows_the_noise_floor(probe):
    assert ending(*probe(ToyChat().hold(PROMPT, 0.4))) == (1, "gap")
    assert ending(*probe(ToyChat(noise=0.15).hold(PROMPT, 0.4))) == (0, None)


def test_a_smaller_gap_can_be_asked_for(probe):
    engine = ToyChat(noise=0).hold(PROMPT, 0.1)
    assert ending(*probe(engine)) == (0, None)
    assert ending(*probe(engine, "--min-gap=0.05")) == (1, "gap")


def test_other_tokens_altogether_are_a_gap(probe):
    rename = with_top(lambda top: [entry | {"token": f"x{entry['token']}"} for entry in top], is_shared)
    assert ending(*probe(ToyChat(intercept=rename).hold(PROMPT))) == (1, "gap")


def test_one_odd_answer_is_neither_a_failure_nor_a_pass(probe):
    engine = ToyChat(intercept=with_top(all_become(-1.0), lambda _: len(engine.asked) == 1)).hold(PROMPT)
    assert ending(*probe(engine)) == (3, "unconfirmed")


def test_a_fault_in_every_hit_is_not_taken_for_noise(probe):
    for error in (0.4, 1.0):
        assert ending(*probe(ToyChat(hit_error=error).hold(PROMPT))) == (3, "noisy")
    assert ending(*probe(ToyChat(hit_error=0.4).hold(PROMPT), "--min-gap=1")) == (0, None)
    status, report = probe(ToyChat(hit_error=3.0).hold(PROMPT))
    assert status == 1
    assert "hits in general" in report["prompts"][0]["message"]


@pytest.mark.parametrize(
    "intercept",
    [
        *(with_top(all_become(value), is_shared) for value in (math.nan, None, -9999.0)),
        lambda r, answer: (400, "Out of range float values are not JSON compliant") if r.body else answer(r),
    ],
)
def test_a_nan_is_inconsistent(probe, intercept):
    assert ending(*probe(ToyChat(intercept=intercept).hold(PROMPT))) == (1, "non-finite")


def test_a_masked_token_is_no_nan(probe):
    mask = with_top(lambda top: [*top[:-1], top[-1] | {"logprob": -9999.0}])
    assert ending(*probe(ToyChat(intercept=mask).hold(PROMPT))) == (0, None)


@pytest.mark.parametrize(
    ("settings", "test", "advice"),
    [
        ({"knows_salt": False}, "salt", "ignores cache_salt"),
        ({"knows_salt": False, "counts": False}, "no-hit", "--enable-prompt-tokens-details"),
        ({"caching": False}, "no-hit", "it is off or full"),
        ({"caching": False, "owner": "sglang"}, "no-hit", "may be off"),
        ({"intercept": with_top(lambda top: [])}, "missing", "no top logprobs"),
        ({"intercept": with_top(all_become(0.0))}, "missing", "the same logprobs"),
    ],
)
def test_a_poisoned_server_that_cannot_be_tested_does_not_pass(probe, settings, test, advice):
    status, report = probe(ToyChat(**settings).hold(PROMPT, 1.0))
    assert ending(status, report) == (3, test)
    assert advice in report["prompts"][0]["message"]


@pytest.mark.parametrize("owner", OWNERS)
def test_a_prompt_that_only_the_probe_has_cached_does_not_pass(probe, owner):
    assert ending(*probe(ToyChat(owner))) == (3, "not-cached")


def test_nor_does_one_that_its_own_failed_attempt_cached(probe):
    def fail_once(request, answer):
        reply = answer(request)
        return (503, "busy") if len(engine.asked) == 1 else reply

    engine = ToyChat(intercept=fail_once)
    assert ending(*probe(engine)) == (3, "not-cached")


def test_a_retry_under_a_new_salt_is_not_taken_for_an_ignored_salt(probe):
    def fail_once(request, answer):
        reply = answer(request)
        return (503, "busy") if len(engine.asked) == 3 else reply

    engine = ToyChat(intercept=fail_once).hold(PROMPT)
    assert ending(*probe(engine)) == (0, None)


def test_a_prompt_shorter_than_a_page_does_not_pass(probe):
    assert ending(*probe(ToyChat(), prompts=["x"])) == (3, "no-hit")


def test_the_built_in_prompt_tests_what_the_last_probe_left(probe):
    engine = ToyChat()
    status, report = probe(engine, prompts=[])
    assert (status, report["settings"]["built_in"]) == (0, True)
    engine.hold(engine.asked[0]["messages"][0]["content"], 1.0)
    assert ending(*probe(engine, prompts=[])) == (1, "gap")


def test_without_a_chat_route_text_goes_to_completions(probe):
    status, report = probe(ToyChat(has_chat=False).hold(PROMPT, chat=False))
    assert (status, report["prompts"][0]["route"]) == (0, "completions")


def test_without_a_list_of_models_the_model_must_be_named(probe):
    engine = ToyChat(intercept=lambda r, answer: answer(r) if r.body else (404, "")).hold(PROMPT)
    status, report = probe(engine)
    assert (status, "name the model with --model" in report["error"]) == (2, True)
    assert ending(*probe(engine, "--model=mine")) == (0, None)
    assert {body["model"] for body in engine.asked} == {"mine"}


def test_token_ids_go_to_completions(probe):
    engine = ToyChat("sglang").hold(IDS, 1.0, chat=False)
    assert ending(*probe(engine, prompts=[IDS])) == (1, "gap")
    assert all(body["prompt"][: len(IDS)] == IDS for body in engine.asked)


@pytest.mark.parametrize(
    ("owner", "flags", "message"),
    [
        ("sglang", [], f"prompt 1: token id {VOCABULARY} is not in the model's vocabulary"),
        ("some gateway", [], "cannot be checked"),
        ("vllm", ["--route=chat"], "the chat route takes text"),
    ],
)
def test_token_ids_that_could_stop_the_server_or_do_not_fit_the_route_are_not_sent(
    probe, owner, flags, message
):
    engine = ToyChat(owner)
    status, report = probe(engine, *flags, prompts=[[*IDS, VOCABULARY]])
    assert (status, engine.asked) == (2, [])
    assert message in report["error"]


@pytest.mark.parametrize(
    ("damage", "status", "verdict"), [(0.0, 2, "inconclusive"), (1.0, 1, "inconsistent")]
)
def test_an_error_midway_keeps_what_was_found(probe, damage, status, verdict):
    def refuse(request, answer):
        return (400, "too long") if "Long" in str(request.body) else answer(request)

    ended, report = probe(ToyChat(intercept=refuse).hold(PROMPT, damage), prompts=[PROMPT, "Long prompt"])
    assert (ended, report["verdict"], len(report["prompts"])) == (status, verdict, 1)
    assert report["error"].startswith("prompt 2: POST ")
    assert report["error"].endswith(f"{CHAT}: HTTP 400: too long")


def test_a_reply_of_another_shape_is_named(probe):
    engine = ToyChat(intercept=lambda r, answer: {"text": "x"} if r.body else answer(r))
    status, report = probe(engine, "--route=completions")
    assert status == 2
    assert report["error"].endswith(f"{COMPLETIONS}: not a reply of the OpenAI dialect: no field 'choices'")


@pytest.mark.parametrize(("gap", "asks_more"), [(0.08, False), (0.28, True)])
def test_two_answers_just_under_the_bound_are_not_enough(gap, asks_more):
    """The first is a healthy bf16 server's greatest gap, and the second one of a poisoned prefix."""
    shared, cold = (Reading({"a": -1 - shift, "b": -2 - shift}, 80, 64, False) for shift in (gap, 0))
    pair = [Comparison(shared, cold, cold)] * 2
    assert is_suspect(pair, Tolerance(noise_factor=4, min_gap=0.3)) == asks_more
