"""One request's prompt logprobs, gathered a chunk of rows at a time."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from kvcanary._arguments import expect_integer, expect_number, integers
from kvcanary.logits._ops import token_logprobs

# Finding a nucleus takes about 50 bytes a logit, so it goes in smaller steps than the chunk.
_NUCLEUS_LOGITS = 2**23


@dataclass(frozen=True, eq=False)
class LogprobRequest:
    """What one request wants to know at each of its positions from `start` on."""

    next_tokens: Tensor | Sequence[int] | None = None
    """The token that follows each of those positions. The last position's may be left out."""
    _: KW_ONLY
    start: int = 0
    top_k: int = 0
    token_ids: Tensor | Sequence[int] = ()
    temperature: float = 1.0
    top_p: float = 1.0


@dataclass(frozen=True, eq=False)
class Logprobs:
    """One request's results: a row for each position, fp32 but for the ids."""

    next_tokens: Tensor
    """One for each of the request's `next_tokens`."""
    top: Tensor
    """[positions, top_k], likeliest first."""
    top_ids: Tensor
    chosen: Tensor
    """[positions, len(token_ids)]."""


class Scorer:
    """Checks a request, then takes the logits of its `rows` in order."""

    def __init__(
        self, request: LogprobRequest, name: str, rows: Tensor, vocab: int, device: torch.device
    ) -> None:
        if not isinstance(request, LogprobRequest):
            raise TypeError(f"{name}: expected a LogprobRequest, got {type(request).__name__}")
        expect_integer(request.start, f"{name}.start", 0, len(rows))
        expect_integer(request.top_k, f"{name}.top_k", 0, vocab)
        expect_number(request.temperature, f"{name}.temperature")
        expect_number(request.top_p, f"{name}.top_p")
        fp32 = torch.finfo(torch.float32)
        if not fp32.tiny <= request.temperature <= fp32.max:
            raise ValueError(
                f"{name}.temperature: expected a positive, finite number, got {request.temperature}"
            )
        if not 0 < request.top_p <= 1:
            raise ValueError(f"{name}.top_p: expected more than 0 and at most 1, got {request.top_p}")
        self.request = request
        self.rows = rows[request.start :]
        self.remaining = count = len(self.rows)

        chosen = _token_ids(request.token_ids, f"{name}.token_ids", vocab)
        given = request.next_tokens
        following = _token_ids(() if given is None else given, f"{name}.next_tokens", vocab)
        if given is not None and len(following) not in (count, count - 1):
            raise ValueError(
                f"{name}.next_tokens: expected one for each of the {count} positions from start, "
                f"or one fewer, got {len(following)}"
            )
        self._following = len(following)
        # Columns: the next token, the top k, the chosen ids.
        self._top = slice(1, 1 + request.top_k)
        self._targets = torch.full((count, self._top.stop + len(chosen)), -1, device=device)
        self._targets[: len(following), 0] = following.to(device)
        self._targets[:, self._top.stop :] = chosen.to(device)
        self._values = torch.empty_like(self._targets, dtype=torch.float32)

    def take(self, logits: Tensor) -> None:
        """Score the next `len(logits)` rows, which this may overwrite."""
        done = len(self.rows) - self.remaining
        rows = slice(done, done + len(logits))
        request = self.request
        if request.top_p < 1:
            for part in torch.split(logits, max(_NUCLEUS_LOGITS // logits.shape[1], 1)):
                _keep_nucleus(part, request.temperature, request.top_p)
        if request.top_k:
            self._targets[rows, self._top] = logits.topk(request.top_k).indices
        self._values[rows] = token_logprobs(logits, self._targets[rows], temperature=request.temperature)
        self.remaining -= len(logits)

    def result(self) -> Logprobs:
        return Logprobs(
            next_tokens=self._values[: self._following, 0].contiguous(),
            top=self._values[:, self._top].contiguous(),
            top_ids=self._targets[:, self._top].contiguous(),
            chosen=self._values[:, self._top.stop :].contiguous(),
        )


def _token_ids(values: Tensor | Sequence[int], name: str, vocab: int) -> Tensor:
    ids = integers(values, name)
    # Checking ids on a GPU would wait for it. There the kernel answers a bad one with NaN.
    if ids.is_cpu and len(bad := ids[(ids < -1) | (ids >= vocab)]):
        raise ValueError(f"{name}: expected ids from 0 to {vocab - 1}, or -1 for none, got {int(bad[0])}")
    return ids


def _keep_nucleus(logits: Tensor, temperature: float, top_p: float) -> None:
    """Mask all but the fewest likeliest tokens whose probability reaches `top_p`. Lower ids win ties."""
    ranked, order = logits.sort(dim=1, descending=True, stable=True)
    # fp64, or the sum's rounding would move the edge by many tokens.
    mass = ranked.double().div_(temperature).softmax(1).cumsum_(1)
    ranked[:, 1:].masked_fill_(mass[:, :-1] >= top_p, -math.inf)
    logits.scatter_(1, order, ranked)
