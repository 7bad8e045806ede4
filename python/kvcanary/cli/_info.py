"""`kvcanary info`."""

import json
import platform
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvcanary import _native
from kvcanary.cli._devices import gpu_problem


def _gpu(ordinal: int) -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(ordinal)
    return {
        "device": f"cuda:{ordinal}",
        "name": properties.name,
        "architecture": f"sm_{properties.major}{properties.minor}",
        "memory_bytes": properties.total_memory,
        "problem": gpu_problem(ordinal),
    }


def _why_no_gpu() -> str:
    problem = gpu_problem(0) if _native.cuda_version() else None
    return problem or f"torch {torch.__version__} sees no GPU"


def _facts() -> dict[str, Any]:
    gpus = [_gpu(ordinal) for ordinal in range(torch.cuda.device_count())]
    return {
        "format_version": 1,
        "version": _native.version(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": _native.cuda_version() or None,
        "architectures": _native.cuda_architectures().split(),
        "cpu": {"isa": _native.cpu_isa(), "threads": torch.get_num_threads()},
        "gpus": gpus,
        "no_gpu_because": None if gpus else _why_no_gpu(),
    }


def _rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    cuda = f"CPU and CUDA {facts['cuda']}" if facts["cuda"] else "CPU-only (compiled without nvcc)"
    rows = [
        ("kvcanary", facts["version"]),
        ("build", cuda),
        ("architectures", " ".join(facts["architectures"]) or "none"),
        ("python", facts["python"]),
        ("torch", facts["torch"]),
        ("cpu", f"{facts['cpu']['isa']}, {facts['cpu']['threads']} threads"),
    ]
    for gpu in facts["gpus"]:
        state = f"unusable: {gpu['problem']}" if gpu["problem"] else "ready"
        memory = f"{gpu['memory_bytes'] / 2**30:.0f} GiB"
        rows.append((gpu["device"], f"{gpu['name']}, {gpu['architecture']}, {memory}, {state}"))
    if not facts["gpus"]:
        rows.append(("gpu", f"none: {facts['no_gpu_because']}"))
    return rows


def info(
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
    cmake_dir: Annotated[
        bool, typer.Option("--cmake-dir", help="Print only the CMake package's folder.")
    ] = False,
) -> None:
    """Show the build, its CUDA architectures and the devices."""
    if cmake_dir:
        print(Path(_native.__file__).parent / "lib/cmake/kvcanary")
        return
    facts = _facts()
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    table = Table(show_header=False, box=None, pad_edge=False)
    for label, value in _rows(facts):
        table.add_row(Text(label, style="bold"), Text(value))
    Console().print(table)
