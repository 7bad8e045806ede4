"""The two calls of SGLang's compiled compress planner, on the ring planner."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from kvcanary.compress import plan_ring_decode, plan_ring_prefill
from kvcanary.integrations._call_sites import CallSite, Function, ours_or_theirs


def _rows(like: Tensor, count: int, width: int) -> Tensor:
    return like.new_empty((count, width), dtype=torch.uint8)


def _prefill(
    rid: Tensor,
    req_to_token: Tensor,
    full_to_state: Tensor,
    seq_lens: Tensor,
    extend_lens: Tensor,
    _staging: Tensor,
    tokens: int,
    ratio: int,
    swa_page_size: int,
    ring_size: int,
    use_req_ring: bool,
    use_cuda_graph: bool,
) -> tuple[Any, Any]:
    if seq_lens.device != rid.device:
        # SGLang then expects plans with no unused rows, and our kernel could count them only by waiting.
        raise ValueError("the lengths are on the host, and the tables are not")
    compress, write = _rows(rid, tokens, 16), _rows(rid, tokens, 8)
    compress_rows, write_rows = plan_ring_prefill(
        extend_lens,
        seq_lens,
        rid,
        req_to_token,
        full_to_state,
        compress,
        write,
        compress_ratio=ratio,
        swa_page_size=swa_page_size,
        ring_size=ring_size,
        use_req_ring=use_req_ring,
        use_cuda_graph=use_cuda_graph,
    )
    return to_dlpack(compress[:compress_rows]), to_dlpack(write[:write_rows])


def _decode(
    rid: Tensor,
    req_to_token: Tensor,
    full_to_state: Tensor,
    seq_lens: Tensor,
    ratio: int,
    swa_page_size: int,
    ring_size: int,
    use_req_ring: bool,
) -> Any:
    plan = _rows(rid, len(seq_lens), 16)
    plan_ring_decode(
        seq_lens,
        rid,
        req_to_token,
        full_to_state,
        plan,
        compress_ratio=ratio,
        swa_page_size=swa_page_size,
        ring_size=ring_size,
        use_req_ring=use_req_ring,
    )
    return to_dlpack(plan)


def calls() -> dict[str, Function]:
    """They give capsules: SGLang reads a plan with `from_dlpack`, which for a tensor would also order streams."""
    return {"plan_prefill": _prefill, "plan_decode": _decode}


class LoaderSite(CallSite):
    """A function that compiles and returns a module. It runs only once a call is handed back."""

    def replacement(self, theirs: Function) -> Function:
        def either(name: str, ours: Function) -> Function:
            return ours_or_theirs(name, ours, lambda *args: getattr(theirs(), name)(*args))

        module = SimpleNamespace(**{name: either(name, ours) for name, ours in self.ours().items()})
        return lambda: module
