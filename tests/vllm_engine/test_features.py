"""Each feature of vLLM is seen to be used, raises no alarm, and leaves a damaged hit to be healed."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from PIL import Image

from features import check_feature, plain_traffic
from promises import LONGER, NEW, PAGE, PAIR, SHARED, once, prompt
from tiny_models import IMAGE_TOKEN
from vllm_engine.environment import ON_GPU
from vllm_engine.harness import Engine

only_gpu = pytest.mark.skipif(not ON_GPU, reason="vLLM has this only on a GPU")
EXTENSIBLE = {
    "kv_cache_memory_bytes": None,
    "enable_extensible_kv_cache": True,
}
check = functools.partial(check_feature, Engine, first_tokens=3)


def _needs_compiled_operators():
    import vllm._custom_ops  # noqa: F401

    if ON_GPU and not hasattr(torch.ops._C_cache_ops, "concat_and_cache_mla"):
        pytest.skip("needs vLLM's compiled operators")


def test_chunked_prefill_and_requests_that_share_blocks_while_they_are_written(models):
    def traffic(engine):
        return engine.generate(
            {name: [*LONGER[: 3 * PAGE + 1], token] for token, name in enumerate("abc", 5)}, 3
        )

    _, answers = check(models["llama"], traffic=traffic, max_num_batched_tokens=PAGE + 8)
    assert [answer.cached for answer in answers.values()] == [0, 3 * PAGE, 3 * PAGE]


@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
def test_preemption(models, overlap):
    def traffic(engine):
        preemptions = []
        answers = engine.generate(
            {str(seed): prompt(2 * PAGE - 2 - seed, seed) for seed in range(4)},
            NEW,
            each_turn=lambda: preemptions.extend(
                r.num_preemptions for r in engine.scheduler.requests.values()
            ),
        )
        assert any(preemptions)
        return answers

    check(models["llama"], traffic=traffic, num_gpu_blocks_override=9, async_scheduling=overlap)


def test_sliding_windows(models):
    started, _ = check(models["windows"], groups=(0, 1), dtype="bfloat16")
    assert started["layers"] == [0, 1, 2, 3]


def test_latent_attention(models):
    """On a CPU it has no prefix cache, and its answers depend on how tokens are batched, guarded or not."""
    _needs_compiled_operators()

    def serve(engine, tokens, count, damage=False):
        fault = once(engine, "a", len(tokens) + 2, lambda: damage and engine.overwrite(engine.page("a", 0)))
        return engine.generate({"a": tokens}, count, each_turn=fault)["a"].tokens

    options = {"attention_backend": "TRITON_MLA", "dtype": "bfloat16"} if ON_GPU else {"block_size": 16}
    with Engine(models["latent"], "off", **options) as engine:
        healthy = serve(engine, PAIR["a"], NEW)
        resumed = healthy[:3] + serve(engine, PAIR["a"] + healthy[:3], NEW - 3)
        assert serve(engine, PAIR["a"], NEW, damage=True) not in (healthy, resumed)
    with Engine(models["latent"], "heal", **options) as engine:
        assert serve(engine, PAIR["a"], NEW) == healthy
        assert engine.stats().violations_found == 0
        assert serve(engine, PAIR["a"], NEW, damage=True) in (healthy, resumed)
        assert engine.stats().requests_healed == 1


def test_fp8(models):
    check(models["llama"], dtype="bfloat16", kv_cache_dtype="fp8")


@only_gpu
def test_a_scale_for_each_token_and_head(models):
    check(models["wide"], dtype="bfloat16", kv_cache_dtype="int8_per_token_head")


def test_layers_that_share_a_cache(models):
    started, _ = check(models["shared"], groups=(0, 1))
    assert started["layers"] == [0, 1]


def test_a_hybrid_model_and_copies_of_blocks(models):
    def traffic(engine):
        with mock.patch.object(
            manager := engine.scheduler.kv_cache_manager, "take_kv_cache_block_copies", autospec=True
        ) as take:
            copies = []
            take.side_effect = lambda: (
                copies.append(taken := type(manager).take_kv_cache_block_copies(manager)) or taken
            )
            answers = [engine.generate({"a": LONGER[:length]}, 3) for length in (PAGE + 17, 2 * PAGE + 5)]
        assert any(pairs for pairs, _ in copies)
        return answers

    model = models["hybrid"]
    with Engine(model, "off") as engine:
        kinds = [group.manager_cls.__name__ for group in engine.scheduler.kv_cache_config.kv_cache_groups]
    # On a CPU its answers depend on how a prompt is cut into chunks, so every run gets the same chunks.
    options = {"prefix_match_unit": 16, "max_num_batched_tokens": PAGE}
    started, answers = check(model, traffic=traffic, groups=[kinds.index("FullAttentionManager")], **options)
    assert answers[1]["a"].cached == PAGE + 16
    assert started["layers"] == [1, 3]
    assert started["state_layers"] == [0, 2]


def test_blocks_that_the_kernels_split(models):
    from vllm.v1.worker import utils

    def traffic(engine):
        assert engine.core.collective_rpc(lambda worker: worker.model_runner.kernel_block_sizes) == [[PAGE]]
        return plain_traffic(engine)

    with mock.patch.object(utils, "select_common_block_size", return_value=PAGE):
        check(models["llama"], traffic=traffic, block_size=2 * PAGE)


@pytest.mark.parametrize("method", ["draft_model", pytest.param("ngram_gpu", marks=only_gpu)])
def test_speculation(models, method):
    # The target drafts for itself, so that drafts are accepted.
    drafter = (
        {"model": models["llama"]}
        if method == "draft_model"
        else {"prompt_lookup_max": 2, "prompt_lookup_min": 1}
    )
    config = {"method": method, "num_speculative_tokens": 3} | drafter
    started, answers = check(models["llama"], speculative_config=config)
    if method == "draft_model":
        assert len(set(answers[0]["a"].turns)) < NEW
        assert (started["layers"], started["unguarded"][0]) == ([0, 1, 2, 3], "the drafter's layers")


def test_drafts_that_are_rejected(models):
    config = {"method": "draft_model", "model": models["drafter"], "num_speculative_tokens": 2}
    _, answers = check(models["llama"], speculative_config=config)
    assert len(set(answers[0]["a"].turns)) > NEW // 2


def _lora(models):
    from vllm.lora.request import LoRARequest

    return {"lora": LoRARequest("adapter", 1, models["adapter"])}


def _image(colour):
    return {"multi_modal_data": {"image": Image.new("RGB", (24, 24), colour)}}


@pytest.mark.parametrize("kind", ["salt", "lora", "image"])
def test_equal_tokens_with_other_kv_are_told_apart(models, kind):
    """The fault is a prefix cache that forgets the difference, and so hands one user another's pages."""
    model, tokens, options = models["llama"], LONGER, {}
    mine, theirs = {"cache_salt": "mine"}, {"cache_salt": "theirs"}
    if kind == "lora":
        mine, theirs, options = (
            _lora(models),
            {},
            {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"},
        )
    elif kind == "image":
        _needs_compiled_operators()
        model, tokens = models["vision"], [*SHARED[:PAGE], IMAGE_TOKEN, *SHARED[PAGE:]]
        mine, theirs = _image("red"), _image("blue")

    def serve(engine, forgetful):
        assert engine.llm.reset_prefix_cache()
        forget = mock.patch(
            "vllm.v1.core.kv_cache_utils.generate_block_hash_extra_keys", return_value=(None, 0)
        )
        with forget if forgetful else contextlib.nullcontext():
            return [
                engine.generate({"a": tokens}, 4, extras={"a": extra})["a"] for extra in (theirs, mine, mine)
            ]

    with Engine(model, "off", **options) as engine:
        right, wrong = serve(engine, False), serve(engine, True)
    assert right[1].cached < wrong[1].cached == right[2].cached
    assert (wrong == right) == (kind == "salt")  # a salt changes no byte: the harm is the hit itself
    with Engine(model, "heal", **options) as engine:
        assert serve(engine, False) == right
        assert engine.stats().violations_found == 0
        assert serve(engine, True) == right
        assert engine.stats().requests_healed == 1
        assert ("token" if kind == "image" else "identity") in engine.events("damage")[0]["reasons"]


def test_a_wrong_entry_in_the_workers_table(models):
    def run(engine):
        @torch.inference_mode()
        def swap(worker):
            runner = worker.model_runner
            table, rows = (
                runner.block_tables.block_tables[0].gpu,
                sorted(runner.req_states.req_id_to_index.items()),
            )
            table[rows[0][1], 0] = table[rows[1][1], 0]

        return engine.generate(
            PAIR,
            NEW,
            each_turn=once(engine, "a", len(PAIR["a"]) + 3, lambda: engine.core.collective_rpc(swap)),
        )

    with Engine(models["llama"], "off") as engine:
        right = engine.generate(PAIR, NEW)
        assert run(engine)["a"] != right["a"]
    with Engine(models["llama"], "heal") as engine:
        assert run(engine) == right
        assert "token" in engine.events("damage")[0]["reasons"]


def test_sleep(models):
    """On a GPU the cache's memory is unmapped. A CPU cannot sleep, so there the test discards the bytes."""

    def discard(worker):
        if ON_GPU:
            worker.model_runner.extensible_kv_cache.release_physical()
            torch.cuda.synchronize()
            worker.model_runner.extensible_kv_cache.recommit()
        else:
            torch._foreach_zero_(worker.model_runner.kv_caches)

    with Engine(models["llama"], "heal", **EXTENSIBLE if ON_GPU else {}) as engine:
        right = engine.generate(PAIR, NEW)
        asleep = []

        def sleep_once():
            if not asleep and engine.computed("a") > len(PAIR["a"]) + 2:
                engine.core.pause_scheduler("keep", clear_cache=True)
                engine.core.collective_rpc(discard)
                engine.core.resume_scheduler()
                asleep.append(True)

        with torch.inference_mode():
            assert engine.generate(PAIR, NEW, each_turn=sleep_once) == right
        assert asleep
        assert (engine.stats().violations_found, engine.stats().faults) == (0, 0)


def test_pooling(models):
    def embed(engine, damage):
        engine.llm.reset_prefix_cache()
        engine.llm.embed({"prompt_token_ids": [*SHARED, 7]}, use_tqdm=False)
        for block in engine.scheduler.kv_cache_manager.block_pool.blocks if damage else ():
            if block.block_hash is not None:
                engine.overwrite(block.block_id)
        return torch.tensor(
            engine.llm.embed({"prompt_token_ids": LONGER}, use_tqdm=False)[0].outputs.embedding
        )

    with Engine(models["llama"], "off", runner="pooling", convert="embed") as engine:
        right = embed(engine, False)
        assert not torch.allclose(embed(engine, True), right, atol=1e-2)
    with Engine(models["llama"], "heal", runner="pooling", convert="embed") as engine:
        assert torch.allclose(embed(engine, True), right, atol=1e-3)
        assert engine.stats().requests_healed == 1


@only_gpu
def test_a_cache_that_grows_after_the_warm_up(models):
    check(models["llama"], **EXTENSIBLE)
