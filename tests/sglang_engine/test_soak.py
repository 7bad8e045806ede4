"""Mixed traffic under memory pressure, with HiCache or with recurrent states. KVCANARY_SOAK_STEPS sets how long."""

import itertools
import os
import random
from collections import Counter
from unittest import mock

import pytest

from promises import PAGE, Targets, prompt
from sglang_engine.environment import CORES, HICACHE, NO_BUFFER, ON_GPU, STATES, drafter
from sglang_engine.harness import Engine
from sglang_engine.rank import add_noise, edit_state

STEPS = int(os.environ.get("KVCANARY_SOAK_STEPS", "400"))
PAGES, LONGEST, END = 12, 12, 2
CROWDED = {
    "max_total_tokens": PAGES * PAGE,
    "chunked_prefill_size": 2 * PAGE,
    "enable_mixed_chunk": True,
}
OPTIONS = CROWDED | HICACHE
STATE_SLOTS = 18
HYBRID = CROWDED | STATES | {"max_mamba_cache_size": STATE_SLOTS}
LEAST_MARGIN = 0.05  # a recomputation rounds differently, so an answer counts only up to its first close call
variants = pytest.mark.parametrize(
    "variant",
    [{"core": CORES[-1]}, {"core": "python", "overlap": False, "hicache_write_policy": "write_back"}],
    ids=["overlap", "plain loop, write-back"],
)


def questions_for(model, **options):
    """Prompts that share prefixes, each with what an undamaged engine answers."""
    pick, count = random.Random(0), min(24 + STEPS // 100, 400)
    stems = [prompt(length, length) for length in (0, PAGE, 2 * PAGE + 5, 3 * PAGE)]
    prompts = {str(n): pick.choice(stems) + prompt(pick.randrange(1, PAGE + 1), n) for n in range(count)}
    extras = {name: {"return_logprob": True, "top_logprobs_num": 2} for name in prompts}
    with Engine(model, "off", **options) as engine:
        answers = engine.generate(prompts, LONGEST, extras=extras)
    clear = {
        name: len(list(itertools.takewhile(lambda top: top[0] - top[1] > LEAST_MARGIN, answer.top_logprobs)))
        for name, answer in answers.items()
    }
    return [(prompts[name], answers[name].tokens[:length]) for name, length in clear.items() if length]


@pytest.fixture(scope="module")
def questions(models):
    return questions_for(models["llama"])


@pytest.fixture(scope="module")
def hybrid_questions(models):
    return questions_for(models["mamba"], **STATES)


@pytest.fixture(autouse=True)
def _retractions():
    """Such short answers would never run out of room by themselves."""
    with mock.patch.multiple("sglang.srt.managers.scheduler", TEST_RETRACT=True, TEST_RETRACT_INTERVAL=7):
        yield


def damage_page(engine, pick, is_free, pages=PAGES):
    if is_free(page := pick.randrange(1, pages + 1)):
        pick.choice([engine.overwrite, engine.spoil_row])(page)


def damage_state_or_page(engine, pick, is_free):
    if pick.random() < 0.3:
        damage_page(engine, pick, is_free, PAGES - 1)
    else:
        edit_state(engine.scheduler, pick.randrange(1, STATE_SLOTS + 1), add_noise)


def soak(engine, questions, fault_rate, steps=STEPS, seed=1, damage=damage_page):
    pick, seen, waiting, targets = random.Random(seed), Counter(), {}, Targets()
    for step in range(steps + 1000):
        if step >= steps and not waiting:
            return seen
        # Every fourth stretch is quiet, which leaves room for the sweep.
        while step < steps and len(waiting) < 6 and step % 200 < 150:
            tokens, right = pick.choice(questions)
            right = right[: right.index(pick.choice(right)) + 1]
            by_token = pick.random() < 0.5 and END not in right
            ending = {"stop_token_ids": right[-1:]} if by_token else {"ignore_eos": True}
            name, extras = f"{step}-{len(waiting)}", {"cache_salt": pick.choice([None, None, "a"])}
            count = LONGEST if by_token else len(right)
            waiting[name] = engine.submit(name, tokens, count, extras=extras, **ending), right
        engine.step()
        for name, (answer, right) in list(waiting.items()):
            if answer.ended:
                del waiting[name]
                outcome = "right" if answer.tokens == right else "wrong"
                outcome = "failed" if answer.failed else "aborted" if answer.aborted else outcome
                seen["out of memory" if answer.error.startswith("Out of memory") else outcome] += 1
                if outcome == "wrong":
                    print(name, answer.tokens, "instead of", right)
        if waiting and pick.random() < 0.03:
            engine.abort(pick.choice(sorted(waiting)))
        if pick.random() < fault_rate:
            damage(engine, pick, lambda page: targets.take(page, waiting))
    raise AssertionError("some requests never ended")


@variants
def test_healthy_traffic_raises_no_alarm(models, questions, variant):
    with Engine(models["llama"], "heal", sweeps=True, **OPTIONS | variant) as engine:
        retirer, tree = engine.scheduler.request_retirer, engine.scheduler.tree_cache
        with (
            mock.patch.object(retirer, "retract", wraps=retirer.retract) as retract,
            mock.patch.object(tree, "init_load_back", wraps=tree.init_load_back) as load,
        ):
            seen, stats = soak(engine, questions, 0), engine.stats()
    print(dict(seen), stats)
    assert set(seen) == {"right", "aborted"}
    assert (stats.violations_found, stats.faults, stats.pages_unverified) == (0, 0, 0)
    assert retract.called
    assert load.called
    assert stats.hits_audited > 0
    assert stats.exits_audited >= seen["right"]


@variants
def test_under_random_faults_a_request_is_right_or_fails(models, questions, variant):
    with Engine(models["llama"], "off", **OPTIONS | variant) as engine:
        assert soak(engine, questions, 0.1, steps=100)["wrong"] > 0
    with Engine(models["llama"], "heal", sweeps=True, **OPTIONS | variant) as engine:
        seen, stats = soak(engine, questions, 0.1), engine.stats()
    print(dict(seen), stats)
    assert (seen["wrong"], stats.faults) == (0, 0)
    assert seen["right"] > seen["failed"] > 0
    assert stats.requests_healed > 0


@pytest.mark.parametrize(("branches", "page_size"), [(1, PAGE), (2, PAGE), (2, 1)])
def test_healthy_traffic_with_a_drafter_raises_no_alarm(models, questions, branches, page_size):
    options = OPTIONS | drafter(models["llama"], branches) | {"page_size": page_size}
    with Engine(models["llama"], "heal", sweeps=True, **options) as engine:
        seen, stats = soak(engine, questions, 0, steps=STEPS // 2), engine.stats()
    print(dict(seen), stats)
    assert set(seen) - {"out of memory"} == {
        "right",
        "aborted",
    }  # each branch of a tree takes pages of its own
    assert (stats.violations_found, stats.requests_failed, stats.faults) == (0, 0, 0)
    assert stats.hits_audited > 0


strategies = pytest.mark.parametrize(
    "variant",
    [
        {"core": CORES[-1]},
        {"core": "python", "mamba_radix_cache_strategy": "extra_buffer_lazy", "enable_mixed_chunk": False},
        {"overlap": False, "page_size": 1, "mamba_radix_cache_strategy": "extra_buffer"},
        NO_BUFFER | {"hybrid_cache_checkpoints_level": 3},
    ],
    ids=["extra buffer", "lazy", "plain loop", "no buffer"],
)


@strategies
def test_healthy_traffic_of_a_hybrid_model_raises_no_alarm(models, hybrid_questions, variant):
    with Engine(models["mamba"], "heal", sweeps=True, **HYBRID | variant) as engine:
        assert engine.events("started")[0]["state_layers"] == [0, 2]
        retirer, tree = engine.scheduler.request_retirer, engine.scheduler.tree_cache
        with (
            mock.patch.object(retirer, "retract", wraps=retirer.retract) as retract,
            mock.patch.object(tree, "_evict_device_leaf", wraps=tree._evict_device_leaf) as evict,
        ):
            seen, stats = soak(engine, hybrid_questions, 0), engine.stats()
        assert engine.events("damage") == []
    print(dict(seen), stats)
    assert set(seen) == {"right", "aborted"}
    assert (stats.violations_found, stats.requests_healed, stats.faults) == (0, 0, 0)
    assert retract.called
    assert evict.called
    assert stats.hits_audited > 10


@pytest.mark.parametrize(
    ("method", "branches", "variant"),
    [
        ("STANDALONE", 1, {}),
        ("NGRAM", 2, {"page_size": 1, "mamba_radix_cache_strategy": "extra_buffer"}),
        ("NGRAM", 2, NO_BUFFER),
        pytest.param(
            "STANDALONE",
            1,
            {"mamba_radix_cache_strategy": "extra_buffer_lazy", "enable_mixed_chunk": False},
            marks=pytest.mark.skipif(not ON_GPU, reason="SGLang overlaps speculation only on a GPU"),
        ),
    ],
    ids=["a chain", "n-grams", "no buffer", "lazy"],
)
def test_a_hybrid_model_with_speculation_raises_no_alarm(models, hybrid_questions, method, branches, variant):
    options = HYBRID | drafter(models["llama"], branches, method) | variant
    with Engine(models["mamba"], "heal", sweeps=True, **options) as engine:
        assert engine.events("started")[0]["state_layers"] == [0, 2]
        seen, stats = soak(engine, hybrid_questions, 0, steps=STEPS // 2), engine.stats()
        assert engine.events("damage") == []
    print(dict(seen), stats)
    assert set(seen) - {"out of memory"} == {"right", "aborted"}
    assert (stats.requests_failed, stats.faults) == (0, 0)
    assert stats.hits_audited > 0


@strategies
def test_under_random_faults_a_hybrid_models_request_is_right_or_fails(models, hybrid_questions, variant):
    with Engine(models["mamba"], "off", **HYBRID | variant) as engine:
        assert soak(engine, hybrid_questions, 0.2, steps=100, damage=damage_state_or_page)["wrong"] > 0
    with Engine(models["mamba"], "heal", sweeps=True, **HYBRID | variant) as engine:
        seen, stats = soak(engine, hybrid_questions, 0.2, damage=damage_state_or_page), engine.stats()
    print(dict(seen), stats)
    assert (seen["wrong"], stats.faults) == (0, 0)
    assert seen["right"] > seen["failed"]
    assert stats.requests_healed > 0
