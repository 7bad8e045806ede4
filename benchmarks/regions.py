"""The Seal, the checks of transfers and logits on the shapes of an 8B model, and the StateGuard on states of 77 MB."""

from collections.abc import Iterator

import torch

from benchmarks.report import Row
from benchmarks.timing import device_time, host_time, streaming_bandwidth
from kvcanary import Batch, Guard, Seal, StateGuard
from kvcanary.logits import non_finite_rows

LAYER = {
    "qkv": (6144, 4096),
    "out": (4096, 4096),
    "up": (28672, 4096),
    "down": (4096, 14336),
    "norm": (4096,),
}


def _streaming(case: str, microseconds: float, size: int) -> Row:
    return Row(case, microseconds, limit_us=size / (0.9 * streaming_bandwidth()) * 1e6, bytes_moved=size)


def _seal() -> Iterator[Row]:
    weights = {
        f"{layer}.{name}": torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for layer in range(32)
        for name, shape in LAYER.items()
    }
    size, seal = sum(weight.nbytes for weight in weights.values()), Seal(weights, on_violation="raise")
    yield _streaming(f"Seal.audit, {size / 1e9:.0f} GB", device_time(seal.audit, 11), size)
    yield Row("Seal.check", device_time(seal.check), bytes_moved=size // 1024)
    yield Row("Seal.check, host time", host_time(seal.check))
    seal.drain()


def _states(requests: int) -> Iterator[Row]:
    pool = {
        f"{layer}.{name}": torch.randn(requests, *shape, device="cuda")
        for layer in range(36)
        for name, shape in [("conv", (4096, 3)), ("ssm", (32, 128, 128))]
    }
    guard, size = StateGuard(pool, on_violation="raise"), sum(view.nbytes for view in pool.values())
    slots, starts = torch.arange(requests, device="cuda"), torch.arange(requests + 1, device="cuda")
    history, nothing = slots.new_zeros(requests, 8192), torch.full_like(slots, -1)
    table, cached = history[:, :0], 4096
    prefill = Batch(
        block_table=table,
        prefix_lens=slots * 0,
        query_starts=starts * cached,
        tokens=slots.new_zeros(requests * cached),
    )
    last_tokens = torch.full_like(history[:, :cached], -1)
    last_tokens[:, -1] = slots
    guard.verify(prefill, nothing)
    guard.record(prefill, last_tokens.flatten())
    decode = Batch(
        block_table=table,
        prefix_lens=slots * 0 + cached,
        query_starts=starts,
        tokens=slots * 0,
        history=history,
    )

    def step() -> None:
        guard.verify(decode, slots)
        guard.record(decode, slots)
        decode.prefix_lens += 1

    yield Row(f"StateGuard.verify + record, {requests} x 4096", device_time(step))
    # From its second call on, `checkpoint` hashes the same bytes, and compares them.
    time = device_time(lambda: guard.checkpoint(slots), 11)
    yield _streaming(f"StateGuard.checkpoint, {requests} x {size / requests / 1e6:.0f} MB", time, size)
    guard.drain()


def _heads(by_head: bool) -> Iterator[Row]:
    requests, length, page_size = 64, 1024, 16
    shape = (requests * length // page_size, page_size, 8, 128)
    cache = {str(index): torch.randn(shape, dtype=torch.bfloat16, device="cuda") for index in range(64)}
    guard = Guard(cache, on_violation="raise", heads=dict.fromkeys(cache, range(8)) if by_head else None)
    slots = torch.arange(requests * length, device="cuda")
    table, starts = slots[: shape[0]].view(requests, -1), slots[: requests + 1] * length
    guard.record(
        Batch(
            block_table=table,
            prefix_lens=starts[1:] * 0,
            query_starts=starts,
            tokens=slots,
            positions=slots % length,
            slots=slots,
        )
    )
    reading, how = Batch(block_table=table, prefix_lens=starts.diff()), "by head" if by_head else "whole"
    yield Row(f"Guard.verify, 64 x 1024, sources {how}", device_time(lambda: guard.verify(reading)))
    time = device_time(lambda: guard.compare_pages(table[0], ["0", "1"]))
    yield Row(f"compare_pages, a layer of 1,024 tokens, sources {how}", time, bytes_moved=length * 4096)
    guard.drain()


def rows() -> Iterator[Row]:
    yield from _seal()
    for by_head in (False, True):
        yield from _heads(by_head)
    for count in (1, 64):
        yield from _states(count)
    for count in (1, 64):
        logits = torch.randn(count, 128256, dtype=torch.bfloat16, device="cuda")
        time = device_time(lambda logits=logits: non_finite_rows(logits))
        yield Row(f"non_finite_rows, {count} x 128,256", time, bytes_moved=logits.nbytes)
