"""One batch for the ring planner, with the same calls for kvcanary's and SGLang 1.0.1's."""

from typing import Any

import torch
from torch import Tensor

from kvcanary.compress import plan_ring_decode, plan_ring_prefill

SWA_PAGE_SIZE, SLOTS = 256, 2**20


def _in_order(plan: Tensor) -> Tensor:
    """SGLang writes rows in no fixed order. This sorts them by ragged_id, with the unused ones last."""
    words = plan.view(torch.int32).long()
    ragged_id = words[:, 1] & 0xFFFF if plan.shape[1] == 16 else words[:, 0]
    return plan[ragged_id.where(words[:, 0] != -1, 2**16).argsort()]


class RingCase:
    def __init__(
        self,
        sglang: Any,
        extend: Tensor,
        seq: Tensor,
        ratio: int,
        ring_size: int,
        use_req_ring: bool = False,
        device: str = "cuda",
    ) -> None:
        self._sglang, self._tokens = sglang, int(extend.sum())
        self._extend, self._seq = extend.to(device), seq.to(device)
        self._tables = (
            torch.randperm(len(seq), device=device),
            torch.randint(SLOTS, (len(seq), int(seq.max())), dtype=torch.int32, device=device),
            torch.randperm(SLOTS, device=device),
        )
        # In the order of SGLang's arguments.
        self._settings = {
            "compress_ratio": ratio,
            "swa_page_size": SWA_PAGE_SIZE,
            "ring_size": ring_size,
            "use_req_ring": use_req_ring,
        }
        self._no_staging = torch.empty(0, dtype=torch.uint8)

    def _rows(self, count: int, width: int) -> Tensor:
        return self._seq.new_empty((count, width), dtype=torch.uint8)

    def our_prefill(self) -> tuple[Tensor, Tensor]:
        plans = self._rows(self._tokens, 16), self._rows(self._tokens, 8)
        plan_ring_prefill(
            self._extend, self._seq, *self._tables, *plans, **self._settings, use_cuda_graph=True
        )
        return plans

    def our_decode(self) -> Tensor:
        plan = self._rows(len(self._seq), 16)
        plan_ring_decode(self._seq, *self._tables, plan, **self._settings)
        return plan

    def their_prefill(self) -> Any:
        batch = (self._seq, self._extend, self._no_staging, self._tokens)
        return self._sglang.plan_prefill(*self._tables, *batch, *self._settings.values(), True)

    def their_decode(self) -> Any:
        return self._sglang.plan_decode(*self._tables, self._seq, *self._settings.values())

    def compare(self) -> None:
        for ours, theirs in zip(self.our_prefill(), self.their_prefill(), strict=True):
            assert torch.equal(ours, _in_order(torch.from_dlpack(theirs))), self._settings
        assert torch.equal(self.our_decode(), torch.from_dlpack(self.their_decode())), self._settings
