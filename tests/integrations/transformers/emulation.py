"""Lets the CPU run the engine's async batching and offload, which ask for a GPU."""

import contextlib
import importlib
from types import SimpleNamespace

import torch


def engine_module(name):
    return importlib.import_module(f"transformers.generation.continuous_batching.{name}")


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


def emulate_streams(monkeypatch):
    io = engine_module("input_outputs")
    for name in ("input_outputs", "offloading_manager", "cache"):
        monkeypatch.setattr(engine_module(name), "torch", _TorchWithoutWaits())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(io, "create_device_stream", _Instant, raising=False)
    monkeypatch.setattr(io.ContinuousBatchingAsyncIOs, "_supported_device_types", ["cpu"], raising=False)


def stop_quickly(monkeypatch):
    """An engine collects garbage when it stops, which takes longer than a tiny model's whole run."""
    monkeypatch.setattr(engine_module("continuous_api"), "gc", SimpleNamespace(collect=lambda: 0))
