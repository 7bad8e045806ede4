"""The CPU paths that this machine would not choose. Tests marked `every_isa` run again on each."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from kvcanary import _native

ON_ARM = platform.machine() == "aarch64"
WIDTHS = ["baseline", "neon"] if ON_ARM else ["baseline", "avx2", "avx512"]


@pytest.mark.parametrize("folder", ["guard", "logits", "compress"])
@pytest.mark.parametrize("isa", WIDTHS[:-1])
def test_a_narrower_instruction_set_is_as_good(isa, folder):
    if WIDTHS.index(isa) >= WIDTHS.index(_native.cpu_isa()):
        pytest.skip(f"{isa} is not narrower than what the other tests run on")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "every_isa and not cuda",
        Path(__file__).parent / folder,
    ]
    run = subprocess.run(command, env={**os.environ, "KVCANARY_CPU_ISA": isa}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@pytest.mark.skipif(ON_ARM, reason="reads x86 code")
def test_the_cap_is_vectorised_without_avx512():
    """Only the cap divides floats in a loop, and only the baseline's code spells that without a `v`."""
    library = Path(_native.__file__).parent / "lib/libkvcanary.so"
    assert "\tdivps " in subprocess.check_output(["objdump", "--disassemble", library], text=True)
