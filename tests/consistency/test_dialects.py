"""Settings and habits of particular servers that a check must not take for a fault, or miss."""

import json

import pytest

from consistency.toy_engine import ToyEngine
from kvcanary.consistency import Gaps, Sample, Scenario, ServerError, Verdict

VLLM_NAN = 400, {"error": {"message": "Out of range float values are not JSON compliant: nan"}}


def vllm_settings(*, logprobs_mode="raw_logprobs", data_parallel_size=1):
    return {
        "model_config": {"logprobs_mode": logprobs_mode},
        "parallel_config": {"data_parallel_size": data_parallel_size},
    }


def bodies(engine, path):
    return [request.body for request in engine.requests if request.path == path]


@pytest.mark.parametrize(
    ("dialect", "settings", "rule"),
    [
        ("sglang", {"info": {"attn_dp_size": 1}}, "RadixRule"),
        ("sglang", {"info": {"attn_dp_size": 2}}, "LooseRule"),
        ("vllm", {"info": vllm_settings()}, "RadixRule"),
        ("vllm", {"info": vllm_settings(data_parallel_size=2)}, "LooseRule"),
        ("vllm", {"caches_output": False}, "LooseRule"),
    ],
)
def test_a_server_that_does_not_promise_every_hit_gets_the_loose_rule(check, dialect, settings, rule):
    report = check(ToyEngine(dialect, **settings))
    assert report.verdict is Verdict.CONSISTENT, report.explain()
    assert report.settings["rule"].startswith(rule)


def test_vllm_with_processed_logprobs_is_refused_a_temperature_that_scales_them(check):
    engine = ToyEngine("vllm", info=vllm_settings(logprobs_mode="processed_logprobs"))
    with pytest.raises(ValueError, match="--logprobs-mode raw_logprobs"):
        check(engine, temperature=0.7)
    assert check(engine)


def test_vllm_is_told_to_drop_its_default_penalties_and_to_flush_its_connector(check):
    engine = ToyEngine("vllm")
    assert check(engine)
    names = ("repetition_penalty", "presence_penalty", "frequency_penalty")
    assert {tuple(map(body.get, names)) for body in bodies(engine, "/v1/completions")} == {(1, 0, 0)}
    flushes = {request.path for request in engine.requests if "reset" in request.path}
    assert flushes == {"/reset_prefix_cache?reset_external=true"}


@pytest.mark.parametrize("field", ["logprobs", "prompt_logprobs"])
def test_vllm_that_cannot_write_a_nan_is_inconsistent(check, field):
    engine = ToyEngine("vllm", intercept=lambda r, answer: VLLM_NAN if field in (r.body or {}) else answer(r))
    report = check(engine)
    assert (report.verdict, [finding.test for finding in report.findings]) == (
        Verdict.INCONSISTENT,
        ["non-finite"],
    )


def test_the_stand_in_for_minus_infinity_is_not_finite(check):
    def clamp(request, answer):
        reply = answer(request)
        if "logprobs" in (request.body or {}):
            reply["choices"][0]["logprobs"]["token_logprobs"][3] = -9999.0
        return reply

    report = check(ToyEngine("vllm", intercept=clamp))
    assert {(finding.test, finding.token) for finding in report.findings} == {("non-finite", 3)}


@pytest.mark.parametrize(("model", "lora_path"), [("base", None), ("poet", "poet")])
def test_sglang_is_told_the_adapter(check, model, lora_path):
    cards = [{"id": "base", "owned_by": "sglang"}, {"id": "poet", "owned_by": "sglang", "parent": "base"}]
    engine = ToyEngine(intercept=lambda r, answer: {"data": cards} if r.path == "/v1/models" else answer(r))
    assert check(engine, connection={"model": model})
    assert {body.get("lora_path") for body in bodies(engine, "/generate")} == {lora_path}


def test_sglang_with_a_second_key_for_the_flush(check, monkeypatch):
    def lock(request, answer):
        key = "admin-secret" if request.path.startswith("/flush_cache") else "user-secret"
        return answer(request) if request.authorization == f"Bearer {key}" else (401, "")

    monkeypatch.setenv("KVCANARY_API_KEY", "user-secret")
    with pytest.raises(ServerError, match="KVCANARY_ADMIN_API_KEY"):
        check(ToyEngine(intercept=lock))
    monkeypatch.setenv("KVCANARY_ADMIN_API_KEY", "admin-secret")
    assert check(ToyEngine(intercept=lock))

    def echo(request, answer):
        return (500, request.authorization) if request.path.startswith("/flush_cache") else answer(request)

    with pytest.raises(ServerError, match=r"Bearer \[API key\]"):
        check(ToyEngine(intercept=echo))


def test_sglang_takes_a_batch_as_one_request(check):
    engine = ToyEngine(error=lambda cached, index: 3.0 if cached == 12 else 0)
    samples = [Sample(range(100 * n, 100 * n + 17), 4 * n) for n in (1, 2, 3)]
    report = check(engine, [Scenario("cold", samples), Scenario("prefill-hit", samples)], batched=True)
    sent = [
        body["input_ids"] for body in bodies(engine, "/generate") if body["sampling_params"]["max_new_tokens"]
    ]
    assert sent == [[list(sample.input_ids) for sample in samples]] * 2
    assert {(finding.scenario, finding.sample) for finding in report.findings} == {("prefill-hit", 2)}
    with pytest.raises(ValueError, match="batched: only SGLang"):
        check(ToyEngine("vllm"), batched=True)


def test_llama_cpp_is_compared_only_up_to_its_first_drafted_token(check):
    def draft(request, answer):
        reply = answer(request)
        for entry in reply.get("completion_probabilities", [])[3:6]:
            entry |= {"logprob": 0.0, "top_logprobs": []}
        return reply

    report = check(ToyEngine("llama.cpp", intercept=draft))
    assert report.verdict is Verdict.CONSISTENT, report.explain()
    assert Gaps.of(report.turns).tokens == 3 * len(report.turns)
    assert "drafted tokens have no logprob" in json.loads(report.to_json())["notes"][0]
