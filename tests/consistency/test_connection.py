"""Servers that are slow, broken, locked or started without a flag."""

import socket
import threading
import time

import pytest

from consistency.loopback import serve
from consistency.toy_engine import VOCABULARY, ToyEngine
from kvcanary.consistency import Sample, Scenario, ServerError, Verdict, connect

KEY = 'sk-"secret"-123'


def cut_off(stream):
    stream.write(b'HTTP/1.1 200 OK\r\nContent-Length: 500\r\n\r\n{"data": [')


def trickle(stream):
    stream.write(b"HTTP/1.1 200 OK\r\nContent-Length: 5000\r\n\r\n")
    for _ in range(5000):
        stream.write(b" ")
        time.sleep(0.01)


def keep_processing(stream):
    for _ in range(2000):
        stream.write(b"HTTP/1.1 102 Processing\r\n\r\n")
        time.sleep(0.01)


def replace_reply(path, reply):
    return lambda request, answer: reply if request.path.startswith(path) else answer(request)


@pytest.mark.parametrize(
    ("reply", "message", "attempts"),
    [
        ((500, "out of memory"), r"HTTP 500: out of memory \(tried 3 times\)", 3),
        ((429, ""), "HTTP 429", 3),
        ((404, "no such page"), "HTTP 404: no such page$", 1),
        ((302, ""), "HTTP 302", 1),
        ((401, ""), "put the key in KVCANARY_API_KEY", 1),
        (cut_off, "cut off", 3),
        (lambda stream: None, "cut off", 3),
        ('{"data": [', "cut off or not JSON", 3),
        ([], "lists no model", 1),
        ({"data": [{"id": "m", "owned_by": "someone"}]}, r"owner \(someone\); name the dialect", 1),
    ],
)
def test_failures_are_named_and_retries_are_bounded(check, reply, message, attempts):
    engine = ToyEngine(intercept=replace_reply("/", reply))
    with pytest.raises(ServerError, match=message):
        check(engine)
    assert len(engine.requests) == attempts


@pytest.mark.parametrize(
    "reply",
    [trickle, keep_processing, lambda stream: threading.Event().wait(20)],
    ids=["slow", "processing", "silent"],
)
def test_time_out(check, reply):
    start = time.monotonic()
    with pytest.raises(ServerError, match=r"timeout of 0\.1 s \(tried 2 times\)"):
        check(ToyEngine(intercept=replace_reply("/", reply)), connection={"timeout": 0.1, "retries": 1})
    assert time.monotonic() - start < 10


def test_nothing_listens():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ServerError, match=r"cannot connect to http://127\.0\.0\.1"):
            connect(f"http://127.0.0.1:{reserved.getsockname()[1]}", flush=True)


@pytest.mark.parametrize("failure", [(503, "busy"), cut_off])
def test_a_retry_that_hits_its_own_first_attempt_is_no_alarm(check, failure):
    failed = set()

    def intercept(request, answer):
        reply = answer(request)
        ids = tuple(request.body["input_ids"]) if request.path == "/generate" else ()
        if len(ids) == 24 and ids not in failed:
            failed.add(ids)
            return failure
        return reply

    report = check(ToyEngine(intercept=intercept))
    assert report.verdict is Verdict.CONSISTENT, report.explain()
    assert report.notes == ("cold: the cached counts of 2 retried requests were not judged",)
    assert report.floor.tokens == 6 * 8


def test_an_error_midway_keeps_what_was_measured(check):
    def intercept(request, answer):
        return (500, "crashed") if "seed" in engine.events else answer(request)

    engine = ToyEngine(intercept=intercept)
    with pytest.raises(ServerError, match="crashed") as caught:
        check(engine)
    assert caught.value.report.verdict is Verdict.INCONCLUSIVE
    assert caught.value.report.floor.tokens == 64


@pytest.mark.parametrize(
    ("dialect", "path", "reply", "message"),
    [
        ("vllm", "/reset_prefix_cache", (404, ""), "VLLM_SERVER_DEV_MODE=1"),
        ("vllm", "/reset_prefix_cache", {"success": False}, "only while no request is running"),
        ("vllm", "/v1/completions", {"choices": [{"text": "x"}]}, "return_token_ids"),
        ("sglang", "/flush_cache", (400, "Flush cache failed."), "only while no request is running"),
        ("sglang", "/server_info", {"skip_tokenizer_init": True}, "--skip-tokenizer-init"),
        ("sglang", "/generate", {"text": "x"}, "not a reply of the sglang dialect: no field 'meta_info'"),
        ("sglang", "/tokenize", {"tokens": ["a"]}, "expected an integer"),
        ("llama.cpp", "/completion", [1], "not a reply of the llama.cpp dialect"),
    ],
)
def test_what_the_server_lacks_is_named(check, dialect, path, reply, message):
    with pytest.raises(ServerError, match=message):
        check(ToyEngine(dialect, intercept=replace_reply(path, reply)))


def test_sglang_is_never_sent_a_token_past_its_vocabulary(check):
    engine = ToyEngine()
    with pytest.raises(ValueError, match=f"token id {VOCABULARY} is not in the model's vocabulary"):
        check(engine, [Scenario("cold", [Sample([5, 6], suffixes=[[], [VOCABULARY]])])])
    assert not engine.events


def test_a_temperature_that_sglang_applies_to_one_side_only_is_refused(check):
    with pytest.raises(ValueError, match="SGLANG_RETURN_ORIGINAL_LOGPROB=1"):
        check(ToyEngine(scales_by_temperature=True), temperature=0.7)
    engine = ToyEngine()
    assert check(engine, temperature=0.7)
    assert any(r.body["sampling_params"].get("temperature") == 0.7 for r in engine.requests[8:] if r.body)


@pytest.mark.parametrize("page_size", [1, 2, 16, 48, 528])
def test_vllm_page_size_is_inferred(page_size):
    with serve(ToyEngine("vllm", page_size)) as url, connect(url, flush=True) as server:
        assert server.page_size == server.rule.page_size == page_size


def test_vllm_that_leaves_out_the_last_page_of_a_hit_is_not_held_to_the_radix_rule(check):
    report = check(ToyEngine("vllm", 4, report_count=lambda cached: max(cached - 4, 0)))
    assert report.verdict is Verdict.CONSISTENT, report.explain()
    assert (report.settings["page_size"], report.settings["rule"]) == (4, "LooseRule()")


def test_dialect_model_and_page_size_can_be_given():
    listing = {"data": [{"id": "a", "owned_by": "proxy"}, {"id": "b", "owned_by": "proxy"}]}
    engine = ToyEngine("vllm", intercept=replace_reply("/v1/models", listing))
    with serve(engine) as url:
        with connect(f"{url}/v1/", flush=True, dialect="vllm", model="b", page_size=32) as server:
            assert (server.url, server.dialect, server.model, server.page_size) == (url, "vllm", "b", 32)
        with pytest.raises(ValueError, match=r"model: expected one of \['a', 'b'\], got 'c'"):
            connect(url, flush=True, model="c")


@pytest.mark.parametrize("dialect", ["sglang", "vllm"])
def test_without_consent_only_the_kind_of_server_is_asked(dialect):
    engine = ToyEngine(dialect)
    with serve(engine) as url, pytest.raises(ValueError, match="flush: expected True"):
        connect(url, flush=False)
    assert [request.path for request in engine.requests] == ["/v1/models"]


def test_nothing_is_sent_to_a_malformed_url():
    engine = ToyEngine()
    with serve(engine) as url:
        for bad in ("", url.removeprefix("http://"), url.replace("http", "ftp"), "http://", f"{url}x"):
            with pytest.raises(ValueError, match="URL: expected http://HOST:PORT"):
                connect(bad, flush=True)
        for secret in (url.replace("//", "//me:secret@"), f"{url}?key=secret"):
            with pytest.raises(ValueError, match="KVCANARY_API_KEY") as caught:
                connect(secret, flush=True)
            assert "secret" not in str(caught.value)
    assert not engine.requests


def test_the_key_is_sent_with_every_request_and_is_not_in_the_report(check, monkeypatch):
    monkeypatch.setenv("KVCANARY_API_KEY", f"{KEY}\n")
    engine = ToyEngine()
    assert "secret" not in check(engine).to_json()
    assert {request.authorization for request in engine.requests} == {f"Bearer {KEY}"}


@pytest.mark.parametrize("status", [400, 401, 500])
@pytest.mark.parametrize("wrap", [str, lambda key: {"error": key}, lambda key: "x" * 283 + key])
def test_a_key_that_the_server_echoes_is_not_shown(check, status, wrap):
    engine = ToyEngine(intercept=lambda request, _: (status, wrap(request.authorization)))
    with pytest.raises(ServerError) as caught:
        check(engine, connection={"api_key": KEY})
    assert "sk-" not in str(caught.value)


def test_a_key_that_cannot_be_a_header_is_not_shown(check):
    with pytest.raises(ValueError, match="API key") as caught:
        check(ToyEngine(), connection={"api_key": "secret\nline"})
    assert "secret" not in str(caught.value)


def test_loopback_traffic_skips_a_proxy(check, monkeypatch):
    seen = []
    with serve(lambda request: seen.append(request) or (503, "no")) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert check(ToyEngine())
    assert seen == []


@pytest.mark.parametrize("value", ["ftp://me:secret@127.0.0.1:1", "http://me:secret@127.0.0.1:port"])
def test_a_bad_proxy_variable_is_named_and_not_shown(monkeypatch, value):
    monkeypatch.setenv("https_proxy", value)
    monkeypatch.setenv("no_proxy", "")
    with serve(ToyEngine()) as url, pytest.raises(ValueError, match=r"proxy settings.*https_proxy") as caught:
        connect(url.replace("http", "https"), flush=True)
    assert "secret" not in str(caught.value)


def test_a_refused_prompt_is_named(check):
    with pytest.raises(ValueError, match=r"prompt 2: .*70000"):
        check(ToyEngine(), build={"prompts": [[5, 6], [5, 70000]]})

    def refuse(request, answer):
        return (400, "too long") if len((request.body or {}).get("input_ids", ())) > 100 else answer(request)

    with pytest.raises(ServerError, match=r"too long \(cold, sample 2, 200 input tokens\)"):
        check(ToyEngine(intercept=refuse), build={"prompts": [[5] * 9, [6] * 200]})
