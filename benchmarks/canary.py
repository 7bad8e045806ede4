"""The record kernels beside SGLang's."""

from collections.abc import Iterator

import torch

import kvcanary
from benchmarks.canary_case import CanaryCase, random_sources, sglang_ops
from benchmarks.report import Row
from benchmarks.timing import device_time, host_time, streaming_bandwidth
from benchmarks.workload import PAGE_SIZE, SOURCE_BYTES, Workload, require_clean
from kvcanary import ops

RECORD_BYTES = 32


def _both(load: Workload, num_sources: int) -> tuple[CanaryCase, CanaryCase]:
    """Ours and SGLang's, once both have written the same bytes and passed them."""
    sources = random_sources(load, num_sources)
    ours, theirs = CanaryCase(ops, load, sources), CanaryCase(sglang_ops(), load, sources)
    for case in (ours, theirs):
        case.write()
        case.verify()
        case.require_clean()
    if not torch.equal(ours.context.canary_buf, theirs.context.canary_buf):
        raise RuntimeError("our records differ from SGLang's")
    return ours, theirs


def _kernel(
    call: str, requests: int, length: int, num_sources: int, speedup: float, *, share: float = 0
) -> Row:
    ours, theirs = _both(Workload(requests, length), num_sources)
    moved = requests * length * (num_sources * SOURCE_BYTES + RECORD_BYTES)
    time = device_time(getattr(ours, call))
    at_streaming = moved / streaming_bandwidth() * 1e6
    return Row(
        f"{call} {requests} x {length}, {num_sources or 'no'} sources",
        time,
        device_time(getattr(theirs, call), repeats=5),
        speedup,
        limit_us=at_streaming / share if share else None,
        bytes_moved=moved,
        note=f"{at_streaming / time:.0%} of streaming; target {share:.0%}" if share else "",
    )


def _records_only(requests: int, length: int) -> Row:
    load = Workload(requests, length)
    _, theirs = _both(load, 0)
    step = load.decode(history=False)
    # Row 0 of SGLang's table is its padding request.
    req_to_token = torch.cat([load.slots[:1], load.slots]).int()
    rows, extend_lens = torch.arange(1, requests + 1, device="cuda"), step.query_starts.diff()

    def plan_and_verify() -> None:
        theirs.ops.launch_canary_plan_kernels(
            verify_plan_out=theirs.verify_plan,
            write_plan_out=theirs.write_plan,
            req_pool_indices=rows,
            prefix_lens=step.prefix_lens,
            extend_seq_lens=extend_lens,
            req_to_token=req_to_token,
            swa_window_size=0,
            full_to_swa_index_mapping=None,
            verify_capacity=requests * length,
            req_to_verify_expected_tokens=None,
            req_to_verify_expected_tokens_valid_lens=None,
            kv_token_id_vs_position_offset=0,
        )
        theirs.verify()

    cache = torch.randint(256, (load.num_pages, PAGE_SIZE, 16), dtype=torch.uint8, device="cuda")
    guard = kvcanary.Guard({"k": cache}, reserved_pages=[0], scrub_period=None)
    guard.record(load.prefill())
    times = device_time(lambda: guard.verify(step)), device_time(plan_and_verify)
    require_clean(guard)
    theirs.require_clean()
    return Row(
        f"records only, {requests} x {length}: Guard.verify against plan + verify",
        *times,
        4,
        bytes_moved=requests * length * RECORD_BYTES,
    )


def rows() -> Iterator[Row]:
    yield _kernel("write", 1, 4096, 4, 400)
    yield _kernel("write", 32, 128, 4, 150)
    yield _kernel("write", 256, 1, 4, 4)
    yield _kernel("write", 1, 4096, 0, 2.2)
    yield _kernel("verify", 256, 4096, 4, 1.65, share=0.9)
    yield _kernel("verify", 1, 4096, 4, 5)
    yield _records_only(256, 4096)
    ours, theirs = _both(Workload(8, 1), 1)
    yield Row("host time of a verify call, 1 source", host_time(ours.verify), host_time(theirs.verify), 4)
    yield Row("host time of a write call, 1 source", host_time(ours.write), host_time(theirs.write), 4)
