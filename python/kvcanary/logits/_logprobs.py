"""One request's prompt logprobs, gathered a chunk of rows at a time."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from kvcanary._arguments import expect_integer, expect_number, integers
from kvcanary.logits._chunk import is_positive_float, score_chunk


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
    """Checks a request, then takes the head's product for its `rows` in order."""

    def __init__(
        self, request: LogprobRequest, name: str, rows: Tensor, vocab: int, device: torch.device
    ) -> None:
        if not isinstance(request, LogprobRequest):
            raise TypeError(f"{name}: expected a LogprobRequest, got {type(request).__name__}")
        expect_integer(request.start, f"{name}.start", 0, len(rows))
        expect_integer(request.top_k, f"{name}.top_k", 0, vocab)
        expect_number(request.temperature, f"{name}.temperature")
        expect_number(request.top_p, f"{name}.top_p")
        if not is_positive_float(request.temperature):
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
        # Columns: the next token, then the chosen ids.
        self._targets = torch.full((count, 1 + len(chosen)), -1, device=device)
        self._targets[: len(following), 0] = following.to(device)
        self._targets[:, 1:] = chosen.to(device)
        self._values = torch.empty_like(self._targets, dtype=torch.float32)
        self._top = self._values.new_empty((count, request.top_k))
        self._top_ids = self._targets.new_empty((count, request.top_k))

    def take(self, product: Tensor, scale: float | None, cap: float | None) -> None:
        """Score the next `len(product)` rows."""
        done = len(self.rows) - self.remaining
        rows = slice(done, done + len(product))
        self._values[rows], self._top[rows], self._top_ids[rows] = score_chunk(
            product,
            self._targets[rows],
            self._top.shape[1],
            scale=scale,
            cap=cap,
            temperature=float(self.request.temperature),
            top_p=float(self.request.top_p),
        )
        self.remaining -= len(product)

    def result(self) -> Logprobs:
        return Logprobs(
            next_tokens=self._values[: self._following, 0].contiguous(),
            top=self._top,
            top_ids=self._top_ids,
            chosen=self._values[:, 1:].contiguous(),
        )


def scored_rows(scorers: Sequence[Scorer | None], device: torch.device) -> Tensor:
    """All the scorers' rows of the hidden states, in order."""
    none = torch.empty(0, dtype=torch.int64, device=device)
    return torch.cat([none, *(scorer.rows for scorer in scorers if scorer)])


def _token_ids(values: Tensor | Sequence[int], name: str, vocab: int) -> Tensor:
    ids = integers(values, name)
    # Checking ids on a GPU would wait for it. There the kernel answers a bad one with NaN.
    if ids.is_cpu and len(bad := ids[(ids < -1) | (ids >= vocab)]):
        raise ValueError(f"{name}: expected ids from 0 to {vocab - 1}, or -1 for none, got {int(bad[0])}")
    return ids
