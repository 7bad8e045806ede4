"""Damaged weights fail the requests and the health check, and weights that change on purpose raise no alarm."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from promises import prompt
from vllm_engine.environment import ON_GPU
from vllm_engine.harness import Engine

pytestmark = pytest.mark.skipif(ON_GPU, reason="weights are sealed only on a CPU")

PROMPTS = {"a": prompt(4, 0)}
NORM, SCALE = "model.norm.weight", "model.layers.1.self_attn.attn._v_scale"
FP8 = {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}


def model_of(engine):
    return engine.core.model_executor.driver_worker.model_runner.get_model()


@torch.inference_mode()
def multiply(model, name, factor):
    model.state_dict()[name].mul_(factor)


def ask(engine):
    return engine.generate(PROMPTS, 3)["a"]


def damaged(engine):
    return [name for event in engine.events("weights_damaged") for name in event["sources"]]


@pytest.mark.parametrize(("mode", "name"), [("heal", NORM), ("log", SCALE)])
def test_a_changed_weight_or_scale(models, mode, name):
    with Engine(models["llama"], "off", **FP8) as engine:
        right = ask(engine)
        multiply(model_of(engine), name, -16)
        wrong = ask(engine)
        assert wrong.tokens != right.tokens
    with Engine(models["llama"], mode, **FP8) as engine:
        assert ask(engine) == right
        multiply(model_of(engine), name, -16)
        answers = [ask(engine), ask(engine)]
        assert damaged(engine) == [name]
        assert ("weights_damaged", None, 1) in engine.core.kvcanary_totals()
        if mode == "log":
            assert answers == [wrong, wrong]
        else:
            assert [(answer.failed, answer.tokens) for answer in answers] == [(True, [])] * 2
            assert "weights" in engine.events("failed")[0]["cause"]


def test_updates_and_adapters_raise_no_alarm_and_the_seal_follows(models):
    from vllm.lora.request import LoRARequest

    retrained = load_file(f"{models['retrained']}/model.safetensors")
    embeddings = "model.embed_tokens.weight"
    options = {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"}
    with Engine(models["llama"], "heal", **options) as engine:
        assert "LoRA adapters" in engine.events("started")[0]["unguarded"]
        lora = {"a": {"lora": LoRARequest("adapter", 1, models["adapter"])}}
        answers = [engine.generate(PROMPTS, 3, extras=lora)["a"], ask(engine)]
        assert answers[0] != answers[1]
        assert not damaged(engine)
    with Engine(models["llama"], "heal") as engine:
        worker, answers = engine.core.model_executor.driver_worker, [ask(engine)]
        for update in (
            lambda: model_of(engine).load_weights([(embeddings, retrained[embeddings])]),
            lambda: worker.apply_model(lambda model: multiply(model, NORM, -1)),
            lambda: engine.llm.collective_rpc(lambda worker: multiply(worker.get_model(), NORM, -1)),
            lambda: worker.reload_weights(iter([(NORM, -retrained[NORM])]), is_checkpoint_format=False),
        ):
            update()
            answers.append(ask(engine))
            assert not answers[-1].failed
            assert answers[-1] != answers[-2]
        assert (damaged(engine), engine.stats().faults) == ([], 0)
        # Damage that came before an update is not sealed in with it.
        multiply(model_of(engine), NORM, 2)
        engine.llm.collective_rpc(lambda worker: None)
        assert ask(engine).failed


def test_every_byte_is_checked_after_sleep(models):
    """A CPU's worker ignores both calls, so the test makes the damage. No scrub would reach it in time."""
    with mock.patch("kvcanary.engine._weights.Seal.check"), Engine(models["llama"], "heal") as engine:
        right = ask(engine)
        engine.llm.sleep()
        engine.llm.wake_up()
        assert ask(engine) == right
        engine.llm.sleep()
        model_of(engine).model.embed_tokens.weight.data.view(torch.int32)[300, 5] ^= 1
        engine.llm.wake_up()
        assert ask(engine).failed
        assert damaged(engine) == ["model.embed_tokens.weight"]


def test_where_weights_are_not_sealed_the_start_up_line_says_so(models):
    with (
        mock.patch("kvcanary.integrations.vllm._weights.REGION_DEVICES", ()),
        Engine(models["llama"], "heal") as engine,
    ):
        assert engine.events("started")[0]["unguarded"] == ["weights and scales"]
