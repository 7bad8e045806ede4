"""The CPU back end's hashing beside one core's memcpy of the same bytes."""

import ctypes
from collections.abc import Iterator

import torch

from benchmarks.canary_case import CanaryCase, random_sources
from benchmarks.report import Row
from benchmarks.timing import host_time
from benchmarks.workload import SOURCE_BYTES, Workload
from kvcanary import _native, ops

SOURCES = 4


def rows() -> Iterator[Row]:
    load = Workload(16, 4096, "cpu")
    sources = random_sources(load, SOURCES)
    case = CanaryCase(ops, load, sources)
    case.write()
    source_bytes = load.requests * load.length * SOURCE_BYTES
    targets = [torch.ones_like(source) for source in sources]

    def copy() -> None:
        for source, target in zip(sources, targets, strict=True):
            ctypes.memmove(target.data_ptr(), source.data_ptr(), source_bytes)

    memcpy = host_time(copy, calls=1, repeats=7)
    available = torch.get_num_threads()
    for threads in sorted({1, available}):
        torch.set_num_threads(threads)
        yield Row(
            f"verify 16 x 4096, 4 sources, {_native.cpu_isa()}, threads: {threads}",
            host_time(case.verify, calls=1, repeats=7),
            memcpy,
            speedup=1 / 3 if threads == 1 else None,
            bytes_moved=SOURCES * source_bytes,
        )
    case.require_clean()
