"""Both engines start and continue a text sensibly, which also proves the GGUF conversion."""

import httpx
import psutil

from engines.servers import llama_cpp_server, sglang_server

PROMPT = "The capital of France is"


def listening_addresses(server):
    parent = psutil.Process(server.process.pid)
    sockets = [c for process in (parent, *parent.children(recursive=True)) for c in process.net_connections()]
    return {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN}


def test_sglang_serves_with_its_own_canary_on():
    with sglang_server("--kv-canary", "log", plugins=["cpu_canary"]) as server:
        body = {"text": PROMPT, "sampling_params": {"temperature": 0, "max_new_tokens": 3}}
        reply = httpx.post(f"{server.url}/generate", json=body, timeout=300)
        assert "Paris" in reply.json()["text"], server.log()
        assert listening_addresses(server) == {"127.0.0.1"}


def test_llama_cpp_serves():
    with llama_cpp_server() as server:
        body = {"prompt": PROMPT, "temperature": 0, "n_predict": 3}
        assert "Paris" in httpx.post(f"{server.url}/completion", json=body, timeout=300).json()["content"]
        assert listening_addresses(server) == {"127.0.0.1"}
