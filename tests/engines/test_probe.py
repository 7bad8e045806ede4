"""`kvcanary probe` against real SGLang and llama.cpp servers."""

import struct

import pytest

from engines import probing
from engines.faults import corruptible_sglang
from engines.probing import ask, messages, post, probe, system_prompt
from engines.servers import llama_cpp_server, sglang_server


class TestSGLang:
    @pytest.fixture(scope="class")
    def sglang(self):
        with corruptible_sglang("--page-size=32") as server_and_fault:
            yield server_and_fault

    def test_healthy(self, sglang):
        probing.passes_under_load(sglang[0])

    def test_a_poisoned_prefix(self, sglang):
        server, fault = sglang

        def poison(prompt):
            with fault("wrong-page"):
                ask(server, prompt, "Hello.", max_tokens=1)

        prompt, right = probing.finds_a_poisoned_prefix(server, poison)
        assert ask(server, prompt) != right, "the probe has erased the evidence"

    def test_a_prompt_that_nobody_sent(self, sglang):
        probing.is_inconclusive_about_a_prompt_that_nobody_sent(sglang[0])

    def test_every_hit_goes_wrong(self, sglang):
        server, fault = sglang
        prompt = system_prompt("Cellar")
        right = ask(server, prompt)
        with fault("wrong-page"):
            assert ask(server, prompt) != right
            status, entry = probe(server, prompt)
        print(entry)
        assert (status, entry["test"]) in [(1, "gap"), (3, "noisy"), (3, "unconfirmed")]

    def test_the_built_in_prompt_on_the_completions_route(self, sglang):
        assert probe(sglang[0], None, "--route=completions")[0] == 0


def test_sglang_without_a_cache():
    with sglang_server("--disable-radix-cache", "--sleep-on-idle") as server:
        ask(server, system_prompt("Office"))
        status, entry = probe(server, system_prompt("Office"))
    assert (status, entry["test"]) == (3, "no-hit")


class TestLlamaCpp:
    @pytest.fixture(scope="class")
    def server(self):
        with llama_cpp_server() as server:
            yield server

    def test_healthy(self, server):
        probing.passes_under_load(server)

    def test_a_prompt_that_nobody_sent(self, server):
        probing.is_inconclusive_about_a_prompt_that_nobody_sent(server)

    def test_the_built_in_prompt_on_the_completions_route(self, server):
        assert probe(server, None, "--route=completions")[0] == 0


def test_llama_cpp_with_a_poisoned_prefix(tmp_path):
    def poison(prompt):
        """Restores a slot that was saved from other tokens, under the prompt's own."""
        text = post(server, "/apply-template", {"messages": messages(prompt)})["prompt"]
        ids = post(server, "/tokenize", {"content": text})["tokens"][:64]
        post(server, "/completion", {"prompt": ids[:32] * 2, "n_predict": 1, "id_slot": 0})
        assert post(server, "/slots/0?action=save", {"filename": "slot"})["n_saved"] == len(ids)
        with (tmp_path / "slot").open("r+b") as file:
            file.seek(12)  # past the magic number, the version and the count
            file.write(struct.pack(f"<{len(ids)}i", *ids))
        post(server, "/slots/0?action=restore", {"filename": "slot"})

    # With one slot, the poisoned copy is the only one, and waits in host memory while others use the slot.
    with llama_cpp_server("--parallel", "1", "--slot-save-path", str(tmp_path)) as server:
        probing.finds_a_poisoned_prefix(server, poison)


def test_llama_cpp_without_a_cache():
    with llama_cpp_server("--no-cache-prompt") as server:
        ask(server, system_prompt("Office"))
        status, entry = probe(server, system_prompt("Office"))
    assert (status, entry["test"]) == (3, "no-hit")
