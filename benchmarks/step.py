"""What `guard.step` adds to a model's step, against the least time that an H100 needs for that step."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

import kvcanary
from benchmarks.model_step import Model, ModelStep, free_weights
from benchmarks.report import Row
from benchmarks.timing import added_time, host_time
from benchmarks.workload import PAGE_SIZE, Workload, require_clean

POOL_SLOTS = 272_000
SCRUB_PERIOD = 128


@dataclass(frozen=True)
class Case:
    requests: int
    length: int
    prefill: bool = False
    shared: bool = False
    transposed_keys: bool = False
    padded_tokens: int = 0
    page_size: int = PAGE_SIZE

    def __str__(self) -> str:
        remarks = {
            ", shared": self.shared,
            ", transposed keys": self.transposed_keys,
            f", padded to {self.padded_tokens}": self.padded_tokens,
            f", page size {self.page_size}": self.page_size != PAGE_SIZE,
        }
        size = f"prefill {self.length}" if self.prefill else f"{self.requests} x {self.length}"
        return size + "".join(remark for remark, applies in remarks.items() if applies)


PLAIN = [Case(1, 4096), Case(64, 4096), Case(256, 1024), Case(1, 4096, prefill=True)]
CASES = {
    Model("Llama-3-8B", 32, 2, 2048, 16e9, 4096, 4096, 128_256): [
        *PLAIN,
        Case(256, 8192, shared=True),
        Case(64, 4096, transposed_keys=True),
        Case(256, 1024, padded_tokens=8192),
        Case(64, 4096, page_size=1),
    ],
    Model("70B, one rank of 8", 80, 2, 256, 17.6e9, 8192, 1024, 16_032): [
        *PLAIN,
        Case(256, 32768, shared=True),
        Case(64, 4096, page_size=1),
    ],
    Model("30B-A3B", 48, 2, 1024, 6.6e9, 2048, 4096, 151_936): PLAIN,
    Model("MLA", 61, 1, 1152, 37e9, 7168, 16384, 129_280): PLAIN,
    Model("1B", 16, 2, 1024, 2.5e9, 2048, 2048, 128_256): [*PLAIN, Case(64, 4096, page_size=1)],
    Model("3B", 36, 2, 512, 6.2e9, 2048, 2048, 151_936): PLAIN,
}


def _guarded(model: Model, case: Case, cache: torch.Tensor) -> tuple[kvcanary.Guard, kvcanary.Batch]:
    """A Guard over `cache`, which holds the case's tokens, and the batch of its step."""
    sources = {}
    for index, source in enumerate(cache.flatten(0, 1)):
        pages = source.view(POOL_SLOTS // case.page_size, case.page_size, -1)
        if case.transposed_keys and index % model.sources_per_layer == 0:
            pages = pages.view(len(pages), -1, case.page_size).transpose(1, 2)
        sources[str(index)] = pages
    load = Workload(case.requests, case.length, page_size=case.page_size, shared=case.shared)
    guard = kvcanary.Guard(sources, reserved_pages=[0])
    guard.record(load.prefill())
    guard.verify(load.decode())
    batch = load.prefill() if case.prefill else load.decode()
    for name, padding in [("tokens", 0), ("positions", 0), ("slots", -1)] if case.padded_tokens else []:
        real = getattr(batch, name)
        setattr(
            batch, name, torch.nn.functional.pad(real, (0, case.padded_tokens - len(real)), value=padding)
        )
    return guard, batch


def _overhead(model: Model, case: Case, cache: torch.Tensor) -> Row:
    guard, batch = _guarded(model, case, cache)
    attended = case.length * (1 if case.shared else case.requests)
    work = ModelStep(model, cache, case.length if case.prefill else case.requests, case.requests, attended)
    side = torch.cuda.Stream()

    def guarded() -> None:
        with guard.step(batch) as step:
            work.forward()
        work.head()
        step.done()

    def with_empty_branch() -> None:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(1)
        work.forward()
        work.head()
        torch.cuda.current_stream().wait_stream(side)

    least = model.least_prefill_us(case.length) if case.prefill else model.least_decode_us(attended)
    added, error, unguarded = added_time(guarded, with_empty_branch, precision=least / 4000)
    require_clean(guard)
    stats = guard.stats()
    if (
        not case.prefill
        and stats.bytes_checked < 0.98 * stats.steps * attended * model.token_bytes / SCRUB_PERIOD
    ):
        raise RuntimeError(f"expected each step to hash its share of the bytes, got {stats}")
    note = f"{added / least:.2%} ± {error / least:.2%} of {least / 1000:.1f} ms; the graph takes {unguarded / 1000:.1f}"
    return Row(f"{model.name}: {case}", added, limit_us=least / 100, note=note)


def _host_time(model: Model, cache: torch.Tensor) -> Row:
    guard, batch = _guarded(model, PLAIN[0], cache)

    def empty_step() -> None:
        with guard.step(batch) as step:
            pass
        step.done()

    note = f"memory {guard.nbytes / cache.nbytes:.2%} of the cache"
    return Row(f"{model.name}: host time", host_time(empty_step), limit_us=15, note=note)


def model_rows(model: Model, cases: list[Case]) -> Iterator[Row]:
    shape = (model.layers, model.sources_per_layer, POOL_SLOTS, model.row_bytes // 2)
    cache = torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_()
    for case in cases:
        yield _overhead(model, case, cache)
    yield _host_time(model, cache)
    del cache
    free_weights()


def rows() -> Iterator[Row]:
    for model, cases in CASES.items():
        yield from model_rows(model, cases)
