"""The plan call and the token scatter beside SGLang's."""

from collections.abc import Iterator
from types import ModuleType, SimpleNamespace

import torch

from benchmarks.canary_case import sglang_ops
from benchmarks.report import Row
from benchmarks.timing import device_time, host_time
from benchmarks.workload import Workload
from kvcanary import ops

ENTRY_BYTES = 4 * 8 + 2 * 4  # four columns written; a slot and a token read


class _Case:
    """A decode step with expected tokens. Row 0 of each table is the padding request's."""

    def __init__(self, module: ModuleType | SimpleNamespace, load: Workload) -> None:
        self.module = module
        self.rows = torch.arange(1, load.requests + 1, device="cuda")
        self.slots = torch.cat([load.slots[:1], load.slots]).int()
        self.tokens, self.token_table = load.tokens.flatten(), torch.zeros_like(self.slots)
        self.offsets = torch.arange(load.requests + 1, device="cuda") * (load.length + 1)
        self.lengths, self.ones = torch.full_like(self.rows, load.length), torch.ones_like(self.rows)
        self.capacity = load.requests * load.length
        self.verify_plan = module.VerifyPlan.allocate(verify_capacity=self.capacity, device=self.rows.device)
        self.write_plan = module.WritePlan.allocate(write_req_capacity=load.requests, device=self.rows.device)

    def scatter(self) -> None:
        self.module.launch_scatter_req_token_ids_kernel(
            flat_in=self.tokens, offsets=self.offsets, req_pool_indices=self.rows, pool_out=self.token_table
        )

    def plan(self) -> None:
        self.module.launch_canary_plan_kernels(
            verify_plan_out=self.verify_plan,
            write_plan_out=self.write_plan,
            req_pool_indices=self.rows,
            prefix_lens=self.lengths,
            extend_seq_lens=self.ones,
            req_to_token=self.slots,
            swa_window_size=0,
            full_to_swa_index_mapping=None,
            verify_capacity=self.capacity,
            req_to_verify_expected_tokens=self.token_table,
            req_to_verify_expected_tokens_valid_lens=self.lengths,
            kv_token_id_vs_position_offset=0,
        )

    def outputs(self) -> list[torch.Tensor]:
        self.scatter()
        self.plan()
        plans = (self.verify_plan, ops.VerifyPlan), (self.write_plan, ops.WritePlan)
        return [self.token_table, *(getattr(plan, field) for plan, kind in plans for field in kind.__slots__)]


def _both(requests: int, length: int) -> tuple[_Case, _Case]:
    load = Workload(requests, length)
    ours, theirs = _Case(ops, load), _Case(sglang_ops(), load)
    if not all(map(torch.equal, ours.outputs(), theirs.outputs())):
        raise RuntimeError("our plans or token table differ from SGLang's")
    return ours, theirs


def rows() -> Iterator[Row]:
    ours, theirs = _both(8, 16)
    yield Row("host time of a plan call", host_time(ours.plan), host_time(theirs.plan), 4)
    yield Row("host time of a scatter call", host_time(ours.scatter), host_time(theirs.scatter))
    for requests, length in ((1, 4096), (256, 64), (256, 4096)):  # SGLang's scatter stops at 511 requests
        ours, theirs = _both(requests, length)
        times = device_time(ours.plan), device_time(theirs.plan)
        yield Row(f"plan {requests} x {length}", *times, bytes_moved=requests * length * ENTRY_BYTES)
    ours, theirs = _both(256, 4096)
    times = device_time(ours.scatter), device_time(theirs.scatter)
    yield Row("scatter 256 x 4097", *times, bytes_moved=ours.tokens.numel() * 12)
