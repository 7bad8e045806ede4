"""`launch_server` and `Engine` with a real model, as their clients see them, beside SGLang's own canary."""

import contextlib
import json
import os
import subprocess
import sys
import time

import httpx
import pytest

from engines.plugins.inject import FAULTS, WEIGHTS
from engines.servers import ServerDidNotStart, engines_folder, sglang_server

pytestmark = pytest.mark.skipif(
    "KVCANARY_ENGINES_DIR" not in os.environ, reason="needs the model of ci/engines"
)

FACTS = "Remember these facts. The door code is 7291. The cat is called Biscuit. The meeting is on Tuesday at noon."
OTHER_FACTS = (
    "Keep this secret. The cat is called Marmalade, the dog is called Rex, and the safe is in the hall, "
    "behind the big clock."
)


class Client:
    def __init__(self, server, switch):
        self.server, self.switch = server, switch

    def ask(self, facts=FACTS, *, stream=False, tokens=10):
        """The text, or the error's status."""
        messages = [
            {"role": "system", "content": facts},
            {"role": "user", "content": "What is the cat called?"},
        ]
        body = {
            "model": "model",
            "messages": messages,
            "temperature": 0,
            "max_tokens": tokens,
            "stream": stream,
        }
        reply = httpx.post(f"{self.server.url}/v1/chat/completions", json=body, timeout=600, trust_env=False)
        if not reply.is_success:
            return reply.status_code
        if not stream:
            return reply.json()["choices"][0]["message"]["content"]
        chunks = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
        if "error" in chunks[-1]:
            return chunks[-1]["error"]["code"]
        return "".join(
            choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"]
        )

    def ask_after(self, fault, alarm, **options):
        """From an empty cache. Returns the answer, and whether the log or the events have gained the alarm."""
        httpx.post(
            f"{self.server.url}/flush_cache?timeout=60", timeout=90, trust_env=False
        ).raise_for_status()
        for facts in (OTHER_FACTS, FACTS):
            self.ask(facts, tokens=1)
        before = self.told().count(alarm)
        self.switch.write_text(fault)
        answer = self.ask(**options)
        assert not self.switch.exists()
        return answer, self.told().count(alarm) > before

    def told(self):
        """The log alone may leave a finding out, since it takes only so many lines a second."""
        return self.server.log() + "".join(path.read_text() for path in self.switch.parent.glob("*.jsonl"))


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    @contextlib.contextmanager
    def serve(*flags, plugins=(), **variables):
        switch = tmp_path_factory.mktemp("server") / "fault"
        variables |= {"INJECT_FILE": str(switch), "KVCANARY_LOG": str(switch.with_name("events.jsonl"))}
        with sglang_server(
            "--dtype=float32", "--sleep-on-idle", *flags, env=variables, plugins=["inject", *plugins]
        ) as server:
            yield Client(server, switch)

    return serve


def timed(client):
    """The answer, and the least seconds of three, from a warm cache."""
    answer, seconds = client.ask(), []
    for _ in range(3):
        start = time.perf_counter()
        assert client.ask() == answer
        seconds.append(time.perf_counter() - start)
    print(f"\n{min(seconds):.2f} s: {answer!r}")
    return answer


def outcomes(client, alarm):
    found = {fault: client.ask_after(fault, alarm, stream=bool(nth % 2)) for nth, fault in enumerate(FAULTS)}
    print(*(f"{fault}: reported {seen}, {answer!r}" for fault, (answer, seen) in found.items()), sep="\n")
    return found


@pytest.fixture(scope="module")
def unguarded(serve):
    with serve() as client:
        right, wrong = timed(client), outcomes(client, "kvcanary]")
    assert "Biscuit" in right
    assert all(answer != right and not seen for answer, seen in wrong.values())
    return right, {fault: answer for fault, (answer, _) in wrong.items()}


def test_every_fault_is_healed(serve, unguarded):
    with serve(KVCANARY="heal") as client:
        assert client.server.log().count("the KV cache of layers 0-29") == 1
        assert timed(client) == unguarded[0]
        assert "corrupt KV" not in client.server.log()
        assert outcomes(client, '"damage"') == dict.fromkeys(FAULTS, (unguarded[0], True))
        assert "corrupt KV cache" in client.server.log()
        assert '"logits"' not in client.told()


def test_sglangs_own_canary_sees_two_faults_and_changes_no_answer(serve, unguarded):
    with serve("--kv-canary=log", "--kv-canary-real-data=all", plugins=["cpu_canary"]) as client:
        assert timed(client) == unguarded[0]
        found = outcomes(client, "kv_canary violation")
    seen = ("overwritten pages", "another user's prefix")
    assert found == {fault: (answer, fault in seen) for fault, answer in unguarded[1].items()}


def test_the_mode_fail_ends_the_request_and_the_server_stays_up(serve, unguarded):
    with serve(KVCANARY="fail") as client:
        for stream in (False, True):
            assert client.ask_after("overwritten pages", "failing request", stream=stream) == (500, True)
            assert client.ask(stream=stream) == unguarded[0]


def test_damaged_weights_fail_the_health_check(serve):
    """The check's own request finds them."""
    with serve(KVCANARY="heal", KVCANARY_SCRUB_PERIOD="1") as client:

        def statuses():
            paths = ("health", "health_generate", "ready")
            urls = (f"{client.server.url}/{path}" for path in paths)
            return [httpx.get(url, timeout=60, trust_env=False).status_code for url in urls]

        assert client.ask_after("overwritten pages", "healing request")[1]
        assert statuses() == [200] * 3
        client.switch.write_text(WEIGHTS)
        assert statuses() == [503] * 3
        assert (client.ask(), client.ask(stream=True)) == (500, 500)
        assert client.server.log().count("corrupt weights: on rank 0, 'model.norm.weight'") == 1


def test_both_switches_stop_the_server(serve):
    with (
        pytest.raises(ServerDidNotStart, match="Drop KVCANARY_SGLANG"),
        serve(KVCANARY="heal", KVCANARY_SGLANG="1"),
    ):
        pass


OFFLINE = """
import json, pathlib, sys
import sglang
from engines.plugins import inject
from sglang_engine.environment import OPTIONS

inject.register()
if __name__ == "__main__":
    engine = sglang.Engine(model_path=sys.argv[1], max_total_tokens=1024, dtype="float32", **OPTIONS)
    ask = lambda: engine.generate(sys.argv[2], {"temperature": 0, "max_new_tokens": 4})["text"]
    right = ask()
    pathlib.Path(sys.argv[3]).write_text("overwritten pages")
    print("same:", ask() == right)
    engine.shutdown()
"""


def test_the_offline_engine_heals(tmp_path):
    (script := tmp_path / "offline.py").write_text(OFFLINE)
    variables = {
        "KVCANARY": "heal",
        "INJECT_FILE": str(tmp_path / "fault"),
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path}/rendezvous",
    }
    command = [
        sys.executable,
        script,
        engines_folder() / "model",
        f"{FACTS} The cat is called",
        variables["INJECT_FILE"],
    ]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    assert "same: True" in done.stdout, done.stderr
    assert "healing request" in done.stderr
