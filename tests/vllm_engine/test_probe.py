"""`kvcanary probe` against a real vLLM server."""

import os

import pytest

from engines import probing
from engines.probing import ask, probe, system_prompt
from engines.servers import engines_folder
from vllm_engine.black_box import poison, vllm_server

pytestmark = pytest.mark.skipif(
    "KVCANARY_ENGINES_DIR" not in os.environ, reason="needs the model of ci/engines"
)


class TestWithCachedCounts:
    @pytest.fixture(scope="class")
    def server(self):
        with vllm_server(engines_folder() / "model") as server:
            yield server

    def test_healthy(self, server):
        probing.passes_under_load(server)

    def test_a_poisoned_prefix(self, server):
        prompt, right = probing.finds_a_poisoned_prefix(server, lambda _: poison(server, "copy_block", 0, 1))
        assert ask(server, prompt) != right, "the probe has erased the evidence"

    def test_a_prompt_that_nobody_sent(self, server):
        probing.is_inconclusive_about_a_prompt_that_nobody_sent(server)

    def test_the_built_in_prompt_on_the_completions_route(self, server):
        assert probe(server, None, "--route=completions")[0] == 0


def test_without_cached_counts_it_can_fail_but_not_pass():
    with vllm_server(engines_folder() / "model", cached_counts=False) as server:
        prompt = system_prompt("Office")
        right = ask(server, prompt)
        status, entry = probe(server, prompt)
        assert (status, entry["test"]) == (3, "no-hit")
        assert "--enable-prompt-tokens-details" in entry["message"]

        assert ask(server, prompt) == right
        poison(server, "copy_block", 0, 1)
        assert ask(server, prompt) != right
        assert probe(server, prompt)[0] == 1

        poison(server, "fill_cache", "nan")
        status, entry = probe(server, prompt)
        assert (status, entry["test"]) == (1, "non-finite")
