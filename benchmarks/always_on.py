"""The Guard's defaults, with history, on a Llama-3-8B cache, against the least time that an H100 needs for the step."""

import statistics
from collections.abc import Iterator

import torch

import kvcanary
from benchmarks.report import Row
from benchmarks.timing import device_time, host_time, replay_times
from benchmarks.workload import PAGE_SIZE, SOURCE_BYTES, Workload, require_clean

SOURCES = 64
TOKEN_BYTES = SOURCES * SOURCE_BYTES
SCRUB_PERIOD = 128


def _guarded(load: Workload) -> kvcanary.Guard:
    """A Guard over a cache that holds the workload's tokens."""
    shape = (load.num_pages, PAGE_SIZE, 8, 128)
    cache = {
        str(source): torch.randn(shape, dtype=torch.bfloat16, device="cuda") for source in range(SOURCES)
    }
    guard = kvcanary.Guard(cache, reserved_pages=[0])
    guard.record(load.prefill())
    guard.audit(load.decode())
    return guard


def _step(guard: kvcanary.Guard, batch: kvcanary.Batch) -> None:
    guard.verify(batch)
    guard.record(batch)


def _overhead(kind: str, requests: int, length: int, *, has_target: bool = True) -> Iterator[Row]:
    load = Workload(requests, length)
    guard = _guarded(load)
    tokens = requests * length
    if kind == "decode":
        batch, least = load.decode(), (16e9 + tokens * TOKEN_BYTES) / 3.0e12 * 1e6
    else:
        batch, least = load.prefill(), tokens * 16e9 / 800e12 * 1e6
    times = replay_times(lambda: _step(guard, batch), 3 * SCRUB_PERIOD)
    period = [statistics.median(times[step::SCRUB_PERIOD]) for step in range(SCRUB_PERIOD)]
    require_clean(guard)
    case, mean = f"{kind} {requests} x {length}", statistics.mean(period)
    memory = guard.nbytes / (load.num_pages * PAGE_SIZE * TOKEN_BYTES)
    note = f"{mean / least:.2%} of {least / 1000:.1f} ms; memory {guard.nbytes / 2**20:.1f} MiB, {memory:.2%}"
    yield Row(case, mean, limit_us=least / 100 if has_target else None, note=note)
    if has_target:
        yield Row(f"{case}, worst step", max(period), limit_us=least / 50)


def _calls() -> Iterator[Row]:
    load = Workload(8, 4096)
    guard, batch, tokens = _guarded(load), load.decode(), 8 * 4096
    yield Row("host time of verify + record", host_time(lambda: _step(guard, batch)), limit_us=25)
    yield Row("host time of poll", host_time(guard.poll))
    time = device_time(lambda: guard.audit(batch))
    yield Row(
        "audit 8 x 4096",
        time,
        bytes_moved=tokens * TOKEN_BYTES,
        note=f"{time / tokens * 1000:.0f} ns a token",
    )
    require_clean(guard)


def rows() -> Iterator[Row]:
    for case in [("decode", 1, 4096), ("decode", 32, 4096), ("decode", 64, 4096), ("prefill", 1, 4096)]:
        yield from _overhead(*case)
    yield from _calls()
    for case in [("decode", 1, 40960), ("decode", 6, 40960), ("prefill", 1, 40960)]:
        yield from _overhead(*case, has_target=False)
