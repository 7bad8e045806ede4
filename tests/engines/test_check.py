"""`kvcanary check` against real SGLang and llama.cpp servers."""

import json

import httpx
import pytest

from engines.checking import SEEDS, assert_consistent, check
from engines.faults import PAGE_SIZE, corruptible_sglang
from engines.servers import engines_folder, llama_cpp_server, sglang_server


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

    def test_a_batch_as_one_request(self, sglang):
        assert_consistent(check(sglang[0], "--batched", "--scenario=decode-hit"), "sglang")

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


def test_sglang_with_a_second_key_for_the_flush():
    flags = ("--dtype=float32", "--sleep-on-idle", "--api-key=open-sesame", "--admin-api-key=open-barley")
    with sglang_server(*flags) as server:
        result = check(server, key="open-sesame")
        assert result.returncode == 2
        assert "KVCANARY_ADMIN_API_KEY" in result.stderr
        result = check(server, "--scenario=prefill-hit", key="open-sesame", admin_key="open-barley")
    assert_consistent(result, "sglang")


def test_a_quieter_server_shows_a_fault_that_bfloat16_noise_hides():
    with corruptible_sglang("--dtype=float32", "--page-size=1") as (server, fault):
        assert_consistent(check(server), "sglang")
        with fault("lost-layer"):
            assert check(server, "--scenario=prefill-hit").returncode == 1


class TestLlamaCpp:
    @pytest.mark.parametrize("seed", SEEDS)
    def test_healthy(self, llama_cpp, seed):
        assert_consistent(check(llama_cpp, f"--seed={seed}", key="open-sesame", flush=False), "llama.cpp")

    def test_a_wrong_key(self, llama_cpp):
        result = check(llama_cpp, key="open-barley")
        assert result.returncode == 2
        assert "refused the API key" in result.stderr
        assert "barley" not in result.stderr + result.stdout


def test_llama_cpp_with_a_draft_model():
    draft = (
        "--spec-type",
        "draft-simple",
        "--model-draft",
        engines_folder() / "model.gguf",
        "--draft-p-min",
        "0",
    )
    with llama_cpp_server(*draft) as server:
        result = check(server, "--scenario=prefill-hit", "--groups=4", "--max-new-tokens=4")
    assert result.returncode == 0, result.stderr or json.loads(result.stdout)["findings"]
    assert "drafted tokens have no logprob" in json.loads(result.stdout)["notes"][0]
