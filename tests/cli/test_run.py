"""`kvcanary run` around small commands. test_run_serve.py has a real server."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

import kvcanary.cli
from kvcanary.cli import app

CLI = Path(kvcanary.cli.__file__).parent
# What `kvcanary run` becomes. It starts at once, where the command line must import torch.
WATCH = [sys.executable, "-I", "-S", str(CLI / "_watch.py")]
WAIT_FOR_SIGNALS = """
import os, signal
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1}
assert not signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print(os.getpid(), flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGTERM:
    print("got", int(number), flush=True)
raise SystemExit(5)
"""


def finish(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, **options)


def test_the_command_gets_the_switch_its_arguments_and_the_users_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = 7")
    code = (
        "import json, os, sitecustomize, sys; names = 'KVCANARY', 'KVCANARY_LOG';"
        "print(json.dumps([*map(os.getenv, names), sitecustomize.mine, 'torch' in sys.modules, input(),"
        "sys.argv[1:]]));"
        "sys.exit(3)"
    )
    result = finish(
        [sys.executable, "-m", "kvcanary", "run", "--", sys.executable, "-c", code, "--mode", "a b", "--"],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "KVCANARY": "off", "KVCANARY_LOG": "log"},
        cwd=tmp_path,
        input="typed",
    )
    assert json.loads(result.stdout) == [
        "heal",
        str(tmp_path / "log"),
        7,
        False,
        "typed",
        ["--mode", "a b", "--"],
    ]
    assert result.returncode == 3
    assert "the command ran UNGUARDED" in result.stderr


def test_a_command_that_starts_a_guard_gets_no_warning():
    code = "from kvcanary.engine._events import Events; Events('x', None).started('heal', [0], [], 0, 1)"
    result = finish([*WATCH, sys.executable, "-c", code])
    assert (result.returncode, result.stderr) == (0, "")


def test_a_command_that_goes_on_with_no_guard_is_warned_of_while_it_runs():
    code = f"import runpy; runpy.run_path({WATCH[-1]!r})['watch'](['cat'], patience=0.1)"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as watcher:
        assert b"If the command is serving by now, it is UNGUARDED" in watcher.stderr.readline()
        assert watcher.poll() is None
        watcher.communicate()


@pytest.mark.parametrize("module", ["vllm", "transformers.generation.continuous_batching.continuous_api"])
def test_a_python_without_kvcanary_says_so_and_goes_on(tmp_path, module):
    package = tmp_path.joinpath(*module.split("."))
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("loaded = True")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    result = finish(
        [python, "-c", f"import {module} as engine; print(engine.loaded)"],
        env={"PYTHONPATH": f"{CLI / '_startup'}:{tmp_path}"},
    )
    assert result.stdout == "True\n"
    assert f"{module.split('.')[0]} is UNGUARDED in {python}, which cannot import kvcanary" in result.stderr


def test_signals_reach_the_command():
    with subprocess.Popen(
        [*WATCH, sys.executable, "-c", WAIT_FOR_SIGNALS], stdout=subprocess.PIPE
    ) as watcher:
        watcher.stdout.readline()
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
            watcher.send_signal(number)
            assert watcher.stdout.readline() == b"got %d\n" % number
        watcher.terminate()
        assert watcher.wait(30) == 5


def test_ctrl_c_arrives_once():
    keyboard, terminal = pty.openpty()
    take_terminal = "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY);"
    take_terminal += "os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", take_terminal, *WATCH, sys.executable, "-c", WAIT_FOR_SIGNALS]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, start_new_session=True) as watcher:
        watcher.stdout.readline()
        # While it is stopped, so that a second signal could not merge with the first.
        watcher.send_signal(signal.SIGSTOP)
        os.write(keyboard, b"\x03")
        assert watcher.stdout.readline() == b"got 2\n"
        watcher.send_signal(signal.SIGCONT)
        time.sleep(0.2)
        watcher.terminate()
        assert watcher.stdout.read() == b""
    os.close(keyboard)
    os.close(terminal)


def test_the_command_does_not_outlive_a_kill(tmp_path):
    command, environment = (
        [*WATCH, sys.executable, "-c", WAIT_FOR_SIGNALS],
        os.environ | {"TMPDIR": str(tmp_path)},
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as watcher:
        watcher.stdout.readline()
        watcher.kill()
        assert watcher.communicate(timeout=30)[0] == b""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_death_by_signal_is_passed_back(number):
    code = f"import signal; {number} == 9 or signal.signal({number}, signal.SIG_DFL); signal.raise_signal({number})"
    assert finish([*WATCH, sys.executable, "-c", code]).returncode == -number


def test_a_command_that_cannot_run(tmp_path):
    for path, status, cause in (
        (tmp_path / "none", 127, "No such file"),
        (tmp_path, 126, "Permission denied"),
    ):
        result = finish([*WATCH, path])
        assert result.returncode == status
        assert result.stderr.startswith(f"kvcanary run: cannot run {str(path)!r}: {cause}")


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        ([], {}, "expected a command"),
        (["--mode", "off", "--", "true"], {}, "--mode: expected heal, fail, log or raise, got 'off'"),
        (["true"], {"KVCANARY_SCRUB_PERIOD": "0"}, "KVCANARY_SCRUB_PERIOD: expected 1 to"),
        (["true"], {"KVCANARY_LOG": "/"}, "KVCANARY_LOG: cannot append to '/'"),
    ],
)
def test_bad_input_exits_2(monkeypatch, arguments, environment, message):
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the command was started"))
    result = CliRunner().invoke(app, ["run", *arguments], env=environment)
    assert result.exit_code == 2
    assert message in result.stderr
