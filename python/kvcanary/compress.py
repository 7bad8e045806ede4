"""Plans a step for a KV cache that compresses each `compress_ratio` tokens into one entry."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcanary import _native
from kvcanary._arguments import expect_integer, integers

__all__ = [
    "Plan",
    "PlanFault",
    "PlanRows",
    "make_plan",
    "plan_prefill",
    "plan_ring_decode",
    "plan_ring_prefill",
]


class PlanFault(enum.IntFlag):
    """What a GPU found wrong with a batch: `PlanFault(status.item())`."""

    NEGATIVE_LENGTH = _native.PLAN_NEGATIVE_LENGTH
    EXTEND_PAST_SEQ = _native.PLAN_EXTEND_PAST_SEQ
    LENGTH_PAST_32_BITS = _native.PLAN_LENGTH_PAST_32_BITS
    OVER_CAPACITY = _native.PLAN_OVER_CAPACITY
    BAD_INDEX = _native.PLAN_BAD_INDEX


def plan_prefill(
    extend_lens: Tensor,
    seq_lens: Tensor,
    compress_plan: Tensor,
    write_plan: Tensor,
    compress_ratio: int,
    is_overlap: bool,
    use_cuda_graph: bool,
    *,
    status: Tensor | None = None,
    keep_last: int = 0,
) -> tuple[int, int]:
    """Fill two uint8 [capacity, 16] plans from int64 lengths, and return how many rows of each were written.

    With `use_cuda_graph`, and always on a GPU, unused rows are filled with 0xFF and count as written.
    Bad lengths raise ValueError on the CPU. On a GPU they leave every row unused and set `status`, one
    int32, to a PlanFault. Each request's last `keep_last` new tokens are always in the write plan.
    """
    return _native.plan_prefill(
        extend_lens,
        seq_lens,
        compress_plan,
        write_plan,
        compress_ratio,
        is_overlap,
        use_cuda_graph,
        status,
        keep_last,
    )


def plan_ring_prefill(
    extend_lens: Tensor,
    seq_lens: Tensor,
    rid: Tensor,
    req_to_token: Tensor,
    full_to_state: Tensor,
    compress_plan: Tensor,
    write_plan: Tensor,
    *,
    compress_ratio: int,
    swa_page_size: int,
    ring_size: int,
    use_req_ring: bool = False,
    use_cuda_graph: bool = False,
    status: Tensor | None = None,
) -> tuple[int, int]:
    """`plan_prefill` in SGLang 1.0.1's format, whose rows also say where in its ring a token's state lies.

    The plans are uint8 [capacity, 16] and [capacity, 8], for at most 65,536 tokens. `rid` is each request's row
    of `req_to_token`. A row that would follow an index out of range is left unused: the CPU then raises
    ValueError, and a GPU sets BAD_INDEX in `status`.
    """
    ring = (rid, req_to_token, full_to_state, compress_ratio, swa_page_size, ring_size, use_req_ring)
    return _native.plan_ring_prefill(
        extend_lens, compress_plan, write_plan, use_cuda_graph, seq_lens, *ring, status
    )


def plan_ring_decode(
    seq_lens: Tensor,
    rid: Tensor,
    req_to_token: Tensor,
    full_to_state: Tensor,
    decode_plan: Tensor,
    *,
    compress_ratio: int,
    swa_page_size: int,
    ring_size: int,
    use_req_ring: bool = False,
    status: Tensor | None = None,
) -> None:
    """Fill uint8 [batch, 16] with a row for each request's last token, in SGLang 1.0.1's format.

    A `seq_len` of 0 is padding and leaves its row unused. So does a bad length or index: the CPU then raises
    ValueError, and a GPU sets `status` to a PlanFault.
    """
    ring = (rid, req_to_token, full_to_state, compress_ratio, swa_page_size, ring_size, use_req_ring)
    _native.plan_ring_decode(decode_plan, seq_lens, *ring, status)


@dataclass(frozen=True, eq=False)
class PlanRows:
    """One plan. Its columns are int64 copies of the stored uint32, with -1 in unused rows."""

    data: Tensor
    """uint8 [rows, 16], as `plan_prefill` writes it."""

    def __len__(self) -> int:
        return len(self.data)

    @property
    def valid(self) -> Tensor:
        return self.data.view(torch.int32)[:, 0] != -1

    @property
    def ragged_id(self) -> Tensor:
        return self._column(0)

    @property
    def batch_id(self) -> Tensor:
        return self._column(1)

    @property
    def position(self) -> Tensor:
        return self._column(2)

    @property
    def window_len(self) -> Tensor:
        return self._column(3)

    def _column(self, index: int) -> Tensor:
        return (self.data.view(torch.int32)[:, index].long() & 0xFFFFFFFF).where(self.valid, -1)


@dataclass(frozen=True, eq=False)
class Plan:
    compress: PlanRows
    write: PlanRows
    status: Tensor
    """int32 [1]: a PlanFault, 0 for a good batch."""


def make_plan(
    extend_lens: Tensor | Sequence[int],
    seq_lens: Tensor | Sequence[int],
    compress_ratio: int,
    is_overlap: bool = False,
    *,
    capacity: int | None = None,
    keep_last: int = 0,
) -> Plan:
    """`plan_prefill` into new tensors on the lengths' device.

    Without `capacity` the plans hold exactly their rows and bad lengths raise, which waits for a GPU.
    With it they are padded to that many rows and nothing waits.
    """
    extend = integers(extend_lens, "extend_lens").contiguous()
    seq = integers(seq_lens, "seq_lens").contiguous()
    if capacity is not None:
        expect_integer(capacity, "capacity", 0)
        return _plan(extend, seq, compress_ratio, is_overlap, keep_last, capacity, pad=True)

    # The host knows the counts and can raise, so it plans, and the few rows move.
    device, extend, seq = extend.device, extend.cpu(), seq.cpu()
    _plan(extend[:0], seq[:0], compress_ratio, is_overlap, keep_last, 0, pad=False)  # refuses bad settings
    # Lengths that are about to be refused get no memory.
    plausible = extend.shape == seq.shape and ((extend >= 0) & (extend <= seq) & (seq < 2**32)).all()
    tokens = int(extend.sum()) if plausible else 0
    if tokens >= 2**32:
        raise ValueError(f"extend_lens: expected a sum that fits in 32 bits, got {tokens}")
    plan = _plan(extend, seq, compress_ratio, is_overlap, keep_last, tokens, pad=False)
    compress, write = (PlanRows(rows.data.to(device, copy=True)) for rows in (plan.compress, plan.write))
    return Plan(compress, write, plan.status.to(device))


def _plan(
    extend: Tensor, seq: Tensor, ratio: int, overlap: bool, keep_last: int, capacity: int, pad: bool
) -> Plan:
    compress, write = extend.new_empty((2, capacity, _native.PLAN_ROW_BYTES), dtype=torch.uint8)
    status = extend.new_empty(1, dtype=torch.int32)
    counts = plan_prefill(
        extend, seq, compress, write, ratio, overlap, pad, status=status, keep_last=keep_last
    )
    return Plan(PlanRows(compress[: counts[0]]), PlanRows(write[: counts[1]]), status)
