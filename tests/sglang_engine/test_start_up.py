"""What cannot be followed stops SGLang, by name."""

from unittest import mock

import pytest

from promises import PAGE
from sglang_engine.harness import Engine

REFUSED = "kvcanary cannot guard this engine of SGLang 1.0.1: "


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"pp_size": 2}, "pipeline parallelism"),
        ({"dcp_size": 2, "tp_size": 2}, "context parallelism"),
        ({"disaggregation_mode": "decode"}, "prefill-decode disaggregation"),
        ({"enable_unified_memory": True}, "--enable-unified-memory"),
        ({"enable_hisparse": True, "enable_lmcache": True}, "--enable-hisparse or --enable-lmcache"),
        ({"speculative_algorithm": "DFLASH"}, "speculation by DFLASH"),
        ({"device": "xpu"}, "the model is on xpu"),
    ],
)
def test_an_option_is_refused_before_the_weights_are_loaded(options, name):
    from sglang.srt.runtime_context import get_context

    from kvcanary.integrations.sglang._healing._support import check_options

    with get_context().override_server_args(device="cpu"):
        check_options()
    with (
        get_context().override_server_args(**{"device": "cpu"} | options),
        pytest.raises(RuntimeError, match=name),
    ):
        check_options()


def test_a_refusal_stops_the_scheduler(models):
    with pytest.raises(RuntimeError, match=f"{REFUSED}.*--enable-streaming-session.*Unset KVCANARY"):
        Engine(models["llama"], "heal", enable_streaming_session=True)


@pytest.mark.parametrize("fault", ["another slot", "nothing"])
def test_a_pool_that_stores_elsewhere_than_it_says_is_refused(models, fault):
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    original = MHATokenToKVPool.set_kv_buffer

    def store(pool, layer, slots, *args, **kwargs):
        if layer is not None:  # the model's own, as graphs are captured
            original(pool, layer, slots, *args, **kwargs)
        elif fault == "another slot":
            original(pool, layer, slots ^ 1, *args, **kwargs)

    with (
        mock.patch.object(MHATokenToKVPool, "set_kv_buffer", store),
        pytest.raises(RuntimeError, match="layer 0 in a layout"),
    ):
        Engine(models["llama"], "heal")


def test_a_hook_that_has_moved_is_named(monkeypatch):
    from sglang.srt.managers.scheduler import Scheduler

    from kvcanary.integrations.sglang import register

    monkeypatch.setenv("KVCANARY", "heal")
    monkeypatch.setattr(Scheduler, "run_batch", lambda self, work: None)
    with pytest.raises(SystemExit, match=r"Scheduler\.run_batch has no parameter batch"):
        register()


def test_the_pool_leaves_room_for_the_guard(models):
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

    budget, slot_bytes, sizes = 2**27, 4 * 2 * 64 * 4, {}
    for mode in ("off", "heal"):
        with (
            mock.patch.object(KVCacheConfigurator, "_profile_available_bytes", return_value=budget),
            Engine(models["llama"], mode, max_total_tokens=None) as engine,
        ):
            sizes[mode] = engine.scheduler.max_total_num_tokens * slot_bytes
            taken = sum(event["bytes"] for event in engine.events("started")) if mode == "heal" else 0
    assert budget - PAGE * slot_bytes <= sizes["off"] <= budget
    assert 0.98 * budget < sizes["heal"] + taken <= budget
