"""`kvcanary check` against a real vLLM server."""

import json
import os

import pytest

from engines.checking import SEEDS, assert_consistent, check
from engines.probing import ask, system_prompt
from engines.servers import engines_folder
from vllm_engine.black_box import BLOCK, poison, vllm_server

pytestmark = pytest.mark.skipif(
    "KVCANARY_ENGINES_DIR" not in os.environ, reason="needs the model of ci/engines"
)

# Enough output to complete a block, which the next turn can then hit.
DECODE_HITS = ("--scenario=decode-hit", "--max-new-tokens=18")


class TestWithDefaultSettings:
    @pytest.fixture(scope="class")
    def server(self):
        with vllm_server(engines_folder() / "model") as server:
            yield server

    @pytest.mark.parametrize("seed", SEEDS)
    def test_healthy(self, server, seed):
        report = assert_consistent(check(server, *DECODE_HITS, f"--seed={seed}"), "vllm")
        assert report["settings"]["rule"].startswith(f"RadixRule(page_size={BLOCK},")

    def test_it_says_that_earlier_damage_was_not_tested(self, server):
        prompt = system_prompt("House")
        right = ask(server, prompt)
        poison(server, "copy_block", 0, 1)
        assert ask(server, prompt) != right
        report = assert_consistent(check(server, "--scenario=prefill-hit"), "vllm")
        assert "`kvcanary probe` tests that" in report["tested"]

    # NaN comes last: it stays in the freed blocks.
    @pytest.mark.parametrize(("value", "test"), [("0", "mean"), ("nan", "non-finite")])
    def test_corrupt_hits(self, server, value, test):
        poison(server, "fill_every_hit", value)
        result = check(server, "--scenario=prefill-hit")
        poison(server, "stop_filling")
        assert result.returncode == 1, result.stderr or result.stdout
        assert test in {finding["test"] for finding in json.loads(result.stdout)["findings"]}


def test_sliding_windows_default_penalties_and_processed_logprobs_raise_no_alarm():
    windows = {"layer_types": ["sliding_attention", "full_attention"] * 15, "sliding_window": 48}
    with vllm_server(
        engines_folder() / "model",
        hf_overrides=windows,
        override_generation_config={"repetition_penalty": 1.5, "top_k": 3},
        logprobs_mode="processed_logprobs",
    ) as server:
        result = check(server, *DECODE_HITS)
        assert result.returncode == 0, result.stderr or json.loads(result.stdout)["findings"]
        assert json.loads(result.stdout)["settings"]["rule"].startswith("LooseRule")
        result = check(server, "--temperature=0.7")
    assert result.returncode == 2
    assert "--logprobs-mode raw_logprobs" in result.stderr
