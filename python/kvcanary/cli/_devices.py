"""Which device a command runs on."""

import sys

import torch

from kvcanary import _native


def gpu_problem(ordinal: int) -> str | None:
    try:
        _native.check_gpu(ordinal)
    except RuntimeError as error:
        return str(error)
    return None


def best_device() -> torch.device:
    """The GPU, if there is one and this build can use it."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if problem := gpu_problem(torch.cuda.current_device()):
        print(f"kvcanary: using the CPU: {problem}", file=sys.stderr)
        return torch.device("cpu")
    return torch.device("cuda")
