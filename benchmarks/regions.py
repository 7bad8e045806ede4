"""The Seal and the check of logits, on the shapes of an 8B model."""

from collections.abc import Iterator

import torch

from benchmarks.report import Row
from benchmarks.timing import device_time, host_time, streaming_bandwidth
from kvcanary import Seal
from kvcanary.logits import non_finite_rows

LAYER = {
    "qkv": (6144, 4096),
    "out": (4096, 4096),
    "up": (28672, 4096),
    "down": (4096, 14336),
    "norm": (4096,),
}


def _streaming(case: str, microseconds: float, size: int) -> Row:
    return Row(case, microseconds, limit_us=size / (0.9 * streaming_bandwidth()) * 1e6, bytes_moved=size)


def _seal() -> Iterator[Row]:
    weights = {
        f"{layer}.{name}": torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for layer in range(32)
        for name, shape in LAYER.items()
    }
    size, seal = sum(weight.nbytes for weight in weights.values()), Seal(weights, on_violation="raise")
    yield _streaming(f"Seal.audit, {size / 1e9:.0f} GB", device_time(seal.audit, 11), size)
    yield Row("Seal.check", device_time(seal.check), bytes_moved=size // 1024)
    yield Row("Seal.check, host time", host_time(seal.check))
    seal.drain()


def rows() -> Iterator[Row]:
    yield from _seal()
    for count in (1, 64):
        logits = torch.randn(count, 128256, dtype=torch.bfloat16, device="cuda")
        time = device_time(lambda logits=logits: non_finite_rows(logits))
        yield Row(f"non_finite_rows, {count} x 128,256", time, bytes_moved=logits.nbytes)
