"""Lets SGLang's canary run on a CPU, which has neither device streams nor pinned memory."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

Original = Callable[..., Any]


def create_stream(original: Original, device: torch.device) -> Any:
    return None if device.type == "cpu" else original(device)


def copy_to_host(original: Original, cls: type, xs_device: Any, *, d2h_stream: Any) -> Any:
    if d2h_stream is not None:
        return original(cls, xs_device, d2h_stream=d2h_stream)
    host = copy.deepcopy(xs_device)
    return SimpleNamespace(wait=lambda: host)
