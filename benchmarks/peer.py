"""SGLang's kernels, the system to beat: fetched into an ignored folder, never committed.

`python -m benchmarks.peer` fetches them ahead of time, for a GPU machine that has no network.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parent.parent / ".peer"

# 0.5.13 has the planner, and the same canary kernels as 1.0.1.
_KERNELS = tuple(f"sglang/jit_kernel/{part}" for part in ("utils.py", "include/", "csrc/", "kv_canary/"))
_WANTED = {
    "sglang==0.5.13": _KERNELS,
    "sglang==1.0.1": ("sglang/kernels/ops/activation/softcap.py",),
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
    marker = FOLDER / "sglang/utils.py"
    if marker.exists():
        return
    for requirement, prefixes in _WANTED.items():
        _unpack(requirement, prefixes)
    for package in ("sglang", "sglang/jit_kernel"):
        (FOLDER / package / "__init__.py").touch()
    marker.write_text("def is_in_ci():\n    return False\n")


def load() -> None:
    """Make `sglang.jit_kernel` and `sglang.kernels.ops.activation.softcap` importable. Needs Python 3.12+."""
    fetch()
    if str(FOLDER) not in sys.path:
        sys.path.insert(0, str(FOLDER))


if __name__ == "__main__":
    fetch()
