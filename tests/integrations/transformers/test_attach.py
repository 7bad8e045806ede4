"""Attaching, detaching and refusing."""

import copy
import gc
import re
import sys
import weakref

import pytest
import torch
import transformers
from transformers.generation.continuous_batching import PagedAttentionCache
from transformers.generation.continuous_batching.model_runner import ModelRunner

from integrations.transformers.harness import OLD_LAYOUT, Run, configs, prompt, tiny_model
from kvcanary.integrations.transformers import attach

PROMPTS = [prompt(9, 0), prompt(14, 1)]
VERSION = re.escape(f"transformers {transformers.__version__}")


@pytest.fixture
def model(device):
    return copy.deepcopy(tiny_model("llama", device))


def generate(model, **options):
    results = model.generate_batch(PROMPTS, progress_bar=False, **configs(new_tokens=4), **options)
    assert [result.error for result in results.values()] == [None, None]
    return [result.generated_tokens for result in results.values()]


def test_one_call_guards_every_engine_of_a_model_until_detached(model, caplog):
    with attach(model) as guard:
        assert generate(model) == generate(model)
    stats = guard.stats()
    assert (stats.slots_recorded, stats.exits_audited, guard.violations) == (2 * (9 + 14 + 2 * 3), 4, [])
    generate(model)
    assert guard.stats() == stats
    assert "nothing was checked" not in caplog.text


def test_a_persistent_manager_keeps_its_records(model):
    with attach(model) as guard:
        assert generate(model, persistent_manager=True) == generate(model, persistent_manager=True)
    assert guard.stats().hits_audited >= 2
    assert guard.violations == []
    generate(model, persistent_manager=True)
    assert guard.stats().exits_audited == 4
    with pytest.raises(RuntimeError, match="prefixes that were cached unguarded"):
        attach(model)


def test_a_serving_manager_gives_results_and_totals_without_being_stopped(any_device):
    model = tiny_model("llama", any_device)
    options = configs(use_async_batching=True)
    with attach(model) as guard, model.continuous_batching_context_manager(**options) as manager:
        for count in (1, 2):
            manager.add_request(PROMPTS[0])
            assert len(manager.get_result(timeout=30).generated_tokens) == 12
            assert guard.stats().exits_audited == count
    assert (guard.stats().hits_audited > 0, guard.violations) == (True, [])


def test_a_cancelled_request_leaves_no_trace(device):
    run = Run(tiny_model("llama", device), dict(zip("ab", PROMPTS, strict=True)))
    run.actions[3] = lambda: run.manager.cancel_request("a")
    run.actions[4] = lambda: run.manager.batch_processor.scheduler.add_waiting_request(again)
    again = transformers.generation.continuous_batching.RequestState("a", prompt(11, 5))
    assert sorted(run.guarded(scrub_period=1).tokens) == ["a", "b"]
    assert run.guard.violations == []


def test_a_stopped_engine_frees_its_cache(model):
    manager = model.init_continuous_batching(**configs())
    guard = attach(manager)
    manager.warmup()
    cache = weakref.ref(manager.batch_processor.cache)
    manager.add_request(PROMPTS[0])
    manager.start()
    manager.stop()
    gc.collect()
    assert guard.stats().steps == 12
    assert cache() is None


def test_a_destroyed_persistent_manager_goes_without_garbage_collection(model):
    with attach(model):
        generate(model, persistent_manager=True)
        processor = weakref.ref(model._cached_continuous_batching_manager.batch_processor)
        model.destroy_cached_continuous_batching_manager()
        assert processor() is None


@pytest.mark.skipif(OLD_LAYOUT, reason="5.17 cannot pause")
def test_records_follow_a_cache_that_a_pause_moves(any_device):
    run = Run(tiny_model("llama", any_device), {}, new_tokens=2).watch()
    manager, buffer = run.manager, run.processor.cache.cache_tensor
    with attach(manager) as guard:
        manager.start()
        manager.add_request(PROMPTS[0], request_id="before")
        manager.get_result(timeout=30)
        address = buffer.data_ptr()
        with manager.pause(release_memory=True):
            squatters = [torch.empty_like(buffer) for _ in range(8)]
        run.actions[run.turns + 1] = lambda: run.flip("after", 8, 1)
        manager.add_request(PROMPTS[0], request_id="after", max_new_tokens=9)
        manager.stop()
    assert buffer.data_ptr() != address, len(squatters)
    assert run.seen["hit"] == guard.stats().hits_audited == 1
    assert [(v.request_id, v.position, v.layers) for v in guard.violations] == [("after", 8, (1,))]


def test_a_wrapped_or_copied_model_is_guarded_as_itself(model):
    class Wrapper:
        def __getattr__(self, name):
            return getattr(model, name)

    with attach(Wrapper()) as guard:
        twin = copy.deepcopy(model)
        assert twin.init_continuous_batching(**configs()).model is twin
        generate(model)
    assert guard.stats().exits_audited == 2


def test_a_copy_made_while_guarded_can_be_guarded_later(model):
    with attach(model):
        twin = copy.deepcopy(model)
        with pytest.raises(RuntimeError, match="guarded already"):
            attach(twin)
    with attach(twin) as guard:
        generate(twin)
    assert guard.stats().exits_audited == 2


def test_checking_nothing_is_not_silent(model, caplog):
    with attach(model):
        model.generate(torch.tensor(PROMPTS[:1], device=model.device), max_new_tokens=1)
    assert "nothing was checked" in caplog.text


def test_bad_arguments(model):
    with pytest.raises(TypeError, match=r"engine: expected a model .* got str"):
        attach("gpt2")
    with pytest.raises(ValueError, match="on_violation"):
        attach(model, on_violation="ignore")
    with pytest.raises(ValueError, match="scrub_period"):
        attach(model, scrub_period=0)
    with attach(model), pytest.raises(RuntimeError, match="guarded already"):
        attach(model)
    with pytest.raises(RuntimeError, match="the model is on meta"):
        attach(model.to("meta"))


def test_a_running_manager_is_refused(model):
    with (
        model.continuous_batching_context_manager(**configs()) as manager,
        pytest.raises(RuntimeError, match="is running"),
    ):
        attach(manager)


@pytest.mark.parametrize(
    ("owner", "method", "reason"),
    [
        (ModelRunner, "compute_batch", "no model_runner.ModelRunner.compute_batch"),
        (PagedAttentionCache, "copy_cache" if OLD_LAYOUT else "perform_cache_copy", "unknown way"),
    ],
)
def test_another_release_is_refused_by_name(monkeypatch, owner, method, reason):
    monkeypatch.delattr(owner, method)
    with pytest.raises(RuntimeError, match=f"{VERSION}: .*{reason}"):
        attach(tiny_model("llama", "cpu"))


def test_an_unknown_allocator_serves_nothing():
    run = Run(tiny_model("llama", "cpu"), {"a": PROMPTS[0]}).watch()
    allocator = run.allocators()[0]
    allocator.__class__ = type("TreeAllocator", (type(allocator),), {})
    run.guarded()
    assert re.search(f"{VERSION}: .*TreeAllocator", run.results["a"].error)
    with pytest.raises(RuntimeError, match="TreeAllocator"):
        run.guard.detach()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=re.escape("`transformers` extra")):
        attach(object())
