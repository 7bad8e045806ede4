"""`kvcanary check` against real servers. KVCANARY_HEALTHY_RUNS repeats the healthy runs with new seeds."""

import json
import os
import subprocess
import sys

import httpx
import pytest

from engines.faults import PAGE_SIZE, corruptible_sglang
from engines.servers import llama_cpp_server

SMALL = ("--groups=2", "--prompt-tokens=16", "--max-new-tokens=8", "--timeout=600")
SEEDS = range(1, int(os.environ.get("KVCANARY_HEALTHY_RUNS", "1")) + 1)


def check(server, *arguments, key=""):
    command = [sys.executable, "-m", "kvcanary", "check", server.url, "--flush", "--json", *SMALL, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "KVCANARY_API_KEY": key}
    )


def assert_consistent(result, dialect):
    assert result.returncode == 0, result.stderr or json.loads(result.stdout)["findings"]
    report = json.loads(result.stdout)
    assert report["settings"]["dialect"] == dialect
    assert report["notes"] == []
    return report


@pytest.fixture(scope="class")
def sglang():
    with corruptible_sglang() as server_and_fault:
        yield server_and_fault


@pytest.fixture(scope="class")
def llama_cpp():
    with llama_cpp_server("--api-key", "open-sesame") as server:
        yield server


class TestSGLang:
    @pytest.mark.parametrize("seed", SEEDS)
    def test_healthy(self, sglang, seed):
        report = assert_consistent(check(sglang[0], f"--seed={seed}"), "sglang")
        assert report["settings"]["rule"].startswith(f"RadixRule(page_size={PAGE_SIZE},")

    def test_corrupt_pages(self, sglang):
        server, fault = sglang
        with fault("wrong-page"):
            result = check(server, "--scenario=prefill-hit")
        assert result.returncode == 1, result.stderr or result.stdout
        findings = json.loads(result.stdout)["findings"]
        assert {finding["scenario"] for finding in findings} == {"prefill-hit"}
        assert all(finding["token"] is not None for finding in findings)

    def test_a_scaled_temperature_is_refused(self, sglang):
        result = check(sglang[0], "--temperature=0.7")
        assert result.returncode == 2
        assert "SGLANG_RETURN_ORIGINAL_LOGPROB=1" in result.stderr

    def test_a_token_past_the_vocabulary_does_not_take_the_server_down(self, sglang, tmp_path):
        (tmp_path / "prompts.jsonl").write_text('{"input_ids": [5, 6, 7, 9999999]}')
        result = check(sglang[0], f"--prompts={tmp_path / 'prompts.jsonl'}")
        assert result.returncode == 2
        assert "9999999 is not in the model's vocabulary" in result.stderr
        assert httpx.post(f"{sglang[0].url}/flush_cache", timeout=60).status_code == 200


def test_a_quieter_server_shows_a_fault_that_bfloat16_noise_hides():
    with corruptible_sglang("--dtype=float32", "--page-size=1") as (server, fault):
        assert_consistent(check(server), "sglang")
        with fault("lost-layer"):
            assert check(server, "--scenario=prefill-hit").returncode == 1


class TestLlamaCpp:
    @pytest.mark.parametrize("seed", SEEDS)
    def test_healthy(self, llama_cpp, seed):
        assert_consistent(check(llama_cpp, f"--seed={seed}", key="open-sesame"), "llama.cpp")

    def test_a_wrong_key(self, llama_cpp):
        result = check(llama_cpp, key="open-barley")
        assert result.returncode == 2
        assert "refused the API key" in result.stderr
        assert "barley" not in result.stderr + result.stdout
