"""DeepSeek V4, on vLLM's kernels for the CPU: pools with a row for 4 and for 128 tokens, an indexer, and windows."""

import zlib
from unittest import mock

import pytest
import torch

from features import outcome
from promises import prompt
from vllm_engine import test_handoff as handoff
from vllm_engine import test_offload as offload
from vllm_engine.environment import ON_GPU
from vllm_engine.harness import Engine
from vllm_engine.host_copies import host_copies, host_memory

pytestmark = pytest.mark.skipif(
    ON_GPU or not torch.cpu._is_avx512_bf16_supported(), reason="needs vLLM's kernels for AVX-512 with bf16"
)
BLOCK, NEW = 256, 4
TOKENS = prompt(BLOCK + 6, 5)
OPTIONS = {
    "dtype": "bfloat16",
    "load_format": "dummy",
    "block_size": BLOCK,
    "max_model_len": 2 * BLOCK,
    "kv_cache_memory_bytes": 2**25,
}
BY_4, BY_128, INDEXER = "model.layers.0.attn", "model.layers.1.attn", "model.layers.0.attn.indexer.k_cache"
WINDOW, COMPRESSOR = "model.layers.1.attn.swa_cache", "model.layers.0.attn.compressor.state_cache"


def _random_weights(weight, name):
    if weight.is_floating_point():
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name}{weight.shape}".encode()))
        noise = torch.randn(weight.shape, generator=generator)
        weight.data.copy_(1 + noise / 8 if weight.ndim == 1 else 2 * noise / weight.shape[-1] ** 0.5)


@pytest.fixture
def model(models):
    """Without AMX, vLLM switches this model's prefix cache off, though its kernels need none."""
    from vllm.platforms import current_platform

    update = current_platform.check_and_update_config

    def as_with_amx(config):
        with mock.patch("torch.cpu._is_amx_tile_supported", return_value=True):
            update(config)

    with (
        mock.patch.object(type(current_platform), "check_and_update_config", staticmethod(as_with_amx)),
        mock.patch(
            "vllm.model_executor.model_loader.dummy_loader.initialize_single_dummy_weight", _random_weights
        ),
    ):
        yield models["compressed"]


def layer_of(engine, name):
    runner = engine.core.model_executor.driver_worker.model_runner
    return runner.compilation_config.static_forward_context[name]


@torch.inference_mode()
def spoil(engine, name, position=BLOCK - 1):
    groups = engine.scheduler.kv_cache_config.kv_cache_groups
    group = next(nth for nth, each in enumerate(groups) if name in each.layer_names)
    page = layer_of(engine, name).kv_cache[engine.page("a", position, group)]
    if page.is_floating_point():
        page.fill_(torch.nan)
    elif name == INDEXER:
        page.view(-1)[-1] ^= 1
    else:  # the last row's scales, which are exponents
        page.view(-1)[-8:-1] += 6


def ask(engine, **options):
    return engine.generate({"a": TOKENS}, NEW, **options)["a"]


def hit(engine, name=None):
    engine.flush()
    engine.generate({"a": TOKENS}, 1)
    if name:
        spoil(engine, name)
    return ask(engine)


def test_a_damaged_hit_is_healed_in_each_kind_of_pool(model):
    positions = {BY_4: BLOCK - 4, BY_128: BLOCK - 128, WINDOW: BLOCK - 1, COMPRESSOR: BLOCK - 4}
    with Engine(model, "off", **OPTIONS) as engine:
        right = hit(engine)
        assert right.cached == BLOCK
        assert [name for name in positions if hit(engine, name) == right] == []
    with Engine(model, "heal", async_scheduling=True, **OPTIONS) as engine:
        assert (hit(engine), outcome(engine)) == (right, (0, 0, 0))
        assert [hit(engine, name) for name in positions] == [right] * len(positions)
        assert outcome(engine)[1:] == (len(positions), 0)
        found = [
            (each["sources"][0].removesuffix(".scales"), each["position"]) for each in engine.events("damage")
        ]
        assert found[: len(positions)] == list(positions.items())  # then comes what was computed from the NaN


def test_a_bit_of_the_indexers_scales_is_named(model):
    with Engine(model, "fail", **OPTIONS) as engine:
        assert hit(engine, INDEXER).failed
        (found,) = engine.events("damage")
        assert (found["sources"], found["content"]) == ([f"{INDEXER}.scales"], "one_bit")


def test_rows_that_the_kernel_is_told_to_write_elsewhere(model):
    def serve(engine):
        builder = next(
            each.get_metadata_builder(0)
            for each in engine.core.model_executor.driver_worker.model_runner.attn_groups[0]
            if BY_4 in each.layer_names
        )
        build, pending = builder.build, [True]

        def faulty(*args, **kwargs):
            metadata = build(*args, **kwargs)
            if len(slots := metadata.slot_mapping) == BLOCK and pending and pending.pop():
                slots[slots >= 0] = int(slots[3])
            return metadata

        engine.flush()
        with mock.patch.object(builder, "build", faulty):
            return ask(engine)

    with Engine(model, "off", **OPTIONS) as engine:
        right = engine.generate({"a": TOKENS}, NEW)["a"]
        assert serve(engine) != right
    with Engine(model, "heal", **OPTIONS) as engine:
        assert (serve(engine), outcome(engine)[1:]) == (right, (1, 0))
        assert "mapping" in engine.events("damage")[0]["reasons"]


def test_mixed_traffic_raises_no_alarm(model):
    """Chunks and decoding both complete rows, and the few blocks are reused by every pool in turn."""
    options = OPTIONS | {"max_num_batched_tokens": 50, "num_gpu_blocks_override": 80}
    with Engine(model, "raise", async_scheduling=True, **options) as engine:
        for lengths in [(1, 3, 124, 126), (253, 130, 259)]:
            engine.generate({str(n): TOKENS[:n] for n in lengths}, 7)
        assert outcome(engine) == (0, 0, 0)
        assert engine.stats().slots_without_history == 0


def test_records_go_to_the_host_and_back(model):
    def spoil_the_host():
        for places in host_memory():
            places[:, : 576 * 64] ^= -128

    def serve(engine):
        answers = [ask(engine)]
        for fault in (bool, spoil_the_host):
            offload.leave_on_the_host(engine)
            fault()
            answers.append(ask(engine))
        return answers

    with host_copies(), offload.start(model, "off", room=2**25, **OPTIONS) as engine:
        cold, loaded, damaged = serve(engine)
    assert cold == loaded != damaged
    with host_copies(), offload.start(model, "heal", room=2**25, **OPTIONS) as engine:
        answers = serve(engine)
        assert (answers, answers[1].cached) == ([cold] * 3, BLOCK)
        assert (outcome(engine)[1:], engine.stats().pages_unverified) == ((1, 0), 0)


def test_a_hand_over_is_checked(model):
    def serve(engine):
        answers = []
        for change in (torch.clone, torch.zeros_like):
            engine.flush()
            params = handoff.spoil(handoff.prefill(engine, TOKENS), 0, 0, change)
            answers.append(handoff.go_on(engine, params, TOKENS, new_tokens=NEW))
        return answers

    with handoff.start(model, "off", **OPTIONS) as engine:
        right, damaged = serve(engine)
    assert right != damaged
    with handoff.start(model, "heal", **OPTIONS) as engine:
        assert serve(engine) == [right] * 2
        assert (outcome(engine)[1:], engine.stats().pages_unverified) == ((1, 0), 0)


def test_blocks_that_the_kernels_split_are_refused(model):
    from vllm.platforms import current_platform

    update = current_platform.check_and_update_config

    def keep_the_size(config):
        update(config)
        config.cache_config.block_size = 2 * BLOCK

    with (
        mock.patch.object(type(current_platform), "check_and_update_config", staticmethod(keep_the_size)),
        pytest.raises(RuntimeError, match="needs --block-size 256"),
    ):
        Engine(model, "heal", **OPTIONS)


def test_a_layout_that_the_forward_does_not_write_is_refused(model):
    with (
        mock.patch.dict("kvcanary.integrations.vllm._sparse._VALUE_BYTES", {132: 64}),
        pytest.raises(RuntimeError, match=f"stores the layer {INDEXER} in a layout"),
    ):
        Engine(model, "heal", **OPTIONS)
