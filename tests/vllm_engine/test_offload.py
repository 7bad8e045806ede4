"""Records go to the host and back with the pages of vLLM's own offloading connectors."""

import time
from unittest import mock

import pytest
import torch

from promises import LONGER, NEW, PAGE, SHARED, prompt
from vllm_engine.harness import Engine
from vllm_engine.host_copies import host_copies, host_memory

CHUNKED, SIMPLE = "OffloadingConnector", "SimpleCPUOffloadConnector"
TIERS = {
    "chunked": (CHUNKED, {}),
    "in the step": (CHUNKED, {"sync_load_budget_bytes": 2**30}),
    "two blocks a chunk": (CHUNKED, {"blocks_per_chunk": 2}),
    "simple": (SIMPLE, {}),
}


@pytest.fixture(autouse=True)
def _copies():
    with host_copies():
        yield


def start(model, mode, tier="chunked", *, room=2**22, among_others=False, more=None, **options):
    from vllm.config import KVTransferConfig

    name, extra = TIERS[tier]
    extra = extra | {"cpu_bytes_to_use": room} | (more or {})
    config = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}
    if among_others:
        config |= {
            "kv_connector": "MultiConnector",
            "kv_connector_extra_config": {"connectors": [config.copy()]},
        }
    return Engine(model, mode, kv_transfer_config=KVTransferConfig(**config), **options)


def leave_on_the_host(engine):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        engine.llm.llm_engine.step()
        if not engine.scheduler.has_requests() and engine.llm.reset_prefix_cache():
            return
    raise AssertionError("the stores do not end")


def spoil_the_host():
    for places in host_memory():
        places.view(torch.float32).neg_()


def flip_a_bit_on_the_host():
    places = host_memory()[2]
    places[int(places.any(1).nonzero()[0]), 0] ^= 1


def serve(engine, damage=spoil_the_host):
    answers = [engine.generate({"hit": LONGER}, NEW)["hit"]]
    for fault in (None, damage, None):
        leave_on_the_host(engine)
        if fault:
            fault()
        answers.append(engine.generate({"hit": LONGER}, NEW)["hit"])
    return answers


@pytest.mark.parametrize(
    ("kind", "tier", "options"),
    [
        *(("llama", tier, {}) for tier in TIERS),
        ("llama", "chunked", {"async_scheduling": True, "among_others": True}),
        ("windows", "chunked", {"async_scheduling": True}),
        ("windows", "simple", {"async_scheduling": True}),
        ("hybrid", "chunked", {}),
    ],
    ids=str,
)
def test_damage_on_the_host_is_found_at_the_load_and_healed(models, kind, tier, options):
    with start(models[kind], "off", tier, **options) as engine:
        cold, loaded, damaged, later = serve(engine)
    assert loaded.cached == 4 * PAGE
    assert cold == loaded != damaged
    assert cold != later
    with start(models[kind], "heal", tier, **options) as engine:
        answers = serve(engine)
        assert answers == [cold] * 4
        assert answers[1].cached == 4 * PAGE
        stats = engine.stats()
        assert (stats.requests_healed, stats.pages_unverified, stats.faults) == (1, 0, 0)
        assert {event["origin"] for event in engine.events("damage")} == {"offloaded"}
        assert not any("through the connector" in part for part in engine.events("started")[0]["unguarded"])


def test_one_bit_on_the_host_is_named(models):
    with start(models["llama"], "heal") as engine:
        serve(engine, flip_a_bit_on_the_host)
        (event,) = engine.events("damage")
        assert (event["layers"], event["position"], event["content"]) == ([2], 0, "one_bit")
        assert engine.stats().requests_healed == 1


@pytest.mark.parametrize("tier", ["chunked", "simple"])
def test_the_host_may_hold_another_computation_of_the_same_tokens(models, tier):
    with start(models["llama"], "raise", tier) as engine:
        model = engine.core.model_executor.driver_worker.model_runner.get_model().model
        engine.generate({"first": LONGER}, 2)
        leave_on_the_host(engine)
        before = [places.clone() for places in host_memory()]
        rounding = model.embed_tokens.register_forward_hook(lambda _, __, hidden: hidden + 1e-5)
        # Prompt logprobs make vLLM compute the prompt again. The host keeps its earlier copy.
        assert engine.generate({"again": LONGER}, 2, prompt_logprobs=1)["again"].cached == 0
        rounding.remove()
        leave_on_the_host(engine)
        assert all(
            torch.equal(old[used := old.any(1)], new[used])
            for old, new in zip(before, host_memory(), strict=True)
        )
        assert engine.generate({"hit": LONGER}, 2)["hit"].cached == 4 * PAGE
        assert engine.stats().pages_unverified == 0


@pytest.mark.parametrize(
    ("kind", "tier", "more"),
    [
        ("llama", "chunked", {"offload_prompt_only": False}),
        ("windows", "in the step", {}),
        ("llama", "simple", {"lazy_offload": True}),
        ("windows", "simple", {}),
    ],
    ids=str,
)
def test_no_false_alarm_while_blocks_and_places_are_reused(models, kind, tier, more):
    stems = [prompt(3 * PAGE, seed) for seed in range(7)]
    options = {"async_scheduling": True, "num_gpu_blocks_override": 12 if kind == "llama" else 18}
    with start(models[kind], "raise", tier, room=3 * 2**19, more=more, **options) as engine:
        loads = mock.patch.object(
            rank := worker_of(engine).rank, "restore_records", wraps=rank.restore_records
        )
        with loads as restored:
            for turn in range(8):
                picks = [stems[(turn * turn + 2 * nth + turn // 2) % 7] for nth in range(3)]
                engine.generate({str(n): stem + prompt(30, turn + n) for n, stem in enumerate(picks)}, 4)
        assert restored.call_count >= 3
        assert (engine.stats().pages_unverified, engine.stats().faults) == (0, 0)


def worker_of(engine):
    return engine.core.model_executor.driver_worker.model_runner.kvcanary


def test_blocks_beyond_the_room_for_records_are_unverified(models):
    with (
        mock.patch("kvcanary.integrations.vllm._carrier._MOST_HOST_BYTES", 2 * PAGE * (5 + 8) * 8),
        start(models["llama"], "raise") as engine,
    ):
        assert "offloaded blocks, while they are away" in engine.events("started")[0]["unguarded"][-1]
        engine.generate({"hit": LONGER}, 2)
        leave_on_the_host(engine)
        assert engine.generate({"near": [*SHARED, 7]}, 2)["near"].cached == 2 * PAGE
        assert engine.stats().pages_unverified == 0
        assert engine.generate({"hit": LONGER}, 2)["hit"].cached == 4 * PAGE
        assert engine.stats().pages_unverified == 2


def test_another_spec_may_be_lossy_so_its_pages_are_unverified(models):
    more = {"spec_name": "OwnSpec", "spec_module_path": "vllm_engine.host_copies"}
    with start(models["llama"], "raise", more=more) as engine:
        assert serve(engine, flip_a_bit_on_the_host)[2].cached == 4 * PAGE
        assert engine.stats().pages_unverified == 12
        assert "connector" in engine.events("started")[0]["unguarded"][-1]


def test_a_finding_resets_the_tier_only_once_its_loads_are_in_a_step(models):
    with start(models["llama"], "heal") as engine:
        right = engine.generate({"hit": LONGER}, NEW)
        leave_on_the_host(engine)
        connector, watch = engine.scheduler.connector, engine.scheduler.kvcanary.connector
        allocated = connector.update_state_after_alloc

        def find_damage_as_a_load_starts(request, blocks, count):
            allocated(request, blocks, count)
            if count:
                watch.purge(request.block_hashes[:1])

        with (
            mock.patch.object(connector, "update_state_after_alloc", find_damage_as_a_load_starts),
            mock.patch.object(connector, "reset_cache", wraps=connector.reset_cache) as reset,
        ):
            assert engine.generate({"hit": LONGER}, NEW) == right
        assert (reset.call_count, engine.stats().faults) == (1, 0)
