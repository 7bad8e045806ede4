"""What cannot be followed is refused by name, and nothing is touched when the switch is off."""

from unittest import mock

import pytest

from vllm_engine.harness import Engine


def test_off_hooks_nothing(models):
    with Engine(models["llama"], "off") as engine:
        assert not hasattr(engine.scheduler, "kvcanary")
        assert "update_from_output" not in vars(engine.scheduler)
        assert engine.core.collective_rpc(lambda worker: "execute_model" in vars(worker.model_runner)) == [
            False
        ]


def test_another_value_stops_the_engine_and_lists_the_modes(models):
    with pytest.raises(ValueError, match="KVCANARY: expected heal, fail, log, raise or off, got 'yes'"):
        Engine(models["llama"], "yes")


def test_a_model_with_no_attention(models):
    with pytest.raises(RuntimeError, match="keeps no attention cache"):
        Engine(models["recurrent"], "heal")


def test_pipeline_parallelism(models):
    from vllm import EngineArgs

    from kvcanary.integrations.vllm._support import check_config

    config = EngineArgs(
        models["llama"], pipeline_parallel_size=2, distributed_executor_backend="mp", nnodes=1
    )
    with mock.patch("vllm.platforms.current_platform.device_count", return_value=2):
        config = config.create_engine_config()
    with pytest.raises(RuntimeError, match="cannot follow pipeline parallelism"):
        check_config(config)


def test_a_hook_that_has_moved(monkeypatch):
    from vllm.v1.core.sched.scheduler import Scheduler

    from kvcanary.integrations.vllm import register

    monkeypatch.setenv("KVCANARY", "heal")
    monkeypatch.setattr(Scheduler, "_preempt_request", lambda self, request, timestamp: None)
    with pytest.raises(RuntimeError, match=r"Scheduler\._preempt_request has no parameter drop_stale_output"):
        register()
    monkeypatch.delattr(Scheduler, "_preempt_request")
    with pytest.raises(RuntimeError, match=r"vLLM 0\.35.*it has no Scheduler._preempt_request"):
        register()


def test_a_backend_that_writes_elsewhere_than_we_look(models):
    from kvcanary.integrations.vllm import _caches

    write = _caches._write_token

    def shifted(layer, spec, dtype, slot):
        write(layer, spec, dtype, slot ^ 1 if "layers.2" in layer.layer_name else slot)

    with (
        mock.patch.object(_caches, "_write_token", shifted),
        pytest.raises(RuntimeError, match=r"layers\.2.* layout"),
    ):
        Engine(models["llama"], "heal")
