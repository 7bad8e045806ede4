"""Scores some rows of the head's product, in the dtype that the head gave them."""

import math

import torch
from torch import Tensor

from kvcanary.logits._ops import softcap, token_logprobs, token_scores

# The devices on which token_scores finds the top k and the nucleus. Its CUDA kernels have not yet run on a
# GPU, so there torch's topk and sort do.
_FUSED_ON = ("cpu",)
# Sorting for a nucleus takes about 50 bytes a logit, so it goes in smaller steps than the chunk.
_NUCLEUS_LOGITS = 2**23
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
    fused = product.device.type in _FUSED_ON
    sorting = top_p < 1 and not fused
    # A sort masks its logits, which must come after the cap and not touch what a callable head returned.
    folded = None if sorting else _without_scale(scale, cap, temperature)
    if folded:
        logits, (cap, temperature) = product, folded
    else:
        room = product.new_empty(product.shape, dtype=torch.float32)
        logits, cap = softcap(product, cap, out=room, scale=scale), None

    # With nothing to search for, token_logprobs is quicker: it finds no rank and no entropy.
    if fused and (top_k or top_p < 1):
        return token_scores(logits, targets, top_k, cap=cap, temperature=temperature, top_p=top_p)[:3]
    if sorting:
        for part in torch.split(logits, max(_NUCLEUS_LOGITS // logits.shape[1], 1)):
            _keep_nucleus(part, temperature, top_p)
    top_ids = logits.topk(top_k).indices if top_k else targets[:, :0]
    both = token_logprobs(logits, torch.cat([targets, top_ids], 1), cap=cap, temperature=temperature)
    return both[:, : targets.shape[1]], both[:, targets.shape[1] :], top_ids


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


def _keep_nucleus(logits: Tensor, temperature: float, top_p: float) -> None:
    """Mask all but the fewest likeliest tokens whose probability reaches `top_p`. Lower ids win ties."""
    ranked, order = logits.sort(dim=1, descending=True, stable=True)
    # fp64, or the sum's rounding would move the edge by many tokens.
    mass = ranked.double().div_(temperature).softmax(1).cumsum_(1)
    ranked[:, 1:].masked_fill_(mass[:, :-1] >= top_p, -math.inf)
    logits.scatter_(1, order, ranked)
