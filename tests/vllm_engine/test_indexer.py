"""DeepSeek V3.2's cache layers. vLLM has no sparse attention for the CPU, so a stand-in only fills the pool."""

import contextlib
from unittest import mock

import pytest
import torch

from features import outcome
from promises import PAIR, once
from vllm_engine.environment import ON_GPU
from vllm_engine.harness import Engine

pytestmark = pytest.mark.skipif(ON_GPU, reason="the stand-in is for the CPU")
INDEXER = "model.layers.1.self_attn.indexer.k_cache"


def _store(indexer, hidden, *_):
    from vllm.forward_context import get_forward_context

    if metadata := get_forward_context().attn_metadata:
        slots, cache = metadata[indexer.k_cache.prefix].slot_mapping, indexer.k_cache.kv_cache
        pages, rows, edge = slots // cache.shape[1], slots % cache.shape[1], 128 * cache.shape[1]
        keys, scales = (
            each.unflatten(1, (cache.shape[1], -1)) for each in cache.flatten(1).tensor_split([edge], 1)
        )
        keys[pages, rows] = hidden.to(torch.float8_e4m3fn).view(torch.uint8)
        scales[pages, rows] = hidden.float().amax(1, keepdim=True).view(torch.uint8)


@pytest.fixture
def model(models):
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.models.deepseek_v4.compressor import CompressorBackend

    def dense(**options):
        return MLAAttention(**options | {"use_sparse": False})

    layers = "vllm.model_executor.models.deepseek_v2"
    values = {
        "vllm.model_executor.layers.mla.MLAAttention": dense,
        f"{layers}.Indexer.forward": _store,
        f"{layers}.DeepseekV32IndexerBackend": CompressorBackend,  # whose metadata is little but the slots
        "vllm.v1.attention.backends.mla.cpu_mla.CPUMLAImpl.record_logical_topk_ready": bool,
    }
    with contextlib.ExitStack() as stack:
        for target, value in values.items():
            stack.enter_context(mock.patch(target, value, create=True))
        yield models["latent with an indexer"]


def test_a_changed_scale_of_the_indexer_is_named(model):
    @torch.inference_mode()
    def flip():
        runner = engine.core.model_executor.driver_worker.model_runner
        cache = runner.compilation_config.static_forward_context[INDEXER].kv_cache
        cache[engine.page("b", 0)].view(-1)[-1] ^= 1

    with Engine(model, "fail", dtype="bfloat16") as engine:
        engine.generate(PAIR, 3)
        assert outcome(engine) == (0, 0, 0)
        answers = engine.generate(PAIR, 3, each_turn=once(engine, "b", 1, flip))
        assert [each.failed for each in answers.values()] == [False, True]
        (found,) = engine.events("damage")
        assert (found["sources"], found["position"]) == ([f"{INDEXER}.scales"], 15)
