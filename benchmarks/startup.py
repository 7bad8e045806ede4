"""The first write and verify of a new process, imports included, once torch has the GPU running."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch

from benchmarks.report import Row


def _in_new_process(system: str) -> float:
    with tempfile.TemporaryDirectory() as empty_cache:
        environment = {**os.environ, "TVM_FFI_CACHE_DIR": empty_cache}
        output = subprocess.check_output([sys.executable, "-m", __name__, system], env=environment, text=True)
    return float(output.split()[-1])


def rows() -> Iterator[Row]:
    yield Row(
        "first calls in a new process",
        _in_new_process("kvcanary"),
        _in_new_process("sglang"),
        limit_us=500_000,
    )


def _first_calls(system: str) -> float:
    start = time.perf_counter()
    from benchmarks.canary_case import CanaryCase, random_sources, sglang_ops
    from benchmarks.workload import Workload
    from kvcanary import ops

    kernels = ops if system == "kvcanary" else sglang_ops()
    importing = time.perf_counter() - start
    load = Workload(8, 16)
    case = CanaryCase(kernels, load, random_sources(load, 1))
    torch.cuda.synchronize()
    start = time.perf_counter()
    case.write()
    case.verify()
    case.require_clean()
    return (importing + time.perf_counter() - start) * 1e6


if __name__ == "__main__":
    print(_first_calls(sys.argv[1]))
