"""SGLang's and vLLM's kernels, the systems to beat: fetched into an ignored folder, never committed.

`python -m benchmarks.peer` fetches them, and samples a model's logits, for a GPU machine that has no network.
"""

import functools
import importlib.util
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

FOLDER = Path(__file__).resolve().parent.parent / ".peer"

# 0.5.13 has the planner of the first format, and the same canary kernels as 1.0.1.
_KERNELS = tuple(f"sglang/jit_kernel/{part}" for part in ("utils.py", "include/", "csrc/", "kv_canary/"))
_INCLUDE, _RING_PLANNER = "sglang/kernels/jit/include/", "sglang/kernels/jit/csrc/deepseek_v4/c_plan.cuh"
_TRITON = ("sglang/kernels/ops/activation/softcap.py", "sglang/srt/layers/logsumexp.py")
# Its folders get no __init__.py, so they do not hide an installed vLLM.
_VLLM_LOGPROBS = "vllm/v1/worker/gpu/sample/logprob.py"
_WANTED = {
    "sglang==0.5.13": _KERNELS,
    "sglang==1.0.1": (*_TRITON, _INCLUDE, _RING_PLANNER),
    "vllm==0.35.0": (_VLLM_LOGPROBS,),
    "apache-tvm-ffi==0.1.11": ("",),
}
_WHEEL_TAGS = ["--python-version=3.12"] + [f"--platform=manylinux_2_{n}_x86_64" for n in (28, 34)]


def _unpack(requirement: str, prefixes: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory() as downloads:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, *_WHEEL_TAGS, "-d", downloads, requirement], check=True)
        with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
            wheel.extractall(FOLDER, [name for name in wheel.namelist() if name.startswith(prefixes)])


def fetch() -> None:
    marker = FOLDER / "fetched.txt"
    if marker.exists() and marker.read_text() == repr(_WANTED):
        return
    for requirement, prefixes in _WANTED.items():
        _unpack(requirement, prefixes)
    for package in ("sglang", "sglang/jit_kernel"):
        (FOLDER / package / "__init__.py").touch()
    (FOLDER / "sglang/utils.py").write_text("def is_in_ci():\n    return False\n")
    marker.write_text(repr(_WANTED))


def load() -> None:
    """Make `sglang.jit_kernel` and the Triton kernels importable. Needs Python 3.12+."""
    fetch()
    if str(FOLDER) not in sys.path:
        sys.path.insert(0, str(FOLDER))


@functools.cache
def ring_planner() -> Any:
    """SGLang 1.0.1's `plan_prefill` and `plan_decode`. Its own loader would need the whole engine."""
    load()
    import torch
    from tvm_ffi.cpp import load_inline

    major, minor = torch.cuda.get_device_capability()
    exports = (
        f"TVM_FFI_DLL_EXPORT_TYPED_FUNC(plan_{step}, sglang::plan_compress_{step});"
        for step in ("prefill", "decode")
    )
    return load_inline(
        "sglang_ring_planner",
        cuda_sources="\n".join([f'#include "{FOLDER / _RING_PLANNER}"', *exports]),
        extra_cuda_cflags=[
            "-std=c++20",
            "-O3",
            "--expt-relaxed-constexpr",
            f"-DSGL_CUDA_ARCH={major}{minor}0",
        ],
        extra_include_paths=[str(FOLDER / _INCLUDE)],
    )


@functools.cache
def vllm_logprobs() -> ModuleType:
    """vLLM 0.35's module of logprob kernels. Its imports would need the whole engine, so they get stand-ins."""
    fetch()
    import numpy  # noqa: F401 (what is first imported under patch.dict is forgotten after it)
    import torch  # noqa: F401
    import triton
    import triton.language

    stand_ins = {
        "vllm.sampling_params": mock.Mock(),
        "vllm.triton_utils": SimpleNamespace(triton=triton, tl=triton.language),
        "vllm.v1.outputs": SimpleNamespace(LogprobsTensors=SimpleNamespace),
        "vllm.v1.worker.gpu.buffer_utils": mock.Mock(),
    }
    spec = importlib.util.spec_from_file_location("vllm_logprob_kernels", FOLDER / _VLLM_LOGPROBS)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, stand_ins):
        spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    from benchmarks import real_logits

    fetch()
    real_logits.prepare()
