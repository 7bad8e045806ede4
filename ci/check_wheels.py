"""Check release wheels: check_wheels.py TOOLCHAINS WHEEL... ci/wheels runs it, with cuobjdump on PATH."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from email import message_from_bytes
from pathlib import Path
from zipfile import ZipFile

from elftools.elf.elffile import ELFFile

ROOT = Path(__file__).parent.parent
MAX_BYTES = 15_000_000
NEWEST_GLIBC = 28
GPU_CODE = {"elf": {80, 89, 90, 100, 120}, "ptx": {120}}
LIBRARY = "kvcanary/lib/libkvcanary.so"
MAY_LINK = re.compile(r"(libkvcanary|libc|libm|libdl|librt|libpthread|libgcc_s|ld-linux-[\w-]+)\.so")
# Exported, the static CUDA and C++ runtimes could stand in for the ones that torch loads.
MUST_HIDE = re.compile(r"_*cuda|__cxa_|__gxx_")


def missing_files(tree: Path, version: str) -> Iterator[str]:
    expected = [
        LIBRARY,
        "kvcanary/py.typed",
        "kvcanary/_native.pyi",
        "kvcanary/_native.*.so",
        "kvcanary/lib/cmake/kvcanary/kvcanary*onfig.cmake",
        f"kvcanary-{version}.dist-info/licenses/LICENSE",
        *(f"kvcanary/{path.relative_to(ROOT)}" for path in ROOT.glob("include/**/*.h")),
        *(str(path.relative_to(ROOT / "python")) for path in ROOT.glob("python/**/*.py")),
    ]
    return (f"{pattern} is missing" for pattern in expected if not any(tree.glob(pattern)))


def linking_problems(binary: Path) -> Iterator[str]:
    with binary.open("rb") as file:
        elf = ELFFile(file)
        for tag in elf.get_section_by_name(".dynamic").iter_tags():
            if hasattr(tag, "needed") and not MAY_LINK.match(tag.needed):
                yield f"{binary.name} needs {tag.needed}"
            search_path = getattr(tag, "rpath", "") or getattr(tag, "runpath", "")
            if search_path and not all(folder.startswith("$ORIGIN") for folder in search_path.split(":")):
                yield f"{binary.name} looks for libraries outside the wheel: {search_path}"
        for symbol in elf.get_section_by_name(".dynsym").iter_symbols():
            if symbol["st_shndx"] != "SHN_UNDEF" and MUST_HIDE.match(symbol.name):
                yield f"{binary.name} exports {symbol.name}"


def gpu_code_problems(library: Path) -> Iterator[str]:
    for kind, expected in GPU_CODE.items():
        listing = subprocess.run(["cuobjdump", f"--list-{kind}", library], capture_output=True, text=True)
        found = {int(number) for number in re.findall(r"\.sm_(\d+)\.", listing.stdout)}
        if found != expected:
            yield f"{kind} code: expected architectures {sorted(expected)}, found {sorted(found)}"


def loading_problems(tree: Path, python: list[Path]) -> Iterator[str]:
    """What can be learnt without torch: every source parses, and every symbol of the module resolves."""
    suffix = "importlib.machinery.EXTENSION_SUFFIXES[0]"
    load = f"import ctypes, importlib.machinery; ctypes.CDLL('./kvcanary/_native' + {suffix})"
    for arguments in [["-m", "compileall", "-q", "kvcanary"], ["-c", load]]:
        run = subprocess.run([*python, *arguments], cwd=tree, capture_output=True, text=True)
        if run.returncode:
            yield f"it does not load: {run.stdout}{run.stderr}"


def problems(wheel: Path, tree: Path, toolchains: Path) -> Iterator[str]:
    version = (ROOT / "VERSION").read_text().strip()
    name = re.fullmatch(
        rf"kvcanary-{re.escape(version)}-cp3(\d+)-cp3\1-manylinux_2_(\d+)_(\w+)\.whl", wheel.name
    )
    if not name or int(name[2]) > NEWEST_GLIBC:
        yield f"its name should give version {version} and manylinux_2_{NEWEST_GLIBC} or older"
        return
    if wheel.stat().st_size >= MAX_BYTES:
        yield f"it should be under {MAX_BYTES / 1e6:.0f} MB"
    with ZipFile(wheel) as archive:
        archive.extractall(tree)
        metadata = message_from_bytes(archive.read(f"kvcanary-{version}.dist-info/METADATA"))
    if (licence := metadata["License-Expression"]) != "Apache-2.0":
        yield f"licence: expected Apache-2.0, found {licence}"
    yield from missing_files(tree, version)
    for binary in tree.rglob("*.so*"):
        if binary != tree / LIBRARY and not binary.name.startswith("_native."):
            yield f"{binary.relative_to(tree)} was vendored or renamed"
        yield from linking_problems(binary)
    yield from gpu_code_problems(tree / LIBRARY)
    python = [toolchains / f"python3.{name[1]}/bin/python"]
    if name[3] == "aarch64":
        python = [toolchains / "aarch64/bin/emulate", toolchains / f"python3.{name[1]}-aarch64/bin/python"]
    yield from loading_problems(tree, python)


def main(toolchains: Path, *wheels: Path) -> bool:
    passed = bool(wheels)
    for wheel in wheels:
        with tempfile.TemporaryDirectory() as tree:
            found = list(problems(wheel, Path(tree), toolchains.resolve()))
        print(f"{wheel.name}, {wheel.stat().st_size / 1e6:.1f} MB", *found or ["ok"], sep="\n  ")
        passed &= not found
    return passed


if __name__ == "__main__":
    sys.exit(0 if main(*map(Path, sys.argv[1:])) else 1)
