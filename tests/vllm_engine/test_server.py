"""`KVCANARY=... vllm serve` with a real model, as its clients see it."""

import json
import os
import sys
import time

import httpx
import pytest

from engines.servers import ServerDidNotStart, engines_folder, serve
from vllm_engine.environment import ON_GPU, OPTIONS

pytestmark = pytest.mark.skipif(
    "KVCANARY_ENGINES_DIR" not in os.environ, reason="needs the model of ci/engines"
)

FACTS = (
    "Remember these facts. The door code is 7291. The cat is called Biscuit. The meeting is on Tuesday at noon. "
    "The car is parked on level four. The spare key is under the blue flower pot by the gate."
)
QUESTION = [{"role": "system", "content": FACTS}, {"role": "user", "content": "What is the cat called?"}]


def flag(name, value):
    text = "" if value is True else f"={value if isinstance(value, str) else json.dumps(value)}"
    return f"--{name.replace('_', '-')}{text}"


def vllm_serve(*more_flags, **environment):
    flags = [flag(name, value) for name, value in OPTIONS.items()]
    command = [
        *(
            sys.executable,
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            str(engines_folder() / "model"),
            *flags,
        ),
        *("--dtype=float32", "--block-size=32", "--max-model-len=256", "--max-num-seqs=4"),
        *("--kv-cache-memory-bytes=67108864", "--worker-extension-cls=vllm_engine.extension.Damage"),
        *more_flags,
    ]
    return serve(
        command,
        {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1", **environment},
        "/health",
    )


def ask(server, *, stream):
    """The text, or the error's status."""
    body = {"messages": QUESTION, "temperature": 0, "max_tokens": 10, "stream": stream}
    reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=300, trust_env=False)
    if not stream:
        return reply.json()["choices"][0]["message"]["content"] if reply.is_success else reply.status_code
    chunks = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
    if "error" in chunks[-1]:
        return chunks[-1]["error"]["code"]
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def ask_after_damage(server, *, stream):
    httpx.post(
        f"{server.url}/collective_rpc", json={"method": "shuffle_values"}, trust_env=False
    ).raise_for_status()
    return ask(server, stream=stream)


@pytest.fixture(scope="module")
def right():
    with vllm_serve() as server:
        answer = ask(server, stream=False)
        assert "Biscuit" in answer
        assert "Biscuit" not in ask_after_damage(server, stream=True)
        assert "kvcanary" not in server.log().replace(str(engines_folder()), "")
    return answer


def test_it_heals(right, tmp_path):
    with vllm_serve(KVCANARY="heal", KVCANARY_LOG=str(tmp_path / "events.jsonl")) as server:
        assert server.log().count("the KV cache of layers 0-29") == 1
        assert ask(server, stream=True) == right
        assert "corrupt" not in server.log()
        assert [ask_after_damage(server, stream=stream) for stream in (False, True)] == [right, right]
        assert server.log().count("healing request 'chatcmpl-") == 2
    events = [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    assert [event["event"] for event in events if event["event"] != "damage"] == [
        "started",
        "healed",
        "healed",
    ]


def check_health_after_damage_to_a_weight(server):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        assert client.get("/health").status_code == 200
        client.post("/collective_rpc", json={"method": "spoil_a_weight_later"}).raise_for_status()
        assert ask(server, stream=False) == 500
        deadline = time.monotonic() + 30
        while client.get("/health").status_code != 503:
            assert time.monotonic() < deadline
            time.sleep(0.2)
    assert "corrupt weights: on rank 0, 'model.norm.weight'" in server.log()


def test_it_fails_the_request_and_stays_up_until_a_weight_is_damaged(right):
    with vllm_serve(KVCANARY="fail", KVCANARY_SCRUB_PERIOD="4") as server:
        for stream in (False, True):
            assert ask(server, stream=stream) == right
            assert ask_after_damage(server, stream=stream) == 500
        if not ON_GPU:
            check_health_after_damage_to_a_weight(server)


def test_a_wrong_value_stops_the_server():
    with (
        pytest.raises(ServerDidNotStart, match="expected heal, fail, log, raise or off, got 'on'"),
        vllm_serve(KVCANARY="on"),
    ):
        pass
