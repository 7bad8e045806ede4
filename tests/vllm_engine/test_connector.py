"""Beside a user's connector, whose pages come with no records."""

from unittest import mock

import pytest

from promises import LONGER, NEW, PAGE, PAIR, SHARED, once
from vllm_engine.connector import STORE, LayerwiseConnector
from vllm_engine.harness import Engine


def start(model, mode, *, kind="Dict", beside_steps=False, can_reset=True, **options):
    from vllm.config import KVTransferConfig

    STORE.clear()
    config = KVTransferConfig(
        kv_connector=f"{kind}Connector",
        kv_connector_module_path="vllm_engine.connector",
        kv_role="kv_both",
        kv_connector_extra_config={"beside_steps": beside_steps, "can_reset": can_reset},
    )
    return Engine(model, mode, kv_transfer_config=config, **options)


@pytest.mark.parametrize("beside_steps", [False, True], ids=["in the step", "beside the steps"])
@pytest.mark.parametrize("kind", ["llama", "windows"])
def test_loaded_pages_are_adopted_and_then_guarded(models, kind, beside_steps):
    def serve(engine):
        answers = [engine.generate({"hit": LONGER}, 4)]
        assert engine.llm.reset_prefix_cache()
        # All of one prompt is loaded, and another takes those pages from it and loads more.
        answers.append(engine.generate({"whole": SHARED, "hit": LONGER, "twin": LONGER}, 4))
        assert engine.llm.reset_prefix_cache()
        fault = once(
            engine, "hit", len(LONGER) + 1, lambda: engine.overwrite(engine.page("hit", 4 * PAGE - 1))
        )
        return [*answers, engine.generate({"hit": LONGER}, 4, each_turn=fault)]

    with start(models[kind], "off", beside_steps=beside_steps) as engine:
        cold, loaded, damaged = serve(engine)
    assert loaded["hit"].cached == 4 * PAGE
    assert cold["hit"] == loaded["hit"] != damaged["hit"]
    with start(models[kind], "heal", beside_steps=beside_steps) as engine:
        assert serve(engine) == [cold, loaded, cold]
        stats = engine.stats()
        assert (stats.requests_healed, stats.faults, len(engine.events("damage"))) == (1, 0, 1)
        assert stats.pages_unverified >= 7
        assert "connector" in engine.events("started")[0]["unguarded"][-1]


@pytest.mark.parametrize("kind", ["llama", "windows"])
def test_a_layer_that_is_read_before_it_has_landed(models, kind):
    def load(engine, late):
        engine.flush()
        for block in range(1, 30):  # as their last owners might have left them
            engine.overwrite(block)
        with mock.patch.object(LayerwiseConnector, "late", late):
            return engine.generate({"hit": LONGER, "twin": LONGER, "other": PAIR["b"][:9]}, 4)

    with start(models[kind], "off", kind="Layerwise", num_gpu_blocks_override=30) as engine:
        right = load(engine, None)
        assert load(engine, 1)["hit"] != right["hit"]
    with start(models[kind], "heal", kind="Layerwise", num_gpu_blocks_override=30) as engine:
        load(engine, None)
        loaded = load(engine, None)
        assert (loaded, loaded["hit"].cached, engine.stats().violations_found) == (right, 4 * PAGE, 0)
        assert load(engine, 1) == right
        assert (engine.stats().requests_healed, engine.stats().faults) == (2, 0)
        assert {(*each["layers"], each["origin"]) for each in engine.events("damage")} == {(1, "transferred")}


@pytest.mark.parametrize("can_reset", [True, False])
def test_what_was_computed_from_damage_does_not_come_back_from_the_connector(models, can_reset):
    def serve(engine):
        engine.generate({"first": [*SHARED, 7]}, 3)
        engine.overwrite(engine.page("first", 0))
        first = engine.generate({"hit": LONGER}, NEW)["hit"]
        assert engine.llm.reset_prefix_cache()
        return first, engine.generate({"hit": LONGER}, NEW)["hit"]

    with start(models["llama"], "off") as engine:
        right = engine.generate({"hit": LONGER}, NEW)["hit"]
        assert engine.llm.reset_prefix_cache(reset_connector=True)
        assert right not in serve(engine)
    with start(models["llama"], "heal", can_reset=can_reset) as engine:
        assert serve(engine) == (right, right)
        assert len(engine.events("kept_outside")) == (not can_reset)


def test_a_last_token_is_healed_after_the_connector_has_seen_the_request_finish(models):
    def serve(engine):
        fault = once(engine, "a", len(PAIR["a"]), lambda: engine.spoil_row(engine.page("a", 0)))
        return engine.generate({"a": PAIR["a"]}, 2, each_turn=fault)

    with start(models["llama"], "off") as engine:
        right = engine.generate({"a": PAIR["a"]}, 2)
        assert engine.llm.reset_prefix_cache(reset_connector=True)
        assert serve(engine) != right
    with start(models["llama"], "heal", scrub=False) as engine:
        assert serve(engine) == right
