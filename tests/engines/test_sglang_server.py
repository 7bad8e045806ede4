"""The plugin in a real SGLang server."""

import contextlib
import json
import random
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from engines.servers import sglang_server

ON = {"KVCANARY_SGLANG": "1"}
SWEEPS = "--kv-canary-sweep-interval=8"
KV_CHANGED = "verify_real_kv_hash"


class Client:
    def __init__(self, server, flip_file):
        self.server, self._flip_file = server, flip_file

    def generate(self, tokens, count):
        """The new tokens, and how many of the prompt's were cached."""
        body = {
            "input_ids": tokens,
            "sampling_params": {"temperature": 0, "max_new_tokens": count, "ignore_eos": True},
        }
        reply = httpx.post(f"{self.server.url}/generate", json=body, timeout=600, trust_env=False)
        assert reply.status_code == 200, self.server.log()
        return reply.json()["output_ids"], reply.json()["meta_info"]["cached_tokens"]

    def converse(self):
        """Two conversations with one system prompt take turns. Returns both in full."""
        histories = [prompt(0, 24), prompt(0, 24)]
        for turn in range(6):
            history = histories[turn % 2]
            history += prompt(turn + 1, 7)
            answer, cached = self.generate(history, 5)
            assert cached >= 16 or turn < 2
            history += answer
        return histories

    def damage(self, seed, buffer, layer, new_tokens=1, position=3):
        """Flip a bit in a new request's prompt, just after its prefill. Returns the slot."""
        self._flip_file.write_text(json.dumps({"buffer": buffer, "layer": layer, "position": position}))
        self.generate(prompt(seed, 20), new_tokens)
        return json.loads(self._flip_file.read_text())["slot"]

    def inject(self, fault):
        self._flip_file.with_name("fault").write_text(fault)

    def pass_time(self, seed):
        """Enough steps of an unrelated request for a sweep to run and its violations to be logged."""
        self.generate(prompt(seed, 4), 12)

    def violations(self):
        found = re.findall(
            r"kv_canary violation: launch_tag=(\w+) fail_reason=(\S+) slot_idx=(\d+)", self.server.log()
        )
        return {(tag, reason, int(slot)) for tag, reason, slot in found}


def prompt(seed, length):
    return random.Random(seed).choices(range(100, 40_000), k=length)


@contextlib.contextmanager
def serve(*flags, env):
    with tempfile.TemporaryDirectory() as folder:
        flip_file = Path(folder) / "flip.json"
        environment = {"KVCANARY_SGLANG": "", **env, "FLIP_BIT_FILE": str(flip_file)}
        flags = "--kv-canary=log", "--kv-canary-real-data=all", *flags
        environment["INJECT_FILE"] = str(Path(folder) / "fault")
        # Without our plugin, SGLang's canary cannot start on a CPU.
        plugins = ["flip_bit", "inject"] + ["cpu_canary"] * (not environment["KVCANARY_SGLANG"])
        with sglang_server(*flags, env=environment, plugins=plugins) as server:
            try:
                yield Client(server, flip_file)
            finally:
                print(server.log())  # pytest shows it if the test fails


def assert_only_layer_0_is_seen(client):
    client.damage(100, "k_buffer", 17)
    client.pass_time(101)
    assert client.violations() == set()
    slot = client.damage(102, "k_buffer", 0)
    client.pass_time(103)
    assert client.violations() == {("SWEEP_K_FULL", KV_CHANGED, slot)}


@pytest.fixture(scope="module")
def stock_conversations():
    """SGLang with our plugin installed but not switched on."""
    with serve(SWEEPS, env={}) as client:
        conversations = client.converse()
        assert_only_layer_0_is_seen(client)
        assert "saw its injected faults" not in client.server.log()
        return conversations


def test_healthy_traffic_is_silent_and_unchanged_and_layer_17_is_seen(stock_conversations):
    with serve(SWEEPS, env=ON) as client:
        assert "every byte of 30 K and 30 V sources, once in 128 reads" in client.server.log()
        assert client.converse() == stock_conversations
        client.pass_time(99)
        assert "sweep succeeded 4 times" in client.server.log()
        assert client.violations() == set()

        k_slot, v_slot = client.damage(100, "k_buffer", 17), client.damage(102, "v_buffer", 29)
        client.pass_time(103)
        assert client.violations() == {
            ("SWEEP_K_FULL", KV_CHANGED, k_slot),
            ("SWEEP_V_FULL", KV_CHANGED, v_slot),
        }


def test_the_scrub_alone_finds_a_bit_after_batches_chunks_and_evictions():
    flags = "--page-size=16", "--chunked-prefill-size=64", "--max-total-tokens=512"
    with serve(*flags, env={**ON, "KVCANARY_SGLANG_SCRUB_PERIOD": "4"}) as client:
        prompts = [prompt(seed % 2, 40) + prompt(seed + 10, 75) for seed in range(8)]
        with ThreadPoolExecutor(4) as threads:
            assert any(cached for _, cached in threads.map(client.generate, prompts, [6] * 8))
        assert client.generate(prompts[0], 2)[1] < 112, "nothing was evicted"
        assert client.violations() == set()
        slot = client.damage(100, "v_buffer", 17, new_tokens=5)
        client.pass_time(101)
        assert client.violations() == {("TAIL_V_FULL", KV_CHANGED, slot)}


def test_stock_sources_on_our_kernels(stock_conversations):
    with serve(SWEEPS, env={**ON, "KVCANARY_SGLANG_SOURCES": "stock"}) as client:
        assert "every byte of 1 K and 0 V sources" in client.server.log()
        assert client.converse() == stock_conversations
        assert_only_layer_0_is_seen(client)


def test_a_whole_wrong_prefix_and_nan_are_reported_even_after_the_ring_has_filled():
    with serve("--kv-canary-real-data=none", env={**ON, "SGLANG_KV_CANARY_RING_CAPACITY": "8"}) as client:
        assert "Not checked" not in client.server.log()
        theirs, mine, third = (prompt(seed, 12) for seed in range(3))
        for tokens in (theirs, mine, third):
            client.generate(tokens, 1)
        slots = []
        for tokens in (mine, theirs):
            client.inject("another user's prefix")
            client.generate([*tokens, 7], 1)
            client.pass_time(99)
            assert {reason for _, reason, _ in client.violations()} == {"verify_token"}
            slots.append({slot for _, _, slot in client.violations()})
        assert slots[0] < slots[1]
        assert "violations did not fit in the ring" in client.server.log()
        client.inject("NaN in one row")
        client.generate([*third, 7], 2)
        client.pass_time(100)
        assert ("NEW_KV", "non_finite") in {found[:2] for found in client.violations()}


TINY = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
WINDOWED = {
    "architectures": ["Gemma2ForCausalLM"],
    "model_type": "gemma2",
    "head_dim": 32,
    "sliding_window": 24,
    "hidden_act": "gelu_pytorch_tanh",
}
LATENT = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 4,
    "moe_layer_freq": 1,
    "q_lora_rank": 32,
    # SGLang's torch_native attention takes a latent row for one head's K, so the two must have one shape.
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rope_scaling": {"type": "yarn", "factor": 1.0, "original_max_position_embeddings": 512},
}


@pytest.mark.parametrize(
    ("config", "coverage", "buffer", "tag"),
    [
        (WINDOWED, "SWAKVPool, SWA group: every byte of 2 K and 2 V", "v_buffer", "V_SWA"),
        (LATENT, "MLATokenToKVPool, FULL group: every byte of 4 K and 0 V", "kv_buffer", "K_FULL"),
    ],
    ids=["sliding window", "mla"],
)
def test_other_pools_with_random_weights(tmp_path, config, coverage, buffer, tag):
    (tmp_path / "config.json").write_text(json.dumps({**TINY, **config}))
    flags = f"--model-path={tmp_path}", "--load-format=dummy", "--skip-tokenizer-init", SWEEPS
    with serve(*flags, env={**ON, "KVCANARY_SGLANG_SCRUB_PERIOD": "1"}) as client:
        assert coverage in client.server.log()
        client.converse()
        client.pass_time(99)
        assert client.violations() == set()
        slot = client.damage(100, buffer, -1, new_tokens=2, position=19)
        client.pass_time(101)
        assert client.violations() == {(f"{stage}_{tag}", KV_CHANGED, slot) for stage in ("TAIL", "SWEEP")}
