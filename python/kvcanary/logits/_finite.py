import torch
from torch import Tensor

from kvcanary._arguments import expect_shape

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def non_finite_rows(logits: Tensor) -> Tensor:
    """Bool `[rows]`: true where no token can be sampled, for a NaN, a +Inf, or nothing but -Inf.

    A -Inf among finite logits is a mask. It reads the logits once, never waits, and can be captured.
    """
    expect_shape(logits, "logits", "rows", "vocabulary")
    if logits.dtype not in _DTYPES:
        raise TypeError(f"logits: expected float16, bfloat16, float32 or float64, got {logits.dtype}")
    if logits.shape[1] == 0:
        raise ValueError(f"logits: expected at least one column, got shape {list(logits.shape)}")
    return ~logits.detach().amax(1).isfinite()  # a maximum keeps NaN
