"""From one `vllm serve` to another on loopback, through vLLM's NixlConnector. The test is their proxy."""

import contextlib
import importlib.util
import json
import socket
import sys
import time

import httpx
import pytest
import torch

from engines.servers import serve
from promises import LONGER, NEW, PAGE, prompt
from vllm_engine.environment import ON_GPU, OPTIONS
from vllm_engine.test_server import flag

pytestmark = pytest.mark.skipif(importlib.util.find_spec("nixl") is None, reason="needs nixl")

PAGES = -(-len(LONGER) // PAGE)


class Peer:
    def __init__(self, server, log):
        self.server, self._log = server, log
        self._client = httpx.Client(base_url=server.url, timeout=300, trust_env=False)

    def complete(self, tokens, count, params=None):
        body = {"prompt": tokens, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        return self.post("/v1/completions", body | {"kv_transfer_params": params}).json()

    def post(self, path, body=None):
        return self._client.post(path, json=body).raise_for_status()

    def events(self, kind):
        return [each for each in map(json.loads, self._log.read_text().splitlines()) if each["event"] == kind]

    def wait_for_unverified(self, count):
        deadline = time.monotonic() + 60
        while True:
            lines = self._client.get("/metrics").text.splitlines()
            found = [
                float(line.split()[-1])
                for line in lines
                if line.startswith("kvcanary_pages_unverified_total")
            ]
            if found == [count]:
                return
            assert time.monotonic() < deadline, found
            time.sleep(0.5)


@contextlib.contextmanager
def start(model, folder, mode, role, ranks=1):
    if ON_GPU and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    connector = {
        "kv_connector": "NixlConnector",
        "kv_role": role,
        "kv_buffer_device": "cuda" if ON_GPU else "cpu",
    }
    options = OPTIONS | {
        "dtype": "float32",
        "block_size": PAGE,
        "max_model_len": 256,
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 2**23,
        "tensor_parallel_size": ranks,
        "kv_transfer_config": connector,
        "worker_extension_cls": "vllm_engine.extension.Damage",
    }
    environment = {
        "KVCANARY": mode,
        "KVCANARY_LOG": str(log := folder / f"{port}.jsonl"),
        "UCX_NET_DEVICES": "lo",
        "UCX_TLS": "tcp,self,cuda_copy" if ON_GPU else "tcp,self",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port),
        "VLLM_SERVER_DEV_MODE": "1",
    }
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    with serve([*command, *(flag(*each) for each in options.items())], environment, "/health") as server:
        yield Peer(server, log)
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def servers(models, tmp_path_factory):
    """By mode, role and ranks. Each starts when it is first asked for."""
    folder, started = tmp_path_factory.mktemp("events"), {}
    with contextlib.ExitStack() as stack:

        def server(*key):
            if key not in started:
                started[key] = stack.enter_context(start(models["llama"], folder, *key))
            return started[key]

        yield server


def hand_over(prefill, decode, tokens, *, damaged=False, change=None):
    for each in (prefill, decode):
        each.post("/reset_prefix_cache")
    params = prefill.complete(tokens, 1, {"do_remote_decode": True})["kv_transfer_params"]
    if damaged:
        # The blocks that wait to be read: their request has been audited, and has left.
        prefill.post(
            "/collective_rpc",
            {"method": "negate_on_last_rank", "args": [str(params["remote_block_ids"][0][2])]},
        )
    return decode.complete(tokens, NEW, params | (change or {}))["choices"][0]["text"]


@pytest.fixture(scope="module")
def right(servers):
    prefill, decode = servers("off", "kv_producer"), servers("off", "kv_consumer")
    text = decode.complete(LONGER, NEW)["choices"][0]["text"]
    assert hand_over(prefill, decode, LONGER) == text != hand_over(prefill, decode, LONGER, damaged=True)
    return text


def test_damage_between_the_servers_is_healed(servers, right):
    prefill, decode = servers("heal", "kv_producer"), servers("heal", "kv_consumer")
    assert hand_over(prefill, decode, LONGER) == right
    assert decode.events("damage") == []
    assert hand_over(prefill, decode, LONGER, damaged=True) == right
    assert [(each["position"], each["origin"]) for each in decode.events("damage")] == [
        (2 * PAGE, "transferred")
    ]
    assert len(decode.events("healed")) == 1
    assert decode.complete(LONGER, NEW)["choices"][0]["text"] == right
    # Only the last of these brings no manifest that can be read.
    hand_over(prefill, decode, prompt(PAGE, 5))
    assert hand_over(prefill, decode, LONGER, change={"kvcanary": {"a": [None]}}) == right
    decode.wait_for_unverified(PAGES)
    assert decode.events("switched_off") == prefill.events("switched_off") == []


def test_either_server_may_be_without_kvcanary(servers, right):
    assert hand_over(servers("heal", "kv_producer"), servers("off", "kv_consumer"), LONGER) == right
    decode = servers("raise", "kv_consumer")
    assert hand_over(servers("off", "kv_producer"), decode, LONGER) == right
    decode.wait_for_unverified(PAGES)


def test_each_rank_checks_its_heads_and_another_split_is_unverified(servers, right):
    decode = servers("heal", "kv_consumer", 2)
    assert hand_over(servers("heal", "kv_producer"), decode, LONGER) == right
    prefill = servers("heal", "kv_producer", 2)
    assert hand_over(prefill, decode, LONGER) == right
    assert hand_over(prefill, servers("off", "kv_consumer"), LONGER, damaged=True) != right
    assert hand_over(prefill, decode, LONGER, damaged=True) == right
    assert [each["rank"] for each in decode.events("damage")] == [1]
    decode.wait_for_unverified(PAGES)
