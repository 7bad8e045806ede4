"""One canary workload, with the same calls for kvcanary's kernels and SGLang's."""

from types import ModuleType, SimpleNamespace

import torch

from benchmarks import peer
from benchmarks.workload import PAGE_SIZE, SOURCE_BYTES, Workload


def sglang_ops() -> SimpleNamespace:
    """SGLang's kernels, gathered under the names of `kvcanary.ops`."""
    peer.load()
    from sglang.jit_kernel.kv_canary import consts, plan, scatter_req_token_ids, verify, write

    modules = (consts, plan, scatter_req_token_ids, verify, write)
    return SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


def random_sources(load: Workload, count: int) -> list[torch.Tensor]:
    shape = (load.num_pages, PAGE_SIZE * SOURCE_BYTES // 4)
    return [
        torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=load.device).view(torch.uint8)
        for _ in range(count)
    ]


class CanaryCase:
    """`write` stores every request's tokens; `verify` checks them all."""

    def __init__(
        self, ops: ModuleType | SimpleNamespace, load: Workload, sources: list[torch.Tensor]
    ) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=load.device)

        self.ops, self.batch = ops, load.prefill()
        self.context = ops.VerifyOrWriteContext(
            canary_buf=zeros(load.num_pages * PAGE_SIZE, 32, dtype=torch.uint8),
            kernel_kind=ops.CanaryLaunchTag.TAIL_K_FULL,
            violation_ring=zeros(64, 8),
            violation_write_index=zeros(1, dtype=torch.int32),
            slot_run_counter=zeros(1),
            kernel_run_counter=zeros(1),
            real_kv_sources=tuple(
                ops.RealKvSource(
                    tensor=tensor,
                    page_size=PAGE_SIZE,
                    num_bytes_per_token=SOURCE_BYTES,
                    read_bytes=SOURCE_BYTES,
                )
                for tensor in sources
            ),
            real_kv_hash_mode=ops.RealKvHashMode.ALL if sources else ops.RealKvHashMode.NONE,
            enable_chain_position_assert=zeros(1, dtype=torch.int32) + 1,
        )
        self.write_plan = ops.WritePlan.allocate(write_req_capacity=load.requests, device=load.device)
        self.write_plan.write_offsets.copy_(self.batch.query_starts)
        self.write_plan.write_seed_slot_indices.fill_(-1)
        self.write_plan.write_num_valid_reqs.fill_(load.requests)
        self.verify_plan = plan = ops.VerifyPlan.allocate(
            verify_capacity=len(self.batch.slots), device=load.device
        )
        plan.verify_slot_indices.copy_(self.batch.slots)
        plan.verify_expected_tokens.copy_(self.batch.tokens)
        plan.verify_expected_positions.copy_(self.batch.positions)
        plan.verify_prev_slot_indices.copy_(
            torch.where(self.batch.positions > 0, self.batch.slots.roll(1), -1)
        )
        plan.verify_num_valid.fill_(len(self.batch.slots))
        plan.enable.fill_(1)

    def write(self) -> None:
        self.ops.launch_canary_write_kernel(
            context=self.context,
            plan=self.write_plan,
            input_ids=self.batch.tokens,
            positions=self.batch.positions,
            out_cache_loc=self.batch.slots,
            enable_write_input_assert=False,
            expected_input_tokens=None,
            expected_input_positions=None,
        )

    def verify(self) -> None:
        self.ops.launch_canary_verify_kernel(
            context=self.context, plan=self.verify_plan, check_verify_expected_token=False
        )

    def require_clean(self) -> None:
        found, checked = self.context.violation_write_index.item(), self.context.slot_run_counter.item()
        if found or not checked:
            raise RuntimeError(f"expected healthy records, got {found} violations in {checked} slots")
