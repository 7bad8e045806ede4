"""SGLang's logprob functions, with their argument names, on token_scores."""

from typing import Any

import torch
from torch import Tensor

from kvcanary._arguments import expect_integer
from kvcanary.logits import TokenScores, token_scores

_MOST_TOP_K = 32
"""The end of token_scores' fast path."""


def _top(x: Tensor, k: int) -> tuple[TokenScores, Tensor]:
    """The scores with no target, and the values of `x` at their `top_ids`."""
    expect_integer(k, "the top k", 1, _MOST_TOP_K)
    scores = token_scores(x, x.new_empty((len(x), 0), dtype=torch.int64), k)
    return scores, x.gather(1, scores.top_ids)


def row_logsumexp_topk(x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's peak, the log of the sum of exp(x - peak), and its top k logits and their ids."""
    scores, top = _top(x, k)
    top = top.float()
    peak = top[:, 0]
    # Beside an infinite peak we give NaN. SGLang expects a finite sum, which gives the other tokens -inf.
    log_sum = scores.top[:, 0].neg().masked_fill_(peak.isinf(), 0)
    return peak, log_sum, top, scores.top_ids


def compute_row_log_normalizer(logits: Tensor) -> tuple[Tensor, Tensor]:
    """On the same kernel, so that a row's bits do not depend on whether another request wants a top k."""
    return row_logsumexp_topk(logits, 1)[:2]


def get_top_logprobs(
    logprobs: Tensor, top_logprobs_nums: list[int], no_copy_to_cpu: bool = False
) -> tuple[list[Any], list[Any]]:
    """SGLang's sampler has normalised these rows, so only the search is ours."""
    scores, top = _top(logprobs, max(top_logprobs_nums))

    def for_each_request(table: Tensor) -> list[Any]:
        rows = table if no_copy_to_cpu else table.tolist()
        return [row[:count] for row, count in zip(rows, top_logprobs_nums, strict=False)]

    return for_each_request(top), for_each_request(scores.top_ids)
