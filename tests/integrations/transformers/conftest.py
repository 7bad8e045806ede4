import gc
import importlib.util

import pytest
import torch

from integrations.transformers.emulation import emulate_streams, engine_module, stop_quickly

collect_ignore_glob = [] if importlib.util.find_spec("transformers") else ["test_*.py"]


@pytest.fixture(autouse=True)
def quick_stop(monkeypatch):
    stop_quickly(monkeypatch)


@pytest.fixture(autouse=True)
def inputs_in_order(monkeypatch):
    """The engine clears its inputs on the default stream, which its others do not wait for.

    On a busy GPU it then writes to the wrong slots and its tokens vary, guarded or not.
    """
    manager = engine_module("continuous_api").ContinuousBatchingManager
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


@pytest.fixture
def any_device(device, monkeypatch):
    """`device`, where the CPU also runs the engine's async batching and offload."""
    if device.type == "cpu":
        emulate_streams(monkeypatch)
    return device
