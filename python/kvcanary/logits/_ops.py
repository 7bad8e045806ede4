"""The fused kernels. Eager calls go straight to the native module; torch.compile sees registered ops."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from kvcanary import _native
from kvcanary._arguments import expect_integer, expect_tensor

_Number = TypeVar("_Number", int, float)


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
    temperature, each = _number_or_rows(temperature, logits, torch.float32)
    if is_compiling():
        result: Tensor = torch.ops.kvcanary.token_logprobs(logits.detach(), targets, cap, temperature, each)
        return result
    return _token_logprobs(logits, targets, cap, temperature, each)


class TokenScores(NamedTuple):
    """Floats are fp32 and integers int64."""

    logprobs: Tensor
    """One for each target."""
    top: Tensor
    """[rows, top_k]: the logprobs of the likeliest tokens, in order. Lower ids win ties."""
    top_ids: Tensor
    ranks: Tensor
    """[rows]: how many logits are at least the row's first target's, so 1 is the likeliest. 0 for no target."""
    entropy: Tensor
    """[rows], in nats."""


def token_scores(
    logits: Tensor,
    targets: Tensor,
    top_k: int = 5,
    *,
    cap: float | None = None,
    temperature: float | Tensor | None = None,
    keep_top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
) -> TokenScores:
    """`token_logprobs`, the `top_k` likeliest tokens, the target's rank and the entropy, in one read.

    `keep_top_k`, `top_p` and `min_p`, each a number or a tensor [rows], truncate in that order and renormalise,
    as a sampler does. A token that is left out gets -inf, and a row whose entry is out of range NaN.
    """
    expect_tensor(logits, "logits")
    expect_tensor(targets, "targets")
    _expect_logits(logits)
    expect_integer(top_k, "top_k", 0, logits.shape[1])
    if isinstance(keep_top_k, Tensor) and keep_top_k.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"keep_top_k: expected dtype int64 or int32, got {keep_top_k.dtype}")
    settings = (
        cap,
        *_number_or_rows(temperature, logits, torch.float32),
        *_number_or_rows(keep_top_k, logits, torch.int64),
        *_number_or_rows(top_p, logits, torch.float32),
        *_number_or_rows(min_p, logits, torch.float32),
    )
    if is_compiling():
        return TokenScores(*torch.ops.kvcanary.token_scores(logits.detach(), targets, top_k, *settings))
    return TokenScores(*_token_scores(logits, targets, top_k, *settings))


def _number_or_rows(
    setting: _Number | Tensor | None, logits: Tensor, dtype: torch.dtype
) -> tuple[_Number | None, Tensor | None]:
    """A registered op has no argument that may be either, so each such setting is two."""
    if not isinstance(setting, Tensor):
        return setting, None
    each = setting.detach().to(dtype)
    return None, (each.expand(logits.shape[:1]) if each.ndim == 0 else each).contiguous()


def _expect_logits(logits: Tensor) -> None:
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError(f"logits: expected shape [rows, vocab] with vocab > 0, got {list(logits.shape)}")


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
    _expect_logits(logits)
    out = _token_logprobs_result(logits, targets)
    # torch's allocator keeps this safe across streams and graph captures.
    scratch = logits.new_empty(_native.token_logprobs_scratch_bytes(*logits.shape), dtype=torch.uint8)
    _native.token_logprobs(logits, targets, out, scratch, cap, temperature, each)
    return out


_Scores = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def _token_scores_result(logits: Tensor, targets: Tensor, top_k: int, *_: object) -> _Scores:
    rows = logits.shape[0]
    return (
        _token_logprobs_result(logits, targets),
        logits.new_empty((rows, top_k), dtype=torch.float32),
        logits.new_empty((rows, top_k), dtype=torch.int64),
        logits.new_empty(rows, dtype=torch.int64),
        logits.new_empty(rows, dtype=torch.float32),
    )


def _token_scores(logits: Tensor, targets: Tensor, top_k: int, *settings: Any) -> _Scores:
    scores = _token_scores_result(logits, targets, top_k)
    # A shape that is about to be refused needs -1 bytes.
    scratch = logits.new_empty(max(_native.token_scores_scratch_bytes(*logits.shape), 0), dtype=torch.uint8)
    _native.token_scores(logits, targets, *scores, scratch, top_k, *settings)
    return scores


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
_register(
    "kvcanary::token_scores",
    "(Tensor logits, Tensor targets, SymInt top_k, float? cap, float? temperature, Tensor? row_temperatures, "
    "SymInt? keep_top_k, Tensor? row_keep_top_k, float? top_p, Tensor? row_top_p, float? min_p, Tensor? row_min_p)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _token_scores,
    _token_scores_result,
)
