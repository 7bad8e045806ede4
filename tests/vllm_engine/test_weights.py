"""Damaged weights fail the requests and the health check, and weights that change on purpose raise no alarm."""

import contextlib
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from promises import Answer, prompt
from vllm_engine.harness import Engine

PROMPTS = {"a": prompt(4, 0)}
NORM = "model.norm.weight"


def model_of(engine):
    return engine.core.model_executor.driver_worker.model_runner.get_model()


@torch.inference_mode()
def multiply(model, name, factor):
    model.state_dict()[name].mul_(factor)


def ask(engine):
    return engine.generate(PROMPTS, 3)["a"]


def damaged(engine):
    return [name for event in engine.events("weights_damaged") for name in event["sources"]]


@pytest.fixture(scope="module")
def right_and_wrong(models):
    with Engine(models["llama"], "off") as engine:
        right = ask(engine)
        multiply(model_of(engine), NORM, -1)
        wrong = ask(engine)
    assert wrong.tokens != right.tokens
    return right, wrong


def test_a_changed_weight_fails_every_request(models, right_and_wrong):
    with Engine(models["llama"], "heal") as engine:
        assert ask(engine) == right_and_wrong[0]
        multiply(model_of(engine), NORM, -1)
        assert [ask(engine), ask(engine)] == [Answer([], failed=True)] * 2
        assert damaged(engine) == [NORM]
        assert ("weights_damaged", None, 1) in engine.core.kvcanary_totals()
        assert "weights" in engine.events("failed")[0]["cause"]


def test_the_mode_log_names_each_tensor_once(models, right_and_wrong):
    """A CPU's kernels read a copy of the scale, so only the weight changes the answer."""
    with Engine(models["llama"], "log") as engine:
        scale = next(name for name in model_of(engine).state_dict() if name.endswith("._v_scale"))
        for name in (NORM, scale):
            multiply(model_of(engine), name, -1)
        assert [ask(engine), ask(engine)] == [right_and_wrong[1]] * 2
        assert damaged(engine) == sorted([NORM, scale])


def test_updates_raise_no_alarm_and_the_seal_follows(models):
    weights = load_file(f"{models['llama']}/model.safetensors")
    embeddings = "model.embed_tokens.weight"
    with Engine(models["llama"], "heal") as engine:
        worker, answers = engine.core.model_executor.driver_worker, [ask(engine)]
        for update in (
            lambda: model_of(engine).load_weights([(embeddings, weights[embeddings].flip(0))]),
            lambda: worker.apply_model(lambda model: multiply(model, NORM, -1)),
            lambda: engine.llm.collective_rpc(lambda worker: multiply(worker.get_model(), NORM, -1)),
            lambda: worker.reload_weights(iter([(NORM, -weights[NORM])]), is_checkpoint_format=False),
        ):
            with torch.no_grad():
                update()
            answers.append(ask(engine))
            assert not answers[-1].failed
            assert answers[-1] != answers[-2], len(answers)
        assert (damaged(engine), engine.stats().faults) == ([], 0)
        # Damage that came before an update is not sealed in with it.
        multiply(model_of(engine), NORM, 2)
        engine.llm.collective_rpc(lambda worker: None)
        assert ask(engine).failed


@contextlib.contextmanager
def able_to_sleep(models):
    """The memory stays where it is, and the tests make the damage. No scrub would reach it in time."""

    def nothing(*_, **__):
        pass

    with (
        mock.patch("kvcanary.engine._weights.Seal.check"),
        mock.patch.multiple("vllm.v1.worker.gpu_worker.Worker", sleep=nothing, wake_up=nothing),
        Engine(models["llama"], "heal") as engine,
    ):
        yield engine


def flip_a_bit(engine):
    model_of(engine).model.embed_tokens.weight.data.view(torch.int32)[300, 5] ^= 1


@pytest.mark.parametrize(
    ("level", "then"), [(1, lambda _: None), (2, "get_model_inspection")], ids=["update", "none"]
)
def test_every_byte_is_checked_after_sleep(models, level, then):
    with able_to_sleep(models) as engine:
        right = ask(engine)
        engine.llm.sleep(level)
        engine.llm.wake_up()
        assert ask(engine) == right
        engine.llm.sleep(level)
        flip_a_bit(engine)
        engine.llm.wake_up()
        engine.llm.collective_rpc(then)
        assert ask(engine).failed
        assert damaged(engine) == ["model.embed_tokens.weight"]


def test_weights_that_sleep_has_discarded_wait_for_their_update(models):
    with able_to_sleep(models) as engine:
        right = ask(engine)
        engine.llm.sleep(2)
        multiply(model_of(engine), NORM, -1)
        engine.llm.wake_up()
        engine.llm.sleep(1)
        engine.llm.wake_up()
        engine.llm.apply_model(lambda model: multiply(model, NORM, -1))
        assert (ask(engine), damaged(engine)) == (right, [])


def test_where_weights_are_not_sealed_the_start_up_line_says_so(models):
    with (
        mock.patch("kvcanary.engine._weights.Seal", side_effect=ValueError("too many axes")),
        Engine(models["llama"], "heal") as engine,
    ):
        assert engine.events("started")[0]["unguarded"] == ["weights and scales (too many axes)"]


def test_an_adapter_raises_no_alarm(models):
    from vllm.lora.request import LoRARequest

    options = {"enable_lora": True, "max_lora_rank": 8, "dtype": "float16"}
    with Engine(models["llama"], "heal", **options) as engine:
        assert "LoRA adapters" in engine.events("started")[0]["unguarded"]
        lora = {"a": {"lora": LoRARequest("adapter", 1, models["adapter"])}}
        answers = [engine.generate(PROMPTS, 3, extras=lora)["a"], ask(engine)]
        assert answers[0] != answers[1]
        assert (damaged(engine), engine.stats().faults) == ([], 0)
