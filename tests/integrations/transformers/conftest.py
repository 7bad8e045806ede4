import contextlib
import gc
import importlib
import importlib.util
from types import SimpleNamespace

import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("transformers") else ["test_*.py"]


def _engine_module(name):
    return importlib.import_module(f"transformers.generation.continuous_batching.{name}")


@pytest.fixture(autouse=True)
def quick_stop(monkeypatch):
    """An engine collects garbage when it stops, which takes longer than a tiny model's whole run."""
    monkeypatch.setattr(_engine_module("continuous_api"), "gc", SimpleNamespace(collect=lambda: 0))


@pytest.fixture(autouse=True)
def inputs_in_order(monkeypatch):
    """The engine clears its inputs on the default stream, which its others do not wait for.

    On a busy GPU it then writes to the wrong slots and its tokens vary, guarded or not.
    """
    manager = _engine_module("continuous_api").ContinuousBatchingManager
    original = manager._generation_step

    def step(self):
        if self.model.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        original(self)

    monkeypatch.setattr(manager, "_generation_step", step)


@pytest.fixture
def graphs_freed():
    """Left to chance, an engine's graph pool could be freed during another test's capture, which aborts."""
    yield
    gc.collect()


class _Instant:
    """A stream or an event of a device that does everything at once."""

    def __init__(self, *_, **__):
        pass

    def record_event(self, *_):
        return self

    wait_event = synchronize = record_event


class _TorchWithoutWaits:
    Event = _Instant
    cuda = SimpleNamespace(
        is_available=lambda: True, Stream=_Instant, Event=_Instant, stream=contextlib.nullcontext
    )

    def __getattr__(self, name):
        return getattr(torch, name)

    def empty(self, *shape, pin_memory=False, **options):
        return torch.empty(*shape, **options)


@pytest.fixture
def any_device(device, monkeypatch):
    """`device`, where the CPU also runs the engine's async batching and offload, which ask for a GPU."""
    if device.type == "cpu":
        io = _engine_module("input_outputs")
        for name in ("input_outputs", "offloading_manager", "cache"):
            monkeypatch.setattr(_engine_module(name), "torch", _TorchWithoutWaits())
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        monkeypatch.setattr(io, "create_device_stream", _Instant, raising=False)
        monkeypatch.setattr(io.ContinuousBatchingAsyncIOs, "_supported_device_types", ["cpu"], raising=False)
    return device
