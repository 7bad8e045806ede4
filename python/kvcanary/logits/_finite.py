import torch
from torch import Tensor
from torch.compiler import is_compiling

from kvcanary import _native
from kvcanary._arguments import expect_shape
from kvcanary.logits._ops import token_logprobs

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_HAS_CUDA_KERNEL = bool(_native.cuda_version() and torch.version.cuda)


def _kernel_takes(logits: Tensor) -> bool:
    return logits.dtype != torch.float64 and logits.stride(1) == 1 and not logits.is_neg()


def non_finite_rows(logits: Tensor) -> Tensor:
    """Bool `[rows]`: true where no token can be sampled, for a NaN, a +Inf, or nothing but -Inf.

    A -Inf among finite logits is a mask. It reads the logits once, never waits, and can be captured.
    """
    expect_shape(logits, "logits", "rows", "vocabulary")
    if logits.dtype not in _DTYPES:
        raise TypeError(f"logits: expected float16, bfloat16, float32 or float64, got {logits.dtype}")
    if logits.shape[1] == 0:
        raise ValueError(f"logits: expected at least one column, got shape {list(logits.shape)}")
    # torch's reduction is the quicker on a CPU, and a compiler can fuse it. On a GPU it is several times slower.
    is_plain = not is_compiling() and type(logits) is Tensor
    if is_plain and _HAS_CUDA_KERNEL and logits.is_cuda and _kernel_takes(logits):
        return token_logprobs(logits, logits.new_zeros(len(logits), dtype=torch.int32)).isnan()
    return ~logits.detach().amax(1).isfinite()  # a maximum keeps NaN
