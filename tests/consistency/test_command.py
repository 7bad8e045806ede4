"""`kvcanary check`."""

import dataclasses
import inspect
import json
import os
import pty
import signal
import subprocess
import sys
import threading

import pytest
from typer.testing import CliRunner

from consistency.loopback import serve
from consistency.toy_engine import ToyEngine
from kvcanary import consistency
from kvcanary.cli import app
from kvcanary.cli._check import check as command
from kvcanary.consistency._plot import draw

SMALL = ["--groups=2", "--prompt-tokens=16", "--max-new-tokens=8"]


def invoke(engine, *arguments):
    with serve(engine) as url:
        return CliRunner().invoke(app, ["check", url, *SMALL, *map(str, arguments)])


def faulty(**settings):
    return ToyEngine(error=lambda cached, index: 3.0 if cached and index == 5 else 0, **settings)


def test_consistent():
    result = invoke(ToyEngine(), "--flush")
    assert result.exit_code == 0, result.output
    rows = {row[0]: row[1:] for row in map(str.split, result.stdout.splitlines()) if row}
    assert [rows["cold"][0], rows["cold"][-1]] == ["0/8", "floor"]
    assert [*rows["prefill-hit"][:2], rows["prefill-hit"][-1]] == ["8/8", "64", "ok"]
    assert rows["CONSISTENT:"][0] == "288"
    assert "not what its cache held before; `kvcanary probe`" in " ".join(rows["tested:"])


def test_inconsistent():
    result = invoke(faulty(), "--flush")
    assert result.exit_code == 1
    assert "FAIL" in result.stdout
    assert "- prefill-hit, sample " in result.stdout
    assert ", token 5: " in result.stdout


def test_inconclusive():
    result = invoke(ToyEngine(caching=False), "--flush")
    assert result.exit_code == 3
    assert "no cache hit took place" in result.stdout


def test_json_holds_the_options_and_every_token():
    flags = ["--scenario=decode-hit", "--turns=3", "--rule=mamba", "--mamba-track-interval=4", "--interleave"]
    result = invoke(ToyEngine(), "--flush", "--json", "--max-kl=0.5", "--batch-size=1", *flags)
    report = json.loads(result.stdout)
    assert report["format_version"] == 1
    assert "kvcanary probe" in report["tested"]
    assert report["settings"]["rule"] == "MambaRule(chunk_size=64, track_interval=4)"
    assert report["settings"]["options"]["interleave"] is True
    assert report["settings"]["limits"]["max_kl"] == 0.5
    assert [(s["name"], s["gaps"]["tokens"]) for s in report["scenarios"]] == [
        ("cold", 96),
        ("decode-hit", 96),
    ]
    assert list(report["scenarios"][1]["turns"][2]["replay_logprobs"]) == list("01234567")


def test_prompts_come_from_the_file(tmp_path):
    (tmp_path / "p.jsonl").write_text(json.dumps({"input_ids": list(range(50, 80))}), encoding="utf-16")
    result = invoke(ToyEngine(), "--flush", "--json", "--prompts", tmp_path / "p.jsonl")
    assert result.exit_code == 0
    assert json.loads(result.stdout)["scenarios"][0]["turns"][0]["input_ids"] == list(range(50, 80))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--flush", "--prompts=absent.txt"], "absent.txt: No such file"),
        (["--flush", "--plot=absent/gaps.png"], "cannot write"),
        (["--flush", "--plot=gaps.txt"], "ends in .png"),
        (["--flush", "--max-kl=nan"], "max_kl: expected a finite number"),
        (["--flush", "--timeout=0"], "timeout: expected"),
        (["--flush", "--dialect=other"], "other"),
    ],
)
def test_usage_errors_come_before_any_request(arguments, message):
    engine = ToyEngine()
    result = invoke(engine, *arguments)
    assert (result.exit_code, engine.requests) == (2, [])
    assert message in result.output


def test_only_a_server_that_is_flushed_needs_consent():
    assert invoke(ToyEngine("llama.cpp")).exit_code == 0
    engine = ToyEngine()
    result = invoke(engine)
    assert (result.exit_code, engine.events) == (2, [])
    assert "`kvcanary probe` does neither. Pass --flush" in result.stderr


@pytest.mark.parametrize(("given", "tokens"), [([], 8), (["--max-new-tokens=32"], 32)])
def test_quick_sets_the_sizes_that_were_not_given(given, tokens):
    with serve(ToyEngine()) as url:
        result = CliRunner().invoke(app, ["check", url, "--flush", "--json", "--quick", *given])
    assert result.exit_code == 0, result.output
    turns = json.loads(result.stdout)["scenarios"][0]["turns"]
    assert (len(turns), len(turns[0]["input_ids"]), len(turns[0]["output_ids"])) == (8, 24, tokens)


@pytest.mark.parametrize(
    ("make", "flags", "status"), [(ToyEngine, [], 0), (ToyEngine, ["--json"], 0), (faulty, [], 1)]
)
def test_a_reader_that_has_gone_does_not_change_the_status(monkeypatch, make, flags, status):
    reader, writer = os.pipe()
    os.close(reader)
    with serve(make()) as url, open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert app(["check", url, "--flush", *SMALL, *flags], standalone_mode=False) == status


def test_there_is_no_default_url():
    assert CliRunner().invoke(app, ["check", "--flush"]).exit_code == 2


def test_a_missing_plot_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "kvcanary.consistency._plot")
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    result = invoke(ToyEngine(), "--flush", "--plot", tmp_path / "gaps.png")
    assert result.exit_code == 2
    assert "`plot` extra" in result.output


def test_an_internal_error_does_not_accuse_the_server(monkeypatch):
    monkeypatch.setattr(consistency, "run", lambda *args, **kwargs: 1 / 0)
    result = invoke(ToyEngine(), "--flush")
    assert result.exit_code == 2
    assert "internal error: ZeroDivisionError" in result.output


@pytest.mark.parametrize(("make", "status"), [(ToyEngine, 2), (faulty, 1)])
def test_a_server_that_dies_midway(make, status):
    def intercept(request, answer):
        return (500, "crashed") if engine.events.count("replay") >= 9 else answer(request)

    engine = make(intercept=intercept)
    result = invoke(engine, "--flush")
    assert result.exit_code == status
    assert "crashed" in result.stderr
    assert "- the check did not finish: " in result.stdout
    assert "prefill-hit" in result.stdout


def test_text_from_the_server_stays_text():
    listing = {"data": [{"id": "[/red]:smile:\x1b[2J", "owned_by": "sglang"}]}
    engine = ToyEngine(intercept=lambda r, answer: listing if r.path == "/v1/models" else answer(r))
    assert "[/red]:smile:\\x1b[2J" in invoke(engine, "--flush").stdout
    assert "HTTP 400: \\x1b[2J" in invoke(ToyEngine(intercept=lambda *_: (400, "\x1b[2J")), "--flush").output


def test_plot(check, tmp_path):
    assert invoke(faulty(), "--flush", "--plot", tmp_path / "gaps.png").exit_code == 1
    assert (tmp_path / "gaps.png").read_bytes().startswith(b"\x89PNG")
    report = check(faulty())
    panels = draw("title", report.scenarios, report.bounds, report.floor).axes
    dots = [[len(dots.get_offsets()) for dots in panel.collections] for panel in panels[:2]]
    assert dots == [[64, 0, 0], [0, 56, 8]]


@pytest.mark.parametrize(("answer", "agreed"), [("Yes\n", True), ("\n", False), ("no\n", False)])
def test_the_question_on_a_terminal(monkeypatch, answer, agreed):
    from kvcanary.cli._check_run import ask_to_flush

    controller, terminal = pty.openpty()
    with open(controller, "wb", buffering=0) as keyboard, open(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        keyboard.write(answer.encode())
        if agreed:
            assert ask_to_flush("http://127.0.0.1:1") is True
        else:
            with pytest.raises(ValueError, match="nothing was flushed"):
                ask_to_flush("http://127.0.0.1:1")


def test_ctrl_c_prints_what_was_measured_without_waiting_for_the_server():
    stuck, released = threading.Event(), threading.Event()

    def intercept(request, answer):
        if "seed" in engine.events:
            stuck.set()
            released.wait(120)
        return answer(request)

    engine = ToyEngine(intercept=intercept)
    # A shell that runs the tests in the background makes its children ignore SIGINT.
    program = "import signal, kvcanary.cli as c; signal.signal(2, signal.default_int_handler); c.main()"
    with serve(engine) as url:
        arguments = [sys.executable, "-c", program, "check", url, "--flush", *SMALL]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert stuck.wait(60)
                os.kill(process.pid, signal.SIGINT)
                output = process.communicate(timeout=30)[0]
            finally:
                released.set()
    assert process.returncode == 3
    assert "the check did not finish: interrupted" in output
    assert "INCONCLUSIVE: 64 tokens compared" in output


def test_the_command_line_alone_imports_nothing_heavy_for_the_check():
    program = "import sys, kvcanary.cli; print([m for m in ('httpx', 'matplotlib') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_the_command_has_the_defaults_of_the_library():
    library = {**dataclasses.asdict(consistency.Options()), **dataclasses.asdict(consistency.Limits())}
    library |= consistency.build_scenarios.__kwdefaults__
    library |= {name: consistency.connect.__kwdefaults__[name] for name in ("timeout", "retries")}
    parameters = inspect.signature(command).parameters
    assert {name: parameters[name].default for name in library} == library
