"""An idle server finds and evicts damage before anyone hits it."""

from unittest import mock

import pytest

from promises import LONGER, NEW, PAGE, PAIR, SHARED, prompt
from sglang_engine.environment import CORES
from sglang_engine.harness import Engine

SWEEP = "kvcanary.integrations.sglang._healing._sweep"
cores = pytest.mark.parametrize("core", CORES)


def cached(engine, tokens):
    return engine.generate({"probe": [*tokens, 9]}, 1)["probe"].cached


@cores
@pytest.mark.parametrize("damage", ["overwrite", "spoil_row"])
def test_a_bad_prefix_goes_with_its_descendants_and_nothing_else(models, core, damage):
    branch = SHARED[:PAGE] + prompt(2 * PAGE, 9)

    def run(engine, harm=True):
        for name, tokens in {"first": LONGER, "branch": branch, "b": PAIR["b"]}.items():
            engine.generate({name: tokens}, 2)
        if harm:
            getattr(engine, damage)(engine.page("first", PAGE))
        engine.sweep()
        return engine.generate({"hit": LONGER}, NEW)["hit"]

    with Engine(models["llama"], "off", core=core) as engine:
        right = run(engine, harm=False)
        assert run(engine) != right
    with Engine(models["llama"], "heal", core=core) as engine:
        assert run(engine, harm=False).cached == right.cached
        assert engine.stats().violations_found == 0
        answer = run(engine)
        assert (answer, answer.cached) == (right, PAGE)
        assert (cached(engine, branch), cached(engine, PAIR["b"])) == (3 * PAGE, PAGE)
        assert [event["request_id"] for event in engine.events("damage")] == [None]
        assert (engine.stats().requests_healed, engine.stats().requests_failed) == (0, 0)


@cores
def test_the_window_pool_is_swept_too(models, core):
    with Engine(models["window pools"], "heal", core=core, attention_backend="triton") as engine:
        right = engine.generate({"first": LONGER}, 2)
        engine.overwrite(engine.page("first", 4 * PAGE - 1, 1), group=1)
        engine.sweep()
        assert [event["layers"] for event in engine.events("damage")] == [[0, 2]]
        assert engine.generate({"first": LONGER}, 2) == right
        assert engine.stats().requests_healed == 0


@cores
def test_a_round_reads_each_slot_once_and_a_request_waits_for_one_slice_at_most(models, core):
    slot_bytes = 4 * 2 * 64 * 4
    sizes = dict.fromkeys(("cpu", "cuda"), 20 * slot_bytes)
    with (
        mock.patch.dict(f"{SWEEP}._BYTES_PER_SLICE", sizes),
        Engine(models["llama"], "heal", core=core) as engine,
    ):
        for tokens in (LONGER, [*SHARED, *prompt(PAGE + 1, 9)], PAIR["a"]):
            engine.generate({"first": tokens}, 1)
        slices = engine.sweep()
        assert max(slices) == 20 * slot_bytes
        assert sum(slices) == 7 * PAGE * slot_bytes

        engine.sweep(turns=2)
        answer = engine.submit("b", PAIR["b"], 1)
        with (
            mock.patch(f"{SWEEP}.Sweep.is_due", return_value=True),
            mock.patch(f"{SWEEP}.Sweep.slice", side_effect=AssertionError) as another_slice,
        ):
            while not answer.ended:
                engine.step()
        assert not another_slice.called
        assert (len(answer.tokens), engine.stats().faults) == (1, 0)


@cores
def test_a_tree_that_changes_during_a_round_raises_no_alarm(models, core):
    sizes = dict.fromkeys(("cpu", "cuda"), 2**15)
    options = {"core": core, "max_total_tokens": 12 * PAGE}
    with (
        mock.patch.dict(f"{SWEEP}._BYTES_PER_SLICE", sizes),
        Engine(models["llama"], "heal", **options) as engine,
    ):
        swept = 0
        for seed in range(24):
            engine.generate({"a": prompt(seed % 3 * PAGE, seed % 2) + prompt(2 * PAGE + 1, seed + 5)}, 1)
            swept += sum(engine.sweep(turns=3))
        assert swept > 0
        assert (engine.stats().violations_found, engine.stats().faults) == (0, 0)


def test_the_mode_log_sweeps_and_evicts_nothing(models):
    with Engine(models["llama"], "log") as engine:
        engine.generate({"first": LONGER}, 2)
        engine.overwrite(engine.page("first", 0))
        engine.sweep()
        assert len(engine.events("damage")) == 1
        assert cached(engine, LONGER) == 4 * PAGE
