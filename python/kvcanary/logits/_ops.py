"""The fused kernels. Eager calls go straight to the native module; torch.compile sees registered ops."""

import math
from collections.abc import Callable
from numbers import Integral

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from kvcanary import _native
from kvcanary._arguments import expect_tensor


def softcap_(x: Tensor, cap: float) -> Tensor:
    """Replace `x`, of any shape, with `cap * tanh(x / cap)` and return it."""
    if is_compiling():
        torch.ops.kvcanary.softcap_(x, cap)
    else:
        _native.softcap_(x, cap)
        increment_version(x)  # or a backward pass that saved x would silently use the capped values
    return x


def softcap(
    x: Tensor,
    cap: float | None,
    *,
    out: Tensor | None = None,
    scale: float | None = None,
    vocab_size: int | None = None,
) -> Tensor:
    """`cap * tanh(scale * x / cap)` of the first `vocab_size` columns, in one pass.

    `x` is [vocab], [rows, vocab], or gathered shards [world, rows, shard], which give [rows, world * shard].
    The result has the dtype of `out`, or else of `x`. A cap of None only scales, crops and casts.
    """
    if out is None:
        out = _softcap_result(x, vocab_size)
    if is_compiling():
        torch.ops.kvcanary.softcap(x.detach(), out, cap, scale, vocab_size)
    else:
        _native.softcap(x, out, cap, scale, vocab_size)
        increment_version(out)
    return out


def token_logprobs(
    logits: Tensor, targets: Tensor, *, cap: float | None = None, temperature: float | Tensor | None = None
) -> Tensor:
    """`log_softmax(softcap(logits) / temperature)` at `targets`, in fp32 and in one read of the logits.

    `logits` is [rows, vocab], `targets` and the result are [rows] or [rows, k], and `temperature` is a number
    or a tensor [rows]. A target outside the vocabulary, such as -1 for padding, gives NaN.
    """
    expect_tensor(logits, "logits")
    expect_tensor(targets, "targets")
    each = None
    if isinstance(temperature, Tensor):
        each = temperature.detach().float()
        each = (each.expand(logits.shape[:1]) if each.ndim == 0 else each).contiguous()
        temperature = None
    if is_compiling():
        result: Tensor = torch.ops.kvcanary.token_logprobs(logits.detach(), targets, cap, temperature, each)
        return result
    return _token_logprobs(logits, targets, cap, temperature, each)


def _softcap_result(x: Tensor, vocab_size: int | None) -> Tensor:
    """Room for the result. Bad arguments get a harmless shape here and their error from the native module."""
    expect_tensor(x, "x")
    width = math.prod(x.shape[::2] if x.ndim == 3 else x.shape[-1:])
    if isinstance(vocab_size, (int, torch.SymInt, Integral, Tensor)) and 0 <= vocab_size <= width:
        width = vocab_size
    return x.new_empty((*x.shape[-2:-1], width))


def _token_logprobs_result(logits: Tensor, targets: Tensor, *_: object) -> Tensor:
    return logits.new_empty(targets.shape, dtype=torch.float32)


def _token_logprobs(
    logits: Tensor, targets: Tensor, cap: float | None, temperature: float | None, each: Tensor | None
) -> Tensor:
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError(f"logits: expected shape [rows, vocab] with vocab > 0, got {list(logits.shape)}")
    out = _token_logprobs_result(logits, targets)
    # torch's allocator keeps this safe across streams and graph captures.
    scratch = logits.new_empty(_native.token_logprobs_scratch_bytes(*logits.shape), dtype=torch.uint8)
    _native.token_logprobs(logits, targets, out, scratch, cap, temperature, each)
    return out


def _register(name: str, schema: str, kernel: Callable[..., object], fake: Callable[..., object]) -> None:
    # Without the tag, Inductor may hand over a layout whose rows are not packed.
    torch.library.define(name, schema, tags=(torch.Tag.needs_exact_strides,))
    torch.library.impl(name, "CompositeExplicitAutograd", kernel)
    torch.library.register_fake(name, fake)


_register("kvcanary::softcap_", "(Tensor(a!) x, float cap) -> ()", _native.softcap_, lambda *_: None)
_register(
    "kvcanary::softcap",
    "(Tensor x, Tensor(a!) out, float? cap, float? scale, SymInt? vocab_size) -> ()",
    _native.softcap,
    lambda *_: None,
)
_register(
    "kvcanary::token_logprobs",
    "(Tensor logits, Tensor targets, float? cap, float? temperature, Tensor? row_temperatures) -> Tensor",
    _token_logprobs,
    _token_logprobs_result,
)
