"""Weights are sealed inside `generate_batch`, and no change that a program makes on purpose raises an alarm."""

import copy
import json
import threading
from unittest import mock

import pytest
import torch

from integrations.transformers.emulation import engine_module
from integrations.transformers.harness import configs, prompt, tiny_model
from kvcanary.integrations.transformers import attach

PROMPTS = [prompt(9, 0), prompt(14, 1)]
NORM = "model.norm.weight"


@pytest.fixture
def model(any_device):
    return copy.deepcopy(tiny_model("llama", any_device))


@pytest.fixture
def events(tmp_path, monkeypatch):
    monkeypatch.setenv("KVCANARY_LOG", str(path := tmp_path / "events"))
    return lambda kind: [e for e in map(json.loads, path.read_text().splitlines()) if e["event"] == kind]


def generate(model, *, overlap=False, **options):
    """The tokens of each request, or its error."""
    settings = configs(new_tokens=8, use_async_batching=overlap)
    results = model.generate_batch(PROMPTS, progress_bar=False, **settings, **options)
    return [result.error or result.generated_tokens for result in results.values()]


def before_step(number, action):
    """On the engine's thread, which is to the guard as any other."""
    managers = engine_module("continuous_api").ContinuousBatchingManager
    original = managers._generation_step

    def step(manager):
        if manager.current_batch == number:
            wait = torch.get_device_module(manager.model.device).synchronize
            wait()
            action(manager)
            wait()
        original(manager)

    return mock.patch.object(managers, "_generation_step", step)


def copy_data(model):
    model.model.norm.weight.data.copy_(-model.model.norm.weight.data)


def load(model):
    model.load_state_dict({NORM: -model.model.norm.weight.data}, strict=False)


def replace(model):
    model.load_state_dict({NORM: -model.model.norm.weight.data}, strict=False, assign=True)


def train(model):
    weight = model.model.norm.weight
    weight.grad = 2 * weight.data
    torch.optim.SGD([weight], lr=1).step()


@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
def test_a_changed_weight_fails_the_requests(model, events, overlap):
    right = generate(model, overlap=overlap)
    with before_step(4, lambda _: copy_data(model)):
        assert generate(model, overlap=overlap) != right
    copy_data(model)
    with attach(model, on_violation="heal", scrub_period=64):
        assert generate(model, overlap=overlap) == right
        with before_step(4, lambda _: copy_data(model)):
            errors = generate(model, overlap=overlap)
    assert ["the weights that compute it are damaged" in error for error in errors] == [True, True]
    assert [event["sources"] for event in events("weights_damaged")] == [[NORM]]
    started = events("started")[0]
    assert started["sealed"] == len(list(model.parameters()))
    assert started["unguarded"] == ["buffers", "weights outside `generate_batch`"]


def test_what_the_scrub_has_not_reached_is_told_as_the_call_ends(model, events):
    def flip(_):
        model.lm_head.weight.data.view(torch.int32)[50, 3] ^= 1

    no_scrub = mock.patch("kvcanary.engine._weights.Seal.check")
    with attach(model, on_violation="heal"), no_scrub, before_step(4, flip):
        generate(model)
    assert [event["sources"] for event in events("weights_damaged")] == [["lm_head.weight"]]


@pytest.mark.parametrize("persistent", [False, True])
def test_updates_between_calls_raise_no_alarm_and_the_seal_follows(model, events, persistent):
    with attach(model, on_violation="fail") as guard:
        answers = [generate(model, overlap=True, persistent_manager=persistent)]
        for update in (copy_data, load, replace, train):
            update(model)
            answers.append(generate(model, overlap=True, persistent_manager=persistent))
        assert answers[::2] == [answers[0]] * 3
        assert answers[1::2] == [answers[1]] * 2 != [answers[0]] * 2
        assert (events("weights_damaged"), guard.stats().faults) == ([], 0)
        with before_step(4, lambda _: copy_data(model)):
            generate(model, overlap=True, persistent_manager=persistent)
        assert len(events("weights_damaged")) == 1


@pytest.mark.skipif(
    not hasattr(engine_module("continuous_api").ContinuousBatchingManager, "pause"),
    reason="5.17 cannot pause",
)
@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
def test_another_thread_may_pause_a_call_and_update(model, events, overlap):
    def update(manager):
        with manager.pause():
            copy_data(model)

    def ask_for_a_pause(manager):
        threading.Thread(target=update, args=(manager,)).start()
        while not manager.background_thread_status.is_pause_requested():
            pass

    right = generate(model, overlap=overlap)
    with attach(model, on_violation="fail") as guard, before_step(3, ask_for_a_pause):
        assert generate(model, overlap=overlap) != right
        assert (events("weights_damaged"), guard.stats().faults) == ([], 0)
        with before_step(6, lambda _: copy_data(model)):
            generate(model, overlap=overlap)
    assert len(events("weights_damaged")) == 1


@pytest.mark.parametrize("update", [load, train])
def test_a_write_that_torch_counts_needs_no_pause(model, events, update):
    right = generate(model)
    with attach(model, on_violation="fail") as guard, before_step(3, lambda _: update(model)):
        assert generate(model) != right
    assert (events("weights_damaged"), guard.stats().requests_failed, guard.stats().faults) == ([], 0, 0)


@pytest.mark.parametrize("mode", ["log", "raise", print])
def test_the_modes_that_only_watch_the_cache_seal_nothing(model, events, mode):
    with attach(model, on_violation=mode), before_step(3, lambda _: copy_data(model)):
        assert [type(tokens) for tokens in generate(model)] == [list, list]
    assert events("weights_damaged") == []
    assert events("started")[0]["unguarded"] == ["weights, which the program may change at any time"]


@pytest.mark.parametrize("after_a_call", [False, True])
def test_a_program_that_drives_the_manager_may_update_at_any_time(model, events, after_a_call):
    with attach(model, on_violation="fail"):
        if after_a_call:
            generate(model, persistent_manager=True)
        with (
            before_step(3, lambda _: copy_data(model)),
            model.continuous_batching_context_manager(**configs(new_tokens=8)) as manager,
        ):
            for tokens in PROMPTS:
                manager.add_request(tokens)
                assert manager.get_result(timeout=30).error is None
                copy_data(model)
    (started,) = events("started")
    assert (events("weights_damaged"), "sealed" in started) == ([], after_a_call)
