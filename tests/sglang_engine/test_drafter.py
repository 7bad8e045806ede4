"""Damage to a drafter's pool changes no token. It costs accepted drafts for as long as the prefix stays cached."""

from unittest import mock

import pytest
import torch

from promises import LONGER, PAGE, once, prompt
from sglang_engine.environment import HICACHE, ON_GPU, drafter
from sglang_engine.harness import Engine

NEW, LAYERS, CACHED = 12, 4, 4 * PAGE


@pytest.fixture
def start(models):
    def start(mode, model="llama", branches=1, **options):
        return Engine(models[model], mode, **drafter(models["llama"], branches), **options)

    return start


def ask(engine, **options):
    return engine.generate({"hit": LONGER}, NEW, **options)["hit"]


def steps(answer):
    return len(set(answer.turns))


def damage(engine):
    engine.overwrite(engine.page("hit", PAGE), group="drafter")


def damaged_hit(engine, between=id):
    ask(engine)
    damage(engine)
    between(engine)
    return ask(engine)


def outcome(engine):
    stats = engine.stats()
    return stats.requests_healed, stats.requests_failed, stats.faults


@pytest.mark.parametrize("options", [{}, {"branches": 2}] + [{"overlap": False}] * ON_GPU, ids=str)
def test_a_damaged_prefix_is_recomputed_and_its_drafts_are_accepted_again(start, options):
    """On a CPU, SGLang never overlaps speculation."""
    with start("off", **options) as engine:
        right, slow = ask(engine), damaged_hit(engine)
        assert slow == right
        assert steps(slow) > steps(right) + 1
    with start("heal", **options) as engine:
        assert engine.events("started")[0]["layers"] == list(range(2 * LAYERS))
        ask(engine)
        assert engine.stats().violations_found == 0
        assert (damaged_hit(engine), outcome(engine)) == (right, (1, 0, 0))
        found = engine.events("damage")[0]
        assert found["layers"] == list(range(LAYERS, 2 * LAYERS))
        assert all(source.startswith("drafter.") for source in found["sources"])
        again = ask(engine)
        assert (again, again.cached, outcome(engine)) == (right, CACHED, (1, 0, 0))
        assert steps(again) <= steps(right) + 1


@pytest.mark.parametrize("recomputable", [True, False])
@pytest.mark.parametrize("scrub", [True, False], ids=["found as it runs", "found at its end"])
def test_no_request_fails_for_it(start, scrub, recomputable):
    """Not even one whose tokens have left since the damage came."""
    with start("heal", scrub=scrub) as engine:
        right = ask(engine)
        with mock.patch.object(
            engine.scheduler.kvcanary._requests, "can_recompute", return_value=recomputable
        ):
            late = ask(engine, each_turn=once(engine, "hit", len(LONGER) + 2, lambda: damage(engine)))
        assert (late, outcome(engine)) == (right, (recomputable, 0, 0))
        assert engine.stats().violations_found > 0
        assert (ask(engine), outcome(engine)) == (right, (recomputable, 0, 0))


def test_the_sweep_evicts_it(start):
    with start("heal") as engine:
        assert damaged_hit(engine, Engine.sweep).cached < 2 * PAGE
        assert engine.stats().violations_found > 0
        assert outcome(engine) == (0, 0, 0)


def test_beside_a_sliding_window(start):
    with start("heal", "window pools") as engine:
        right = ask(engine)
        assert (ask(engine), engine.stats().violations_found) == (right, 0)
        assert (damaged_hit(engine), outcome(engine)) == (right, (1, 0, 0))


def test_its_records_go_to_the_host_and_back(start):
    def from_host(engine, harm):
        for seed in range(3):
            engine.generate({"filler": prompt(4 * PAGE + 1, 70 + seed)}, 1)
            engine.rest()
        with torch.inference_mode():
            engine.scheduler.tree_cache.host_pool_group.get_pool("draft").v_buffer.mul_(-3 if harm else 1)
        return ask(engine)

    with start("heal", max_total_tokens=8 * PAGE, **HICACHE) as engine:
        right, loaded = ask(engine), from_host(engine, False)
        assert (loaded, loaded.cached, engine.stats().violations_found) == (right, CACHED, 0)
        assert (from_host(engine, True), outcome(engine)) == (right, (1, 0, 0))
