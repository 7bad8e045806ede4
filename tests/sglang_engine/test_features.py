"""Each feature of SGLang is seen to be used, raises no alarm, and leaves a damaged hit to be healed."""

import contextlib
import functools
from unittest import mock

import pytest
import torch

from features import check_feature, plain_traffic
from promises import LONGER, NEW, PAGE, PAIR, once, prompt
from sglang_engine.environment import CORES, ON_GPU, drafter
from sglang_engine.harness import Engine

overlaps = pytest.mark.parametrize("overlap", [False, True], ids=["plain loop", "overlap"])
only_gpu = pytest.mark.skipif(not ON_GPU, reason="SGLang has this only on a GPU")
check = functools.partial(check_feature, Engine, first_tokens=12)


def of_drafter(started):
    return [each for each in started["unguarded"] if "drafter" in each]


@pytest.mark.parametrize("page_size", [1, 16])
def test_page_sizes(models, page_size):
    _, answers = check(models["llama"], page_size=page_size)
    assert answers[1]["a"].cached == (len(PAIR["a"]) - 1) // page_size * page_size


@pytest.mark.parametrize("mixed", [False, True], ids=["chunks", "chunks beside decodes"])
def test_chunked_prefill(models, mixed):
    def traffic(engine):
        modes = set()
        prompts = {"b": PAIR["b"]} | {name: [*LONGER, token] for token, name in enumerate("xyz", 5)}
        note = lambda: modes.update(step.batch.forward_mode.name for step in engine.scheduler.inflight_steps)  # noqa: E731
        answers = engine.generate(prompts, NEW, each_turn=note)
        assert ("MIXED" in modes) == mixed
        return answers

    _, answers = check(
        models["llama"], traffic=traffic, chunked_prefill_size=2 * PAGE, enable_mixed_chunk=mixed
    )
    assert answers["x"].turns[0] > answers["b"].turns[0] + 1
    assert answers["z"].cached >= 3 * PAGE


@overlaps
def test_retraction(models, overlap):
    def traffic(engine):
        retirer = engine.scheduler.request_retirer
        with mock.patch.object(retirer, "retract", wraps=retirer.retract) as retract:
            answers = engine.generate(
                {str(seed): prompt(PAGE + seed, seed) for seed in range(4)}, PAGE + 4, stop_token=1
            )
        assert retract.called
        return answers

    check(
        models["llama"],
        traffic=traffic,
        overlap=overlap,
        max_total_tokens=7 * PAGE,
        schedule_conservativeness=0.01,
        page_size=1,
    )


def test_no_radix_cache(models):
    def run(engine):
        fault = once(engine, "a", len(PAIR["a"]) + 2, lambda: engine.overwrite(engine.page("a", 0)))
        return engine.generate(PAIR, NEW, each_turn=fault)

    with Engine(models["llama"], "off", disable_radix_cache=True) as engine:
        right = engine.generate(PAIR, NEW)
        assert run(engine) != right
    with Engine(models["llama"], "heal", disable_radix_cache=True) as engine:
        assert run(engine) == right
        assert engine.stats().requests_healed == 1


@pytest.mark.parametrize("core", CORES)
def test_sliding_window_pools(models, core):
    def traffic(engine):
        assert hasattr(engine.scheduler.tp_worker.model_runner.token_to_kv_pool, "swa_kv_pool")
        return [*plain_traffic(engine), engine.generate({"long": PAIR["a"]}, 2 * PAGE)]

    started, _ = check(
        models["window pools"], traffic=traffic, groups=(0, 1), core=core, attention_backend="triton"
    )
    assert started["layers"] == [0, 1, 2, 3]


def test_latent_attention(models, monkeypatch):
    # With three products for each, SGLang's kernel needs more shared memory than an H100 has.
    monkeypatch.delenv("TRITON_F32_DEFAULT", raising=False)

    def traffic(engine):
        assert hasattr(engine.scheduler.tp_worker.model_runner.token_to_kv_pool, "kv_lora_rank")
        return plain_traffic(engine)

    check(models["latent with yarn"], traffic=traffic, attention_backend="triton")


def test_fp8(models):
    check(models["llama"], dtype="bfloat16", kv_cache_dtype="fp8_e5m2")


def test_fp4_whose_block_scales_alone_are_damaged(models):
    """Triton's attention takes new tokens' KV unrounded, so with it a recomputed prefix gives other tokens."""
    options = {"attention_backend": "torch_native", "disable_decode_cuda_graph": True}
    with torch.compiler.set_stance("force_eager"):
        check(models["llama"], dtype="bfloat16", kv_cache_dtype="fp4_mx_block16", **options)


@pytest.mark.parametrize("kind", ["cache_salt", "extra_key", "lora_id"])
def test_equal_tokens_with_other_kv_are_told_apart(models, kind):
    """The fault is a tree that forgets the difference, and so hands one user another's pages."""
    from sglang.srt.mem_cache.radix_cache import RadixKey

    options, original = {}, RadixKey.__init__
    if kind == "lora_id":
        options = {"lora_paths": [f"mine={models['adapter']}"], "lora_backend": "torch_native"}

    def forget(key, *args, **kwargs):
        original(key, *args, **kwargs)
        key.extra_key = key.cache_salt = None

    def serve(engine, forgetful):
        engine.flush()
        mine = {kind: engine.adapter("mine") if kind == "lora_id" else "mine"}
        with mock.patch.object(RadixKey, "__init__", forget) if forgetful else contextlib.nullcontext():
            return [engine.generate({"a": LONGER}, 4, extras={"a": each})["a"] for each in ({}, mine, mine)]

    with Engine(models["llama"], "off", **options) as engine:
        right, wrong = serve(engine, False), serve(engine, True)
    assert right[1].cached < wrong[1].cached == right[2].cached
    assert (wrong == right) == (kind != "lora_id")  # a salt changes no byte: the harm is the hit itself
    with Engine(models["llama"], "heal", **options) as engine:
        assert serve(engine, False) == right
        assert engine.stats().violations_found == 0
        assert serve(engine, True) == right
        assert engine.stats().requests_healed == 1
        assert "identity" in engine.events("damage")[0]["reasons"]


def test_a_wrong_entry_in_the_table(models):
    def run(engine):
        @torch.inference_mode()
        def swap():
            table = engine.scheduler.req_to_token_pool.req_to_token
            table[engine.request("a").kv.req_pool_idx, :PAGE] = table[
                engine.request("b").kv.req_pool_idx, :PAGE
            ]

        return engine.generate(PAIR, NEW, each_turn=once(engine, "a", len(PAIR["a"]) + 3, swap))

    with Engine(models["llama"], "off") as engine:
        right = engine.generate(PAIR, NEW)
        assert run(engine)["a"] != right["a"]
    with Engine(models["llama"], "heal") as engine:
        assert run(engine) == right
        assert "token" in engine.events("damage")[0]["reasons"]


@pytest.mark.parametrize("flush", [True, False], ids=["with a flush", "keeping the cache"])
def test_a_weight_update(models, flush):
    from sglang.srt.managers.io_struct import UpdateWeightFromDiskReqInput

    def traffic(engine):
        before = engine.generate(PAIR, NEW)
        engine.send(
            UpdateWeightFromDiskReqInput(
                model_path=models["retrained"], flush_cache=flush, load_format="auto"
            )
        )
        engine.rest()
        after = engine.generate(PAIR, NEW)
        assert after != before
        assert (after["a"].cached == 0) == flush
        return after

    check(models["llama"], traffic=traffic)


@overlaps
@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_pause(models, mode, overlap):
    from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput

    def traffic(engine):
        def pause():
            engine.send(PauseGenerationReqInput(mode=mode))
            for _ in range(3):
                engine.step()
            assert bool(engine.computed("a")) == (mode == "in_place")
            engine.send(ContinueGenerationReqInput())

        return engine.generate(PAIR, NEW, each_turn=once(engine, "a", len(PAIR["a"]) + 2, pause))

    check(models["llama"], traffic=traffic, overlap=overlap)


@pytest.mark.parametrize(
    ("method", "branches"),
    [("STANDALONE", 1), ("STANDALONE", 3), ("NGRAM", 3)],
    ids=["a chain", "a tree", "n-grams"],
)
def test_speculation(models, method, branches):
    def traffic(engine):
        pool, moved = engine.scheduler.tp_worker.model_runner.token_to_kv_pool, []
        original = pool.move_kv_cache

        def move(target, source):
            moved.append(((target != source) & (source > 0) & (target > 0)).any())
            original(target, source)

        with mock.patch.object(pool, "move_kv_cache", move):
            answers = [engine.generate(PAIR, 3 * NEW) for _ in range(2)]
        turns = answers[1]["a"].turns
        assert NEW // 2 < len(set(turns)) < len(turns)  # some drafts are accepted, and some are not
        assert any(moved) or branches == 1 or method == "NGRAM"
        return answers

    options = drafter(models["llama"], branches, method)
    started, _ = check(models["llama"], traffic=traffic, page_size=1, **options)
    assert of_drafter(started) == ([] if method == "NGRAM" else ["the drafter's weights"])


@pytest.mark.parametrize(("method", "branches"), [("EAGLE", 1), ("EAGLE3", 3)])
def test_a_drafter_that_reads_the_targets_hidden_states(models, method, branches):
    """Its weights are random, so it is the rejections that are followed."""

    def traffic(engine):
        model = engine.scheduler.draft_worker.draft_worker.draft_runner.model
        assert type(model).__name__.upper().endswith(method)
        return plain_traffic(engine)

    started, _ = check(
        models["deep"],
        traffic=traffic,
        page_size=1,
        speculative_draft_load_format="dummy",
        **drafter(models[method.lower()], branches, method),
    )
    assert of_drafter(started) == ["the drafter's weights"]


@only_gpu
@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_graphs(models, phase):
    def traffic(engine):
        runner = getattr(engine.scheduler.tp_worker.model_runner, f"{phase}_cuda_graph_runner")
        with mock.patch.object(runner, "execute", wraps=runner.execute) as replay:
            answers = plain_traffic(engine)
        assert replay.called
        return answers

    prefill = {"disable_prefill_cuda_graph": False, "cuda_graph_bs_prefill": [2 * PAGE, 10 * PAGE]}
    check(models["llama"], traffic=traffic, **prefill if phase == "prefill" else {})
