"""DeepSeek V3.2's pool. The damage to the indexer is to its scales, so that other tokens are attended to."""

from unittest import mock

import pytest

from features import outcome
from promises import LONGER, NEW, PAGE, prompt
from sglang_engine.environment import HICACHE, ON_GPU, drafter
from sglang_engine.harness import Engine
from sglang_engine.sparse_attention import sparse_attention

OPTIONS = {"dtype": "bfloat16", "page_size": 2 * PAGE, "attention_backend": "triton"}
INDEXER = 1


@pytest.fixture(autouse=True)
def stand_in():
    with sparse_attention():
        yield


def ask(engine):
    return engine.generate({"hit": LONGER}, NEW)["hit"]


@pytest.mark.parametrize("feature", ["bf16", "fp8", "speculation"])
def test_a_damaged_latent_or_indexer_is_healed(models, feature):
    options = {
        "bf16": {},
        "fp8": {"kv_cache_dtype": "fp8_e4m3"},
        "speculation": drafter(models["llama"], 1),
    }[feature]
    tokens = prompt(2 * PAGE + 3, 50)

    def serve(engine):
        """A recomputed prompt rounds as a cold one does, which may choose other tokens than a hit."""
        answers = [engine.generate({"a": tokens}, 4)["a"] for _ in range(2)]
        for group in (0, INDEXER):
            engine.flush()
            engine.generate({"a": tokens}, 1)
            engine.overwrite(engine.page("a", PAGE), group=group)
            answers.append(engine.generate({"a": tokens}, 4)["a"])
        return answers

    with Engine(models["indexed"], "off", **OPTIONS | options) as engine:
        cold, hit, *damaged = serve(engine)
    assert hit.cached == 2 * PAGE
    assert not any(each in (cold, hit) for each in damaged)
    with Engine(models["indexed"], "heal", **OPTIONS | options) as engine:
        assert engine.events("started")[0]["layers"][:4] == [0, 1, 2, 3]
        assert (serve(engine), outcome(engine)[1:]) == ([cold, hit, cold, cold], (2, 0))


def test_a_dense_backend_leaves_the_indexer_unwritten_and_raises_no_alarm(models):
    with (
        mock.patch("kvcanary.integrations.sglang._healing._indexer._SPARSE_BACKENDS", ("dsa",)),
        mock.patch("sglang.srt.layers.attention.dsa.dsa_indexer.Indexer.__call__", return_value=None),
        Engine(models["indexed"], "raise", max_total_tokens=8 * PAGE, **OPTIONS) as engine,
    ):
        for seed in range(7):
            engine.generate({"a": prompt(PAGE + 5, seed)}, 2)
        assert outcome(engine) == (0, 0, 0)
        assert engine.stats().slots_checked > 0


def test_an_indexer_beside_recurrent_layers_is_refused(models):
    from kvcanary.integrations.sglang._healing._caches import read_caches

    with Engine(models["indexed"], "off", **OPTIONS) as engine:
        runner = engine.scheduler.tp_worker.model_runner
        with (
            mock.patch.object(runner, "token_to_kv_pool", mock.Mock(full_kv_pool=runner.token_to_kv_pool)),
            pytest.raises(RuntimeError, match="an indexer beside recurrent layers"),
        ):
            read_caches(engine.scheduler)


def test_the_sweep_evicts_it(models):
    with Engine(models["indexed"], "heal", **OPTIONS) as engine:
        right = ask(engine)
        engine.overwrite(engine.page("hit", 3 * PAGE), group=INDEXER)
        engine.sweep()
        (found,) = engine.events("damage")
        assert (found["position"], found["sources"][0]) == (3 * PAGE, "layers.0.indexer.scales")
        again = ask(engine)
        assert (again, outcome(engine)[1:]) == (right, (0, 0))
        assert again.cached < 3 * PAGE


@pytest.mark.skipif(ON_GPU, reason="its copies have a stand-in only on the CPU")
def test_an_indexer_that_is_left_out_of_a_load_from_the_host(models):
    def from_host(engine, faulty):
        for seed in range(3):
            engine.generate({"filler": prompt(4 * PAGE + 1, 70 + seed)}, 1)
            engine.rest()
        host = engine.scheduler.tree_cache.host_pool_group.get_pool("indexer")
        load = host.load_to_device_per_layer
        with mock.patch.object(host, "load_to_device_per_layer", side_effect=None if faulty else load):
            return ask(engine)

    options = OPTIONS | HICACHE | {"max_total_tokens": 10 * PAGE}
    with Engine(models["indexed"], "off", **options) as engine:
        cold, hit = ask(engine), from_host(engine, False)
        assert from_host(engine, True) not in (cold, hit)
    with Engine(models["indexed"], "heal", **options) as engine:
        ask(engine)
        loaded = from_host(engine, False)
        assert (loaded, loaded.cached, outcome(engine)) == (hit, 4 * PAGE, (0, 0, 0))
        assert (from_host(engine, True), outcome(engine)[1:]) == (cold, (1, 0))
