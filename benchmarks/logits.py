"""Softcap beside SGLang's Triton kernels, and token_logprobs beside that softcap + log_softmax + gather."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType

import torch

from benchmarks import peer, timing
from benchmarks.report import Row
from kvcanary.logits import softcap, softcap_, token_logprobs

VOCAB, CAP = 262144, 30.0
# Both sides run at the memory limit, where repeats differ by about this much.
LEVEL = 0.98


def random_logits(rows: int, dtype: torch.dtype, device: str) -> torch.Tensor:
    return (torch.randn(rows, VOCAB, device=device) * 10).to(dtype)


def _in_place(sglang: ModuleType, name: str, x: torch.Tensor, speedup: float | None) -> Row:
    copy = x.clone()
    ours, theirs = partial(softcap_, x, CAP), partial(sglang.softcap_inplace_logits, copy, CAP)
    theirs()
    torch.testing.assert_close(ours(), copy)
    times = map(timing.device_time, (ours, theirs))
    return Row(f"softcap_, {len(x)} x {x.shape[1]} {name}", *times, speedup, bytes_moved=2 * x.nbytes)


def _widening(sglang: ModuleType, name: str, x: torch.Tensor, speedup: float | None) -> Row:
    out, other = torch.empty(2, x.shape[-2], x.numel() // x.shape[-2], device="cuda")
    kernel = sglang.gathered_softcap_logits if x.ndim == 3 else sglang.softcap_to_float32_logits
    ours, theirs = partial(softcap, x, CAP, out=out), partial(kernel, x, CAP, other)
    theirs()
    torch.testing.assert_close(ours(), other)
    times = map(timing.device_time, (ours, theirs))
    return Row(
        f"softcap, {len(out)} x {out.shape[1]} {name}", *times, speedup, bytes_moved=x.nbytes + out.nbytes
    )


def _host_times(sglang: ModuleType) -> Iterator[Row]:
    x, out = random_logits(1, torch.bfloat16, "cuda"), random_logits(1, torch.float32, "cuda")
    in_place = (lambda: softcap_(out, CAP), lambda: sglang.softcap_inplace_logits(out, CAP))
    yield Row("softcap_, host time", *map(timing.host_time, in_place), 2.5)
    widening = (lambda: softcap(x, CAP, out=out), lambda: sglang.softcap_to_float32_logits(x, CAP, out))
    yield Row("softcap, host time", *map(timing.host_time, widening), 2.5)


def _logprobs(sglang: ModuleType, rows: int) -> Row:
    x, wide = random_logits(rows, torch.bfloat16, "cuda"), torch.empty(rows, VOCAB, device="cuda")
    targets = torch.randint(VOCAB, (rows, 1), device="cuda")

    def theirs() -> torch.Tensor:
        sglang.softcap_to_float32_logits(x, CAP, wide)
        return wide.log_softmax(1).gather(1, targets)

    ours = partial(token_logprobs, x, targets, cap=CAP)
    torch.testing.assert_close(ours(), theirs(), rtol=0, atol=1e-4)
    times = map(timing.device_time, (ours, theirs))
    return Row(f"token_logprobs, {rows} x {VOCAB} bf16", *times, 5, bytes_moved=x.nbytes)


def rows() -> Iterator[Row]:
    peer.load()
    from sglang.kernels.ops.activation import softcap as sglang

    torch.manual_seed(0)
    halves = random_logits(256, torch.bfloat16, "cuda")
    yield _in_place(sglang, "fp32", random_logits(256, torch.float32, "cuda"), LEVEL)
    yield _widening(sglang, "bf16 to fp32", halves, LEVEL)
    yield _widening(sglang, "bf16 in 8 shards to fp32", halves.view(8, 256, -1), None)
    yield _in_place(sglang, "bf16", halves, None)
    yield from _host_times(sglang)
    for count in (1, 32, 256):
        yield _logprobs(sglang, count)
