"""NaN or Inf in one request's logits, with a clean cache."""

import contextlib
import math
from unittest import mock

import pytest
import torch

from features import first_time, outcome
from promises import NEW, PAGE, PAIR, Answer, prompt
from vllm_engine.environment import ON_GPU
from vllm_engine.harness import Engine


def runner_of(engine):
    return engine.core.model_executor.driver_worker.model_runner


@contextlib.contextmanager
def spoiling(engine, name, when, *, value=math.nan, row=0, columns=slice(7, 8)):
    """Spoils a row of that request in each step for which `when(its length)` holds. Yields those lengths."""
    runner, lengths, batches = runner_of(engine), [], []
    sample, compute = runner.sample, runner.model.compute_logits

    def note_batch(hidden, inputs, *rest):
        batches.append(inputs)
        return sample(hidden, inputs, *rest)

    def spoil(hidden):
        logits, inputs = compute(hidden), batches[-1]
        if engine._ids[name] in inputs.req_ids:
            index = inputs.req_ids.index(engine._ids[name])
            rows = logits[inputs.cu_num_logits_np[index] : inputs.cu_num_logits_np[index + 1]]
            if row < len(rows) and when(length := int(inputs.seq_lens_cpu_upper_bound[index])):
                rows[row, columns].fill_(value)
                lengths.append(length)
        return logits

    with (
        mock.patch.object(runner, "sample", note_batch),
        mock.patch.object(runner.model, "compute_logits", spoil),
    ):
        yield lengths


def serve(engine, when, **fault):
    engine.flush()
    with spoiling(engine, "a", when, **fault) as lengths:
        answers = engine.generate(PAIR, NEW)
    assert lengths
    return answers


# The step that fills a block, the first token, and the last.
LENGTHS = [3 * PAGE, len(PAIR["a"]), len(PAIR["a"]) + NEW - 1]


@pytest.fixture(scope="module")
def right(models):
    with Engine(models["llama"], "off") as engine:
        answers = engine.generate(PAIR, NEW)
        for length in LENGTHS:
            wrong = serve(engine, first_time(length), value=math.inf)
            assert (wrong["a"] != answers["a"], wrong["b"]) == (True, answers["b"])
    return answers


@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
def test_only_that_request_is_recomputed_and_its_blocks_stay(models, right, overlap):
    with Engine(models["llama"], "heal", async_scheduling=overlap) as engine:
        pool = engine.scheduler.kv_cache_manager.block_pool
        evict, were_cached = pool.evict_blocks, []

        def note(ids):
            were_cached.extend(each for each in ids if pool.blocks[each].block_hash is not None)
            evict(ids)

        for length, value in zip(LENGTHS, [math.inf, math.nan, math.inf], strict=True):
            with mock.patch.object(pool, "evict_blocks", note):
                assert serve(engine, first_time(length), value=value) == right
        assert (outcome(engine), were_cached) == ((3, 3, 0), [])
        seen = [(each["request_id"][-1], each["part"], each["position"]) for each in engine.events("damage")]
        assert seen == [("a", "logits", length) for length in LENGTHS]


@pytest.mark.parametrize(("mode", "healed"), [("heal", 2), ("fail", 0)])
def test_nan_that_stays_fails_the_request_and_no_other(models, right, mode, healed):
    with Engine(models["llama"], mode, async_scheduling=True) as engine:
        answers = serve(engine, lambda length: length >= len(PAIR["a"]) + 2)
        assert answers == {"a": Answer(right["a"].tokens[:2], failed=True), "b": right["b"]}
        assert outcome(engine) == (healed + 1, healed, 1)
        assert engine.generate(PAIR, NEW) == right


@pytest.mark.parametrize("mode", ["heal", "log"])
def test_nan_that_the_cache_holds_is_not_told_of_the_logits_too(models, mode):
    """From a row of NaN, vLLM's GPU sampler may pick the padding that follows a very small vocabulary."""
    with Engine(models["wide" if ON_GPU else "llama"], mode, async_scheduling=True) as engine:
        attention = runner_of(engine).model.model.layers[-1].self_attn
        pending = [math.nan]

        def spoil(module, inputs, output):
            if pending:
                output[0][-1, -1:].fill_(pending.pop())

        attention.qkv_proj.register_forward_hook(spoil)
        engine.generate({"a": PAIR["a"]}, 4)
        assert [(each["reasons"], each.get("part")) for each in engine.events("damage")] == [
            (["non_finite"], None)
        ]
        assert outcome(engine)[1:] == (mode == "heal", 0)


def test_a_row_that_gives_no_token_and_masks_raise_no_alarm(models):
    tokens = {"a": prompt(3 * PAGE, 7)}
    with Engine(models["llama"], "heal", max_num_batched_tokens=PAGE + 8) as engine:
        with spoiling(engine, "a", lambda length: length < 3 * PAGE) as lengths:
            engine.generate({"b": PAIR["b"]} | tokens, 2)
        assert len(lengths) >= 2
        with spoiling(engine, "a", bool, value=-math.inf, columns=slice(-1)) as lengths:
            assert len(set(engine.generate(tokens, 2)["a"].tokens)) == 1
        assert outcome(engine) == (0, 0, 0)


def test_a_mask_that_allows_no_token_raises_no_alarm_and_hides_nothing(models):
    with Engine(models["llama"], "heal") as engine:
        with spoiling(engine, "a", first_time(0), value=-math.inf, columns=slice(None)):
            engine.generate({"a": PAIR["b"]}, 1)
        assert outcome(engine) == (1, 1, 0)
        runner = runner_of(engine)
        everything = torch.arange(runner.vocab_size, device=runner.device)
        with mock.patch.object(runner, "masked_token_ids", everything):
            engine.generate({"a": PAIR["b"]}, 1)
            assert outcome(engine) == (1, 1, 0)
            with spoiling(engine, "a", first_time(0)):
                engine.generate({"a": PAIR["b"]}, 1)
        assert outcome(engine) == (2, 2, 0)


@pytest.mark.parametrize(("drafter", "is_used"), [("llama", True), ("drafter", False)])
def test_a_drafts_row_counts_only_if_a_token_comes_from_it(models, right, drafter, is_used):
    """The target accepts its own drafts, and rejects another's. Its rows come after those of "b"."""
    config = {"method": "draft_model", "model": models[drafter], "num_speculative_tokens": 2}
    with Engine(models["llama"], "heal", speculative_config=config) as engine:
        with spoiling(engine, "a", first_time(0), value=math.inf, row=2) as lengths:
            assert engine.generate(dict(reversed(PAIR.items())), NEW) == right
        assert lengths
        assert outcome(engine) == (is_used, is_used, 0)
        seen = [(each["request_id"][-1], each["position"]) for each in engine.events("damage")]
        assert seen == [("a", len(PAIR["a"]) + 1)] * is_used
