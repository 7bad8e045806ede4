"""Healing on the engine's own paths, beyond what test_promises.py asks of every engine."""

import random

import pytest
import torch

from integrations.transformers.harness import LAYERS, PAGE, Run, prompt, spy, tiny_model
from integrations.transformers.test_faults import CROWD, TIGHT, TWO, both_modes
from integrations.transformers.test_healthy import SHARED
from kvcanary.integrations.transformers import _layout


def spoil(run, name, position, value=50.0):
    for layer in range(LAYERS):
        for part in (0, 1):
            run.row(name, position, layer, part).fill_(value)


def three_runs(model, prompts, fault, *, scrub_period=None, **options):
    """The healthy run and the healed one, having seen that the fault changes the tokens without us."""
    right = Run(model, prompts, **options).finish()
    fault(wrong := Run(model, prompts, **options).watch())
    made = {name: result.generated_tokens for name, result in wrong.finish().results.items()}
    assert made != right.tokens
    fault(healed := Run(model, prompts, **options).watch())
    healed.guarded(on_violation="heal", scrub_period=scrub_period)
    assert healed.guard.stats().faults == 0
    return right, healed


def at(turn, action):
    return lambda run: run.actions.update({turn: lambda: action(run)})


def assert_nothing_leaks(run):
    cache = run.processor.cache
    if hasattr(cache, "evict_cached_blocks"):
        cache.evict_cached_blocks()
        assert cache.compute_free_capacity() == 1
    else:
        assert cache.get_num_free_blocks() == cache.num_blocks


@both_modes
def test_a_result_that_is_not_streamed_is_healed_however_late_the_damage_is_found(any_device, overlap):
    options = {"use_async_batching": overlap, "return_logprobs": True}
    fault = at(4, lambda run: spoil(run, "bob", 2))
    right, healed = three_runs(tiny_model("llama", any_device), TWO, fault, **options)
    assert healed.tokens == right.tokens
    assert healed.results["bob"].logprobs == pytest.approx(right.results["bob"].logprobs, abs=1e-2)
    assert healed.results["bob"].prompt_ids == TWO["bob"]
    assert (healed.guard.stats().requests_healed, len(healed.outputs)) == (1, 2)
    assert_nothing_leaks(healed)


def test_tokens_from_before_the_damage_are_not_made_again(device):
    fault = at(8, lambda run: spoil(run, "bob", 2))
    right, healed = three_runs(tiny_model("llama", device), TWO, fault, scrub_period=1)
    assert healed.tokens == right.tokens
    assert healed.guard.stats().steps == 12 + 1


@both_modes
@pytest.mark.parametrize("kind", ["gemma2", "mistral"])
def test_a_sliding_window(any_device, kind, overlap):
    options = {"use_async_batching": overlap, "streaming": True, "scrub_period": 1}
    right, healed = three_runs(
        tiny_model(kind, any_device), TWO, at(3, lambda r: spoil(r, "bob", 13)), **options
    )
    assert healed.tokens == right.tokens
    assert healed.guard.stats().requests_healed == 1


def test_the_oldest_position_that_a_last_token_has_read_from_a_ring_is_audited(device):
    run = Run(tiny_model("mistral", device), {"bob": TWO["bob"]}, new_tokens=2)
    run.actions[1] = lambda: run.flip("bob", 5, 0)
    assert [violation.position for violation in run.guarded(scrub_period=None).guard.violations] == [5]


@both_modes
def test_a_wrong_table_entry_is_not_freed_twice(any_device, overlap):
    fault = at(3, lambda run: run.table("alice").__setitem__(1, run.table("bob")[1]))
    model, options = tiny_model("llama", any_device), {"use_async_batching": overlap, "streaming": True}
    right, healed = three_runs(model, TWO, fault, scrub_period="auto", **options)
    assert healed.tokens == right.tokens
    assert_nothing_leaks(healed)


@both_modes
@pytest.mark.parametrize("space", [0.0, 0.001], ids=["recompute", "offload"])
def test_requests_that_are_preempted(any_device, space, overlap):
    fault = at(2, lambda run: [spoil(run, name, 2) for name in CROWD])
    options = TIGHT | {"cpu_offload_space": space, "use_async_batching": overlap}
    right, healed = three_runs(tiny_model("llama", any_device), CROWD, fault, **options)
    assert healed.seen["offload" if space else "recompute"]
    assert healed.tokens == right.tokens
    assert_nothing_leaks(healed)


@both_modes
@pytest.mark.parametrize("mode", ["heal", "fail"])
def test_a_request_that_is_yet_to_be_forked_keeps_its_children(any_device, mode, overlap):
    options = {"copies": 3, "max_batch_tokens": 8, "use_async_batching": overlap}
    run = Run(tiny_model("llama", any_device), {"bob": prompt(30, 0)}, **options).watch()
    run.actions[1] = lambda: spoil(run, "bob", 2)
    run.guarded(on_violation=mode, scrub_period=1)
    assert sorted(output.request_id for output in run.outputs) == ["bob", "bob__child#0", "bob__child#1"]
    for result in run.results.values():
        assert len(result.generated_tokens) == 12 if mode == "heal" else "corrupt KV cache" in result.error
    assert len(run.guard.violations) == 1


@both_modes
def test_a_request_that_shares_the_page_does_not_publish_it_again(any_device, overlap):
    """One request's last audit finds the damage, and the other is about to fill a page."""
    model, prompts = tiny_model("llama", any_device), {"short": [*SHARED, 5], "long": [*SHARED, 6]}
    right = Run(model, prompts).finish().tokens
    for short in range(4, 4 + PAGE):
        run = Run(model, {}, use_async_batching=overlap).watch()
        run.manager.add_request(prompts["short"], "short", max_new_tokens=short)
        run.prompts = {"long": prompts["long"]}
        run.actions[3] = lambda run=run: spoil(run, "long", 2)
        run.guarded(on_violation="heal", scrub_period=None)
        assert run.tokens == {"short": right["short"][:short], "long": right["long"]}
        assert run.guard.stats().requests_healed == 2


@pytest.mark.parametrize("seed", range(8))
def test_random_faults_leave_each_request_right_or_failed(any_device, seed):
    rng = random.Random(seed)
    stems = [prompt(rng.choice([5, 9, 13]), stem) for stem in range(2)]
    prompts = {f"r{i}": rng.choice(stems) + prompt(rng.choice([1, 2, 6]), i) for i in range(6)}
    options = {
        "num_blocks": rng.choice([14, 20, 64]),
        "max_batch_tokens": rng.choice([5, 16, 24]),
        "cpu_offload_space": rng.choice([0.0, 0.001]),
        "use_async_batching": seed % 2 == 1,
        "streaming": seed % 4 > 1,
        "safety_margin": 0.0,
    }
    model, fired = tiny_model("llama", any_device), []
    right = Run(model, prompts, **options).finish().tokens
    run = Run(model, prompts, **options).watch()

    def fault():
        active = run.processor.scheduler.active_requests
        if names := [
            name for name, state in active.items() if state.position_offset and name in run._written
        ]:
            name = rng.choice(names)
            fired.append(spoil(run, name, rng.randrange(active[name].position_offset), 50.0 + len(fired)))

    run.actions = dict.fromkeys(range(3, 40, 9), fault)
    stats = run.guarded(on_violation="heal", scrub_period=rng.choice([1, 4])).guard.stats()
    assert sorted(output.request_id for output in run.outputs if output.is_finished()) == sorted(prompts)
    for name, result in run.results.items():
        assert "corrupt KV cache" in result.error if result.error else result.generated_tokens == right[name]
    assert (stats.faults, stats.requests_healed + stats.requests_failed > 0) == (0, True)
    assert_nothing_leaks(run)


def test_a_view_that_the_engine_does_not_write_is_refused(monkeypatch):
    layout = type(_layout.find_layout())
    groups = layout.groups

    def with_a_copy(self, cache):
        (group,) = groups(self, cache)
        group.layers[1]["layer1.v"] = group.layers[1]["layer1.v"].clone()
        return [group]

    monkeypatch.setattr(layout, "groups", with_a_copy)
    run = Run(tiny_model("llama", "cpu"), TWO).guarded(on_violation="heal")
    assert "does not store the layers [0, 1, 2] where" in run.results["bob"].error


def test_an_exception_from_a_callable_stops_the_engine(device):
    run = Run(tiny_model("llama", device), TWO)
    run.actions[5] = lambda: run.flip("bob", 0, 2)
    run.guarded(on_violation=lambda _: 1 / 0, scrub_period=None)
    assert [result.error for result in run.results.values()] == ["division by zero"] * 2
    assert run.guard.stats().faults == 0
    with pytest.raises(ZeroDivisionError):
        run.guard.detach()


@pytest.mark.skipif(
    not hasattr(_layout.engine_class("cache.PagedAttentionCache"), "restore_memory"),
    reason="5.17 cannot pause",
)
def test_healing_after_a_pause_has_moved_the_cache(any_device):
    model = tiny_model("llama", any_device)
    right = Run(model, TWO).finish().tokens
    run = Run(model, TWO, streaming=True).watch()
    cache, squatters = run.processor.cache, []

    def pause_once(original, **options):
        state = original(**options)
        return (*state[:2], run.turns == 4)

    def move():
        cache.release_memory()
        squatters.extend(torch.empty_like(cache.cache_tensor) for _ in range(8))

    address = cache.cache_tensor.data_ptr()
    spy(run.processor.distributed_helper, "tp_all_reduce_state", pause_once)
    run.processor.background_thread_status.pause_and_wait = move
    run.actions[7] = lambda: spoil(run, "bob", 2)
    assert run.guarded(on_violation="heal", scrub_period=1).tokens == right
    assert cache.cache_tensor.data_ptr() != address
    assert [(found.step, found.last_good_step) for found in run.guard.violations] == [(8, 7)]
