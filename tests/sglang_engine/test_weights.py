"""Damaged weights fail the requests, and weights that change on purpose raise no alarm."""

import pickle
from unittest import mock

import pytest
import torch
from sglang.srt.managers import io_struct as io

from promises import PAIR, Answer, once, prompt
from sglang_engine.environment import TWO_RANKS
from sglang_engine.harness import Engine
from sglang_engine.rank import synchronize

NORM, EMBEDDINGS = "model.norm.weight", "model.embed_tokens.weight"
FAILED = Answer([], failed=True)


def runner_of(engine):
    return engine.scheduler.tp_worker.model_runner


@torch.inference_mode()
def change(engine, name, edit=torch.Tensor.neg_):
    synchronize()
    edit(runner_of(engine).model.get_parameter(name).data)
    synchronize()


def flip_unused_bit(embeddings):
    embeddings.view(torch.int32)[300, 5] ^= 1


def ask(engine):
    return engine.generate({"a": prompt(4, 0)}, 3)["a"]


def probe(engine):
    """The request that /health sends."""
    from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX

    return engine.generate({"probe": [0]}, 1, rid=HEALTH_CHECK_RID_PREFIX)["probe"]


def damaged(engine):
    return [name for event in engine.events("weights_damaged") for name in event["sources"]]


def succeed(engine, *messages):
    for message in messages:
        reply = engine.call(message)
        assert getattr(reply, "success", True), reply


@pytest.fixture(scope="module")
def right_and_wrong(models):
    with Engine(models["llama"], "off") as engine:
        right = ask(engine)
        change(engine, NORM)
        wrong = ask(engine)
    assert wrong.tokens != right.tokens
    return right, wrong


@pytest.mark.parametrize("overlap", [False, True], ids=["plain loop", "overlap"])
def test_a_changed_weight_fails_every_request(models, right_and_wrong, overlap):
    with Engine(
        models["llama"], "heal", overlap=overlap, environment={"KVCANARY_SCRUB_PERIOD": "64"}
    ) as engine:
        assert engine.events("started")[0]["sealed"] == len(list(runner_of(engine).model.parameters()))
        assert ask(engine) == right_and_wrong[0]
        fault = once(engine, "a", len(PAIR["a"]) + 2, lambda: change(engine, NORM))
        assert all(answer.failed for answer in engine.generate(PAIR, 8, each_turn=fault).values())
        assert [ask(engine), probe(engine)] == [FAILED] * 2
        assert (damaged(engine), engine.stats().faults) == ([NORM], 0)
        assert all("weights" in event["cause"] for event in engine.events("failed"))


@pytest.mark.skipif(not TWO_RANKS, reason="needs 2 GPUs")
def test_both_ranks_fail_what_one_has_found(models, right_and_wrong):
    with Engine(models["llama"], "heal", tp_size=2) as engine:
        succeed(engine, from_disk(models["llama"]))
        assert ask(engine) == right_and_wrong[0]
        change(engine, NORM)
        assert ([ask(engine), ask(engine)], damaged(engine)) == ([FAILED] * 2, [NORM])


def test_the_mode_log_names_the_tensor_once(models, right_and_wrong):
    with Engine(models["llama"], "log") as engine:
        change(engine, NORM)
        assert [ask(engine), ask(engine)] == [right_and_wrong[1]] * 2
        assert damaged(engine) == [NORM]


def test_a_scale_of_the_cache_that_is_reset(models):
    """SGLang gives attention its scales where a checkpoint is quantised. They are put in by hand here."""
    from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
    from sglang.srt.layers.radix_attention import RadixAttention

    original, name = RadixAttention.__init__, "model.layers.2.self_attn.attn.v_scale"

    def with_scales(layer, *args, **kwargs):
        original(layer, *args, **kwargs)
        layer.quant_method = BaseKVCacheMethod(None)
        layer.quant_method.create_weights(layer)
        layer.k_scale.fill_(0.5), layer.v_scale.fill_(0.5)

    with (
        mock.patch.object(RadixAttention, "__init__", with_scales),
        Engine(models["llama"], "heal") as engine,
    ):
        assert not ask(engine).failed
        change(engine, name, lambda scale: scale.fill_(1.0))
        assert (ask(engine), damaged(engine)) == (FAILED, [name])


def from_disk(path, **options):
    return io.UpdateWeightFromDiskReqInput(model_path=path, load_format="auto", **options)


def in_session(*messages):
    return [io.BeginWeightUpdateReqInput(), *messages, io.EndWeightUpdateReqInput()]


def test_every_kind_of_update_raises_no_alarm_and_the_seal_follows(models):
    """The transports are stand-ins, which hand SGLang the next norm, or load it where the transport would."""
    from sglang.srt.utils import MultiprocessingSerializer

    with Engine(models["llama"], "heal") as engine:
        runner = runner_of(engine)

        def new_norm(*_, **__):
            return [(NORM, torch.randn(128, generator=generator).to(runner.device))]

        def load(*_):
            runner.model.load_weights(new_norm())
            return True, ""

        generator, answers = torch.Generator().manual_seed(0), [ask(engine)]
        tensors = [pickle.dumps([(NORM, new_norm()[0][1].cpu())])]
        shapes = {"names": [NORM], "dtypes": ["float32"], "shapes": [[128]]}
        with (
            mock.patch.multiple(
                type(runner.weight_updater),
                receive_weights_from_distributed=new_norm,
                update_weights_from_ipc=load,
            ),
            mock.patch(
                "sglang.srt.managers.scheduler_components.weight_updater.current_platform",
                get_weight_update_handlers=lambda: {"mine": new_norm},
            ),
            mock.patch.object(MultiprocessingSerializer, "deserialize", pickle.loads),
        ):
            for messages in [
                [from_disk(models["retrained"])],
                in_session(io.UpdateWeightsFromTensorReqInput(serialized_named_tensors=tensors)),
                in_session(io.UpdateWeightsFromDistributedReqInput(**shapes)),
                in_session(io.PluginWeightUpdateReqInput(handler="mine", payload={})),
                [io.UpdateWeightsFromIPCReqInput(zmq_handles={})],
                [io.CheckWeightsReqInput(action="reset_tensors")],
            ]:
                succeed(engine, *messages)
                answers.append(ask(engine))
                assert not answers[-1].failed
                assert answers[-1] != answers[-2], messages
        succeed(engine, from_disk(models["llama"]))
        assert ask(engine) == answers[0]
        assert (damaged(engine), engine.stats().faults) == ([], 0)
        change(engine, NORM)
        assert ask(engine) == FAILED


def test_a_trainer_may_write_at_any_time_in_a_session(models, right_and_wrong):
    with Engine(models["llama"], "heal") as engine:
        succeed(engine, io.BeginWeightUpdateReqInput())
        for answer in right_and_wrong * 2:
            assert ask(engine) == answer
            change(engine, NORM)
        succeed(engine, io.EndWeightUpdateReqInput())
        assert (ask(engine), damaged(engine)) == (right_and_wrong[0], [])
        change(engine, NORM)
        assert ask(engine) == FAILED


def test_an_update_beside_running_requests(models):
    with Engine(models["llama"], "heal") as engine:
        update = from_disk(models["retrained"], flush_cache=False)
        messages = [io.PauseGenerationReqInput(mode="in_place"), update, io.ContinueGenerationReqInput()]
        pause = once(engine, "a", len(PAIR["a"]) + 2, lambda: list(map(engine.send, messages)))
        before = engine.generate(PAIR, 8)
        after = engine.generate(PAIR, 8, each_turn=pause)
        assert after != before
        assert not any(answer.failed for answer in after.values())
        assert (damaged(engine), engine.stats().violations_found, engine.stats().faults) == ([], 0, 0)


@pytest.fixture
def _no_scrub():
    with mock.patch("kvcanary.engine._weights.Seal.check"):
        yield


@pytest.mark.usefixtures("_no_scrub")
def test_damage_is_not_sealed_in_with_an_update(models):
    with Engine(models["llama"], "heal") as engine:
        change(engine, EMBEDDINGS, flip_unused_bit)
        succeed(engine, *in_session())
        assert (ask(engine), damaged(engine)) == (FAILED, [EMBEDDINGS])


@pytest.mark.usefixtures("_no_scrub")
@pytest.mark.parametrize("then", [[], in_session()], ids=["a request", "an update"])
def test_every_byte_is_checked_at_wake_up(models, right_and_wrong, then):
    """The memory stays where it is, and the test makes the damage."""
    with Engine(models["llama"], "heal") as engine:
        succeed(engine, io.ReleaseMemoryOccupationReqInput(), io.ResumeMemoryOccupationReqInput())
        assert ask(engine) == right_and_wrong[0]
        succeed(engine, io.ReleaseMemoryOccupationReqInput())
        change(engine, EMBEDDINGS, flip_unused_bit)
        succeed(engine, io.ResumeMemoryOccupationReqInput(), *then)
        assert (ask(engine), damaged(engine)) == (FAILED, [EMBEDDINGS])


def test_weights_that_sleep_discards_must_be_updated_before_a_request(models, right_and_wrong):
    """The memory saver is a stand-in, which zeroes one tensor."""

    def sleep(engine):
        succeed(engine, io.ReleaseMemoryOccupationReqInput())
        change(engine, NORM, torch.Tensor.zero_)
        succeed(engine, io.ResumeMemoryOccupationReqInput())
        assert not probe(engine).failed

    with (
        Engine(models["llama"], "heal") as engine,
        mock.patch.object(type(engine.scheduler.memory_saver_adapter), "enabled", True),
    ):
        sleep(engine)
        succeed(engine, from_disk(models["llama"]))
        assert (ask(engine), damaged(engine)) == (right_and_wrong[0], [])
        sleep(engine)
        assert (ask(engine), damaged(engine)) == (FAILED, [NORM])


def test_adapters_come_and_go_with_no_alarm(models, right_and_wrong):
    options = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["q_proj", "v_proj"]}
    with Engine(models["llama"], "heal", lora_backend="torch_native", **options) as engine:
        assert "LoRA adapters" in engine.events("started")[0]["unguarded"]
        mine = {"lora_name": "mine", "lora_id": "1"}
        succeed(engine, io.LoadLoRAAdapterReqInput(lora_path=models["adapter"], **mine))
        adapted = engine.generate({"a": prompt(4, 0)}, 3, extras={"a": {"lora_id": "1"}})["a"]
        succeed(engine, io.UnloadLoRAAdapterReqInput(**mine))
        assert ask(engine) == right_and_wrong[0] != adapted
        succeed(engine, *in_session())  # which checks every byte
        assert (adapted.failed, ask(engine).failed, damaged(engine), engine.stats().faults) == (
            False,
            False,
            [],
            0,
        )


def test_where_weights_are_not_sealed_the_start_up_line_says_so(models):
    with (
        mock.patch("kvcanary.engine._weights.Seal", side_effect=ValueError("too many axes")),
        Engine(models["llama"], "heal") as engine,
    ):
        assert engine.events("started")[0]["unguarded"] == ["weights and scales (too many axes)"]
        assert not ask(engine).failed
