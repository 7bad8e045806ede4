"""The tests marked `every_isa` run again on the CPU paths that this machine would not choose."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvcanary import _native

WIDTHS = ["baseline", "avx2", "avx512"]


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
