"""From one `vllm serve` to another on loopback, through vLLM's NixlConnector. The test is their proxy."""

import contextlib
import functools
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
        assert "a fault in kvcanary" not in server.log()


@pytest.fixture
def server(models, tmp_path):
    return functools.partial(start, models["llama"], tmp_path)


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


def right_unless_damaged(prefill, decode):
    """`decode` has no kvcanary."""
    right = decode.complete(LONGER, NEW)["choices"][0]["text"]
    assert hand_over(prefill, decode, LONGER) == right != hand_over(prefill, decode, LONGER, damaged=True)
    return right


def test_damage_between_the_servers_is_healed_and_either_may_be_without_kvcanary(server):
    with server("heal", "kv_producer") as prefill:
        with server("off", "kv_consumer") as unguarded:
            right = right_unless_damaged(prefill, unguarded)
        with server("heal", "kv_consumer") as decode:
            assert hand_over(prefill, decode, LONGER) == right
            hand_over(prefill, decode, prompt(PAGE, 5))  # ends with its page
            assert decode.events("damage") == []
            assert hand_over(prefill, decode, LONGER, damaged=True) == right
            assert decode.complete(LONGER, NEW)["choices"][0]["text"] == right
            assert hand_over(prefill, decode, LONGER, change={"kvcanary": {"a": [None]}}) == right
            decode.wait_for_unverified(PAGES)
            with server("off", "kv_producer") as unguarded:
                assert hand_over(unguarded, decode, LONGER) == right
            decode.wait_for_unverified(2 * PAGES)
    (event,) = decode.events("damage")
    assert (event["position"], event["origin"], len(decode.events("healed"))) == (2 * PAGE, "transferred", 1)


def test_each_rank_checks_its_heads_however_the_other_server_splits_them(server):
    def blamed_ranks(prefill, decode):
        before = len(decode.events("damage"))
        assert hand_over(prefill, decode, LONGER) == right
        assert len(decode.events("damage")) == before
        assert hand_over(prefill, decode, LONGER, damaged=True) == right
        decode.wait_for_unverified(0)
        return [each["rank"] for each in decode.events("damage")[before:]]

    with server("heal", "kv_producer", 2) as prefill:
        with server("off", "kv_consumer") as unguarded:
            right = right_unless_damaged(prefill, unguarded)
        with server("heal", "kv_consumer") as one_rank:
            assert blamed_ranks(prefill, one_rank) == [0]
        with server("heal", "kv_consumer", 2) as decode:
            assert blamed_ranks(prefill, decode) == [1]
            with server("heal", "kv_producer") as one_rank:
                assert blamed_ranks(one_rank, decode) == [0, 1]
