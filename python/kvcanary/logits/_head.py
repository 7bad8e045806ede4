"""The LM head's product."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from kvcanary._arguments import expect_shape

HeadLike = Tensor | Callable[[Tensor], Tensor]

# An fp32 copy of a whole head would be larger than the logits that chunks keep small.
_UPCAST_ELEMENTS = 2**24


class Head:
    """`forced` is the dtype in which to take the product, float32 or bfloat16, or None for the head's own."""

    def __init__(
        self, head: HeadLike, bias: Tensor | None, hidden_size: int, forced: torch.dtype | None
    ) -> None:
        self._biases = [] if bias is None else [bias]
        # nn.Linear's forward knows only its weight's dtype. Subclasses may do more, so they are called.
        if forced is not None and type(head) is nn.Linear:
            self._biases += [] if head.bias is None else [head.bias]
            head = head.weight
        elif isinstance(head, nn.Embedding):
            head = head.weight
        if isinstance(head, Tensor):
            expect_shape(head, "head", "vocab", hidden_size)
            if not head.is_floating_point() or (head.dtype == torch.float64 and forced is None):
                raise TypeError(
                    f"head: expected a floating-point weight of at most 32 bits or a callable, got dtype {head.dtype}"
                )
            # Whole, and not in slices as for fp32: only the trainer's own matrix product gives its bits.
            head = head.bfloat16() if forced == torch.bfloat16 else head
        elif not callable(head):
            raise TypeError(f"head: expected a weight or a callable, got {type(head).__name__}")
        self._head = head
        self._forced = forced

    def __call__(self, rows: Tensor) -> Tensor:
        """[len(rows), this rank's share of the vocabulary]."""
        # A caller's autocast would undo a forced product.
        with nullcontext() if self._forced is None else torch.autocast(rows.device.type, enabled=False):
            return self._logits(rows)

    def _logits(self, rows: Tensor) -> Tensor:
        head = self._head
        if not isinstance(head, Tensor):
            logits = head(rows if self._forced is None else rows.to(self._forced))
            expect_shape(logits, "the head's result", rows.shape[0], "vocab")
            if logits.dtype not in (torch.float32, torch.float16, torch.bfloat16):
                raise TypeError(
                    f"the head's result: expected float32, float16 or bfloat16, got {logits.dtype}"
                )
            logits = logits if logits.stride(1) == 1 else logits.contiguous()
        elif self._forced == torch.float32:
            logits = _fp32_product(rows, head)
        else:
            logits = rows.to(head.dtype) @ head.T
        for bias in self._biases:
            expect_shape(bias, "bias", logits.shape[1])
            # What a callable returned is not ours to change.
            logits = logits.add_(bias) if isinstance(head, Tensor) else logits + bias.to(logits.dtype)
        return logits


def _fp32_product(rows: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype == torch.float32:
        return rows.float() @ weight.T
    if rows.is_cuda and rows.dtype == weight.dtype:
        return torch.mm(rows, weight.T, out_dtype=torch.float32)
    rows = rows.float()
    logits = rows.new_empty(rows.shape[0], weight.shape[0])
    step = max(_UPCAST_ELEMENTS // max(weight.shape[1], 1), 1)
    for first in range(0, weight.shape[0], step):
        logits[:, first : first + step] = rows @ weight[first : first + step].float().T
    return logits
