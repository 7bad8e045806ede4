"""Records follow pages to the host and back, and no tier keeps what was computed from damage."""

import contextlib
import functools
import time
from unittest import mock

import pytest
import torch

from promises import LONGER, NEW, PAGE, SHARED, prompt
from sglang_engine.environment import CORES, HICACHE
from sglang_engine.harness import Engine

pytestmark = pytest.mark.parametrize("core", CORES)
CACHED = 4 * PAGE


@pytest.fixture
def start(models, core, tmp_path):
    def start(mode, model="llama", *, storage=False, **options):
        if model == "window pools":
            options["attention_backend"] = "triton"
        if storage:
            folder = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path / mode)}
            options |= {
                "environment": folder,
                "hicache_storage_backend": "file",
                "hicache_storage_prefetch_policy": "wait_complete",
                "hicache_storage_backend_extra_config": '{"prefetch_threshold": 32}',
            }
        return Engine(models[model], mode, core=core, max_total_tokens=8 * PAGE, **HICACHE, **options)

    return start


def ask(engine, tokens=LONGER):
    return engine.generate({"hit": tokens}, NEW)["hit"]


def push_to_host(engine):
    for seed in range(3):
        engine.generate({"filler": prompt(4 * PAGE + 1, 70 + seed)}, 1)
        engine.rest()


def leave_only_storage(engine):
    while not engine.scheduler.is_fully_idle():
        time.sleep(0.01)
        engine.turn()
    engine.flush()


@torch.inference_mode()
def damage_host(engine):
    engine.scheduler.tree_cache.host_pool_group.get_pool("kv").v_buffer.mul_(-3)


@pytest.mark.parametrize("model", ["llama", "window pools"])
@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_damage_that_comes_on_the_host_is_found_at_the_load(start, policy, model):
    def run(engine, damage):
        engine.flush()
        ask(engine)
        push_to_host(engine)
        damage(engine)
        return ask(engine)

    with start("off", model, hicache_write_policy=policy) as engine:
        right = run(engine, id)
        assert right.cached == CACHED
        assert run(engine, damage_host) != right
    with start("heal", model, hicache_write_policy=policy) as engine:
        answer = run(engine, id)
        assert (answer, answer.cached) == (right, CACHED)
        assert (engine.stats().violations_found, engine.stats().pages_unverified) == (0, 0)
        assert run(engine, damage_host) == right
        assert (engine.stats().requests_healed, engine.stats().requests_failed) == (1, 0)
        push_to_host(engine)
        answer = ask(engine)
        assert (answer, answer.cached, engine.stats().requests_healed) == (right, CACHED, 1)


@contextlib.contextmanager
def landing_late(engine, layer):
    """That layer's copy is made only when the next is waited for."""
    from sglang.srt.managers.cache_controller import LayerLoadingEvent

    host, late = engine.scheduler.tree_cache.host_pool_group.get_pool("kv"), []
    copy, wait = host.load_to_device_per_layer_physical, LayerLoadingEvent.wait

    def copy_or_put_off(pool, places, slots, index, *args, **kwargs):
        make = functools.partial(copy, pool, places, slots, index, *args, **kwargs)
        if index != layer:
            return make()
        pool.v_buffer[layer][slots] = 30  # as their last owner left them
        return late.append(make)

    def wait_and_catch_up(event, index):
        wait(event, index)
        while index > layer and late:
            late.pop()()

    with (
        mock.patch.object(host, "load_to_device_per_layer_physical", copy_or_put_off),
        mock.patch.object(LayerLoadingEvent, "wait", wait_and_catch_up),
    ):
        yield


@pytest.mark.parametrize("overlap", [False, True], ids=["plain loop", "overlap"])
def test_a_layer_that_is_read_before_it_has_landed_is_found(start, overlap):
    def run(engine):
        right = ask(engine)
        push_to_host(engine)
        with landing_late(engine, 2):
            return right, ask(engine)

    with start("off", overlap=overlap) as engine:
        right, wrong = run(engine)
        assert wrong != right
    with start("heal", overlap=overlap) as engine:
        assert run(engine) == (right, right)
        (event,) = engine.events("damage")
        assert (event["layers"], event["origin"], event["page"]) == ([2], "offloaded", None)
        assert (ask(engine), engine.stats().requests_healed) == (right, 1)


@pytest.mark.parametrize("storage", [False, True], ids=["host", "storage"])
def test_no_tier_keeps_pages_that_were_computed_from_a_bad_hit(start, storage):
    def run(engine):
        engine.generate({"first": [*SHARED, 7]}, 2)
        engine.rest()
        engine.overwrite(engine.page("first", 0))
        ask(engine)
        (leave_only_storage if storage else push_to_host)(engine)
        return ask(engine)

    with start("off", storage=storage) as engine:
        wrong = run(engine)
    with start("fail", storage=storage) as engine:
        answer = run(engine)
        assert (answer.cached, engine.stats().requests_failed) == (0, 1)
        assert engine.events("kept_outside") == []
    assert wrong.cached == CACHED
    assert wrong.tokens != answer.tokens


def test_the_sweep_drops_host_copies_too(start):
    with start("heal") as engine:
        right = ask(engine)
        engine.overwrite(engine.page("hit", 0))
        engine.sweep()
        answer = ask(engine)
        assert (answer, answer.cached, engine.stats().requests_healed) == (right, 0, 0)


@pytest.mark.parametrize("model", ["llama", "window pools"])
def test_pages_from_storage_count_as_unverified_and_are_guarded_from_then_on(start, model):
    with start("heal", model, storage=True) as engine:
        *_, early_reads, storage = engine.events("started")[0]["unguarded"]
        assert ("before HiCache has loaded" in early_reads, "storage" in storage) == (model != "llama", True)
        right = ask(engine)
        leave_only_storage(engine)
        answer = ask(engine)
        assert (answer, answer.cached) == (right, CACHED)
        assert (engine.stats().violations_found, engine.stats().pages_unverified) == (0, CACHED // PAGE)
        engine.overwrite(engine.page("hit", 0))
        assert ask(engine) == right
        assert engine.stats().requests_healed == 1
