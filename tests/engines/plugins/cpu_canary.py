"""Lets SGLang's `--kv-canary` run on a CPU, which has neither device streams nor pinned memory."""

import types

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def _no_stream(device):
    return None


def _copy_now(cls, xs_device, *, d2h_stream):
    def copy(value):
        return value.detach().clone() if isinstance(value, torch.Tensor) else value

    host = {k: copy(v) for k, v in xs_device.items()} if isinstance(xs_device, dict) else copy(xs_device)
    return types.SimpleNamespace(wait=lambda: host)


def register():
    canary = "sglang.srt.kv_canary.runner"
    HookRegistry.register(f"{canary}.canary_manager.create_device_stream", _no_stream, HookType.REPLACE)
    HookRegistry.register(f"{canary}.future_tensor.FutureTensors.device_to_host", _copy_now, HookType.REPLACE)
