"""Scores some rows of the head's product, in the dtype that the head gave them."""

import torch
from torch import Tensor

from kvcanary.logits._ops import softcap, token_logprobs, token_scores

_FP32 = torch.finfo(torch.float32)


def is_positive_float(value: float) -> bool:
    """Whether the kernels take it as a cap or a temperature."""
    return _FP32.tiny <= value <= _FP32.max


def score_chunk(
    product: Tensor,
    targets: Tensor,
    top_k: int,
    *,
    scale: float | None,
    cap: float | None,
    temperature: float,
    top_p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The logprobs of `targets`, then the top k's logprobs and ids. `product` is left as it is."""
    folded = _without_scale(scale, cap, temperature)
    if folded:
        logits, (cap, temperature) = product, folded
    else:
        room = product.new_empty(product.shape, dtype=torch.float32)
        logits, cap = softcap(product, cap, out=room, scale=scale), None

    if top_k or top_p < 1:
        return token_scores(logits, targets, top_k, cap=cap, temperature=temperature, top_p=top_p)[:3]
    # With nothing to search for, token_logprobs is quicker: it finds no rank and no entropy.
    logprobs = token_logprobs(logits, targets, cap=cap, temperature=temperature)
    return logprobs, logprobs[:, :0], targets[:, :0]


def _without_scale(
    scale: float | None, cap: float | None, temperature: float
) -> tuple[float | None, float] | None:
    """The cap and temperature that give the same distribution from unscaled logits, if the kernels take any.

    softcap(scale * x, cap) is scale * softcap(x, cap / scale).
    """
    scale = 1.0 if scale is None else float(scale)
    if scale <= 0:
        return None
    cap, temperature = None if cap is None else cap / scale, temperature / scale
    usable = is_positive_float(temperature) and (cap is None or is_positive_float(cap))
    return (cap, temperature) if usable else None
