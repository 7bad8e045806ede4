"""What `kvcanary probe` takes and prints, once and with --every."""

import json
import os
import signal
import socket
import sys

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from consistency.loopback import serve
from consistency.toy_chat import ToyChat
from kvcanary.cli import _probe_run, app

PROMPT = "Règles :\n\n" + "".join(f"- rule {number}\n" for number in range(12))


@pytest.fixture
def prompt_file(tmp_path):
    (tmp_path / "system.txt").write_text(PROMPT)
    return f"--prompt-file={tmp_path / 'system.txt'}"


@pytest.fixture
def between_rounds(monkeypatch):
    """Runs one action in each pause of --every, and then stops the probe as a service manager would."""

    def between_rounds(*actions):
        waiting = [*actions, lambda: signal.raise_signal(signal.SIGTERM)]
        monkeypatch.setattr(_probe_run, "sleep", lambda seconds: waiting.pop(0)())

    return between_rounds


def invoke(engine, *arguments):
    with serve(engine) as url:
        return CliRunner().invoke(app, ["probe", url, *arguments])


def test_the_table(prompt_file):
    result = invoke(ToyChat(noise=0).hold(PROMPT, 1.0), prompt_file)
    assert result.exit_code == 1
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert any(line.startswith("1 chat 36/") and line.endswith(" 1.000 0.000 0.300 FAIL") for line in lines)
    assert lines[-2].startswith("- prompt 1: 6 of 6 answers from the cache are over 0.3 nats")
    assert lines[-1] == "INCONSISTENT: prompts: 0 passed, 1 failed, 0 undecided"


def test_without_prompts_it_says_how_little_was_tested():
    result = invoke(ToyChat())
    assert result.exit_code == 0
    assert "only the probe's own prompt was tried; --prompts" in result.stdout


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_prompt_file_is_sent_whole(tmp_path, encoding, newline):
    (tmp_path / "system.txt").write_text(PROMPT, encoding, newline=newline)
    engine = ToyChat().hold(PROMPT)
    assert invoke(engine, f"--prompt-file={tmp_path / 'system.txt'}").exit_code == 0
    assert {body["messages"][0]["content"] for body in engine.asked} == {PROMPT}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompts=absent.txt"], "absent.txt: No such file"),
        ([f"--prompt-file={os.devnull}"], "holds no prompt"),
        (["--every=0"], "--every: expected more than 0"),
        (["--every=nan"], "--every: expected more than 0"),
        (["--metrics=9100"], "--metrics: needs --every"),
        (["--every=1", "--metrics=70000"], "--metrics: expected PORT or HOST:PORT"),
        (["--noise-factor=0.5"], "--noise-factor: expected"),
        (["--min-gap=inf"], "--min-gap: expected a finite number"),
    ],
)
def test_usage_errors_come_before_any_request(arguments, message):
    engine = ToyChat()
    result = invoke(engine, *arguments)
    assert (result.exit_code, engine.requests) == (2, [])
    assert message in result.stderr


def test_a_metrics_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = invoke(ToyChat(), "--every=1", f"--metrics={taken.getsockname()[1]}")
    assert result.exit_code == 2
    assert "--metrics: cannot listen on" in result.stderr


def test_text_from_the_server_stays_text(between_rounds):
    listing = {"data": [{"id": "[/red]:smile:\x1b[2J", "owned_by": "vllm"}]}
    engine = ToyChat(intercept=lambda request, answer: answer(request) if request.body else listing)
    assert "[/red]:smile:\\x1b[2J" in invoke(engine).stdout
    between_rounds()
    log = invoke(ToyChat(intercept=lambda *_: (400, "\x1b[2J\nCONSISTENT")), "--every=1").stdout
    assert log.count("\n") == 1
    assert log.endswith("HTTP 400: \\x1b[2J CONSISTENT\n")


def test_rounds_outlast_an_outage_and_their_metrics_can_be_scraped(prompt_file, between_rounds):
    engine, pages = ToyChat(noise=0).hold(PROMPT), []
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def scrape():
        text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False, verify=False).text
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        pages.append({(s.name.removeprefix("kvcanary_probe_"), *s.labels.values()): s.value for s in samples})

    def go_down():
        scrape()
        engine.intercept = lambda *_: (503, "restarting")

    def come_back_poisoned():
        engine.hold(PROMPT, 1.0).intercept = None

    def heal():
        scrape()
        engine.hold(PROMPT)

    between_rounds(go_down, come_back_poisoned, heal)
    result = invoke(engine, prompt_file, "--every=60", f"--metrics={port}")
    endings = [line.split()[1] for line in result.stdout.splitlines() if not line.startswith("-")]
    assert endings == ["CONSISTENT:", "ERROR:", "INCONSISTENT:", "CONSISTENT:"]
    assert result.exit_code == 1
    results = ("consistent", "inconsistent", "inconclusive", "error")
    assert [[page["rounds_total", name] for name in results] for page in pages] == [
        [1, 0, 0, 0],
        [1, 1, 0, 1],
    ]
    assert [pages[1]["last_result", name] for name in results] == [0, 1, 0, 0]
    assert (pages[1]["gap_nats", "1"], pages[1]["bound_nats", "1"]) == pytest.approx((1.0, 0.3))


def test_each_round_is_a_line_of_json(prompt_file, between_rounds):
    between_rounds(lambda: None)
    result = invoke(ToyChat().hold(PROMPT), prompt_file, "--every=60", "--json")
    assert [json.loads(line)["verdict"] for line in result.stdout.splitlines()] == ["consistent"] * 2
    assert result.exit_code == 0


def test_ctrl_c_in_a_round_is_inconclusive(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(_probe_run, "probe_prompt", interrupt)
    assert [invoke(ToyChat(), *flags).exit_code for flags in ([], ["--every=60"])] == [3, 3]


def test_rounds_end_when_their_reader_has_gone(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    monkeypatch.setattr(_probe_run, "sleep", lambda seconds: pytest.fail("it went on"))
    with serve(ToyChat()) as url, open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert app(["probe", url, "--every=60"], standalone_mode=False) == 0
