"""Each kind of recurrent layer, with and without speculation. test_states.py has more on short convolutions."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch

from features import outcome
from kvcanary.engine._report import Report
from promises import once, prompt
from vllm_engine.environment import ON_GPU
from vllm_engine.harness import Engine
from vllm_engine.test_states import checkpoint_of, state_group

DRAFTS, NEW = 3, 8
TOKENS = prompt(250, 11)
only_gpu = pytest.mark.skipif(not ON_GPU, reason="on a CPU, vLLM's own answers are wrong with this")
CASES = [
    ("mamba", False),
    ("delta net", False),
    ("delta net", True),
    pytest.param("mamba", True, marks=only_gpu),
    pytest.param("hybrid", True, marks=only_gpu),
]


def runner_of(engine):
    return engine.core.model_executor.driver_worker.model_runner


@contextlib.contextmanager
def start(models, kind, speculates, mode, **options):
    options.setdefault("async_scheduling", True)
    if kind == "delta net":
        options["dtype"] = "bfloat16"
    if kind == "mamba" and not ON_GPU:  # its scan takes one chunk
        options["max_num_batched_tokens"] = 32
    if speculates:
        options["speculative_config"] = {
            "method": "draft_model",
            "model": models["wide drafter" if kind == "delta net" else "drafter"],
            "num_speculative_tokens": DRAFTS,
        }
    with Engine(models[kind], mode, **options) as engine:
        engine.size, engine.known = state_group(engine)[1].block_size, []
        with drafting_from_known(engine) if speculates else contextlib.nullcontext():
            yield engine


def drafting_from_known(engine):
    """In turn, each number of a request's drafts are those of a sequence in `engine.known` that it starts."""
    runner, counts = runner_of(engine), itertools.cycle([1, 3, 0, 2, 3])
    states, original = runner.req_states, runner.speculator.propose

    def propose(inputs, *args, **kwargs):
        drafts = original(inputs, *args, **kwargs).clone()
        for own, row in zip(drafts, inputs.idx_mapping.tolist(), strict=False):
            tokens = states.all_token_ids.gpu[row, : int(states.total_len.gpu[row])].tolist()
            rest = next((each[len(tokens) :] for each in engine.known if each[: len(tokens)] == tokens), [])
            right = rest[: next(counts)]
            own[: len(right)] = torch.tensor(right, dtype=own.dtype)
        return drafts

    return mock.patch.object(runner.speculator, "propose", propose)


def learn(engine, prompts, new_tokens=NEW):
    answers = engine.generate(prompts, new_tokens)
    engine.known += [prompts[name] + answer.tokens for name, answer in answers.items()]


@torch.inference_mode()
def overwrite(engine, blocks, part=-1):
    """The temporal states, where there are any."""
    layers = runner_of(engine).compilation_config.static_forward_context
    for name, block in itertools.product(state_group(engine)[1].layer_names, blocks):
        state = layers[name].kv_cache[part][block]
        state.copy_(torch.randn(state.shape, generator=torch.Generator().manual_seed(0)) * 100)


def damaged_checkpoint(engine, faulty):
    engine.generate({"a": TOKENS[: engine.size + 2]}, 1)
    if faulty:
        overwrite(engine, [checkpoint_of(engine)])
    return engine.generate({"a": TOKENS[: engine.size + 2]}, 3)["a"]


def damaged_midway(engine, faulty):
    blocks = lambda: engine._tables["a"][state_group(engine)[0]]  # noqa: E731
    fault = once(engine, "a", 5, lambda: faulty and overwrite(engine, blocks()))
    return engine.generate({"a": TOKENS[:5]}, 4, each_turn=fault)["a"]


def rejected_drafts(engine, faulty):
    """The first step with drafts keeps the state after its last, though none was accepted."""
    state, calls = runner_of(engine).model_state, itertools.count()
    original = state.postprocess_state

    def keep(rows, kept, *args):
        original(rows, kept + DRAFTS * (faulty and next(calls) == 1), *args)

    with mock.patch.object(state, "postprocess_state", keep):
        return engine.generate({"a": TOKENS[:5]}, 5)["a"]


def resumed(engine, tokens):
    """In bf16 a prefill rounds otherwise than the steps that it replaces, and so may break a tie the other way."""
    return [
        tokens[:sent] + engine.generate({"a": TOKENS[:5] + tokens[:sent]}, len(tokens) - sent)["a"].tokens
        for sent in range(3)
    ]


@pytest.mark.parametrize(("kind", "speculates"), CASES)
def test_each_fault_is_healed(models, kind, speculates):
    scenarios = [damaged_checkpoint, damaged_midway] + [rejected_drafts] * speculates

    def run(engine, faulty):
        return [(engine.flush(), scenario(engine, faulty))[1] for scenario in scenarios]

    with start(models, kind, speculates, "off") as engine:
        right = run(engine, False)
        assert right[0].cached == engine.size
        allowed = [[right[0].tokens], *(resumed(engine, each.tokens) for each in right[1:])]
        assert not any(each.tokens in own for each, own in zip(run(engine, True), allowed, strict=True))
    with start(models, kind, speculates, "heal") as engine:
        assert engine.events("started")[0]["state_layers"] == [0, 2]
        assert all(each.tokens in own for each, own in zip(run(engine, True), allowed, strict=True))
        assert outcome(engine)[1:] == (len(scenarios), 0)
        found = {(each["part"], *each["reasons"]) for each in engine.events("damage")}
        found.discard(("state", "chain"))  # of the step that was in flight
        assert found == {("state", "bytes")} | ({("state", "position")} if speculates else set())


def test_an_audit_between_a_forward_and_its_sampling(models):
    """With a grammar, vLLM takes the last step's tokens there."""
    with start(models, "delta net", True, "raise") as engine:
        runner, original = runner_of(engine), runner_of(engine).sample_tokens

        def sample(*args):
            engine.scheduler.kvcanary._look_closer(Report(), list(engine.scheduler.requests))
            return original(*args)

        with mock.patch.object(runner, "sample_tokens", sample):
            engine.generate({"a": TOKENS[:5]}, 5)
        assert outcome(engine) == (0, 0, 0)
        assert runner.kvcanary.rank.steps > engine.stats().steps + 2


@pytest.mark.parametrize("caches", [True, False], ids=["prefix cache", "none"])
@pytest.mark.parametrize(("kind", "speculates"), CASES)
def test_every_way_across_the_end_of_a_block_is_silent(models, kind, speculates, caches):
    options = {"enable_prefix_caching": caches, "async_scheduling": caches}
    with start(models, kind, speculates, "raise", **options) as engine:
        prompts = {str(short): prompt((engine.size if caches else 8) - short, short) for short in range(7)}
        learn(engine, prompts)
        assert not caches or engine.llm.reset_prefix_cache()
        answers = engine.generate(prompts, NEW)
        assert not speculates or sum(len(set(each.turns)) < NEW for each in answers.values()) > 3
        later = engine.generate({name: prompts[name] + each.tokens for name, each in answers.items()}, 2)
        assert not caches or sum(each.cached >= engine.size for each in later.values()) > 3
        assert (outcome(engine), engine.stats().slots_without_history) == ((0, 0, 0), 0)
