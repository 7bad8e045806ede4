"""The installed package as a C++ SDK: both examples are built against it and run."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import kvcanary
from kvcanary.cli import app

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix():
    cmake_dir = Path(CliRunner().invoke(app, ["info", "--cmake-dir"]).stdout.strip())
    assert (cmake_dir / "kvcanaryConfig.cmake").exists()
    return cmake_dir.parents[2]


def test_the_program_builds_against_a_moved_copy_and_runs(prefix, tmp_path):
    for folder in ("include", "lib"):
        shutil.copytree(prefix / folder, tmp_path / "moved" / folder)
    flags = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Wpedantic -Werror"
    run(
        "cmake",
        "-S",
        EXAMPLES / "cpp",
        "-B",
        tmp_path / "build",
        f"-DCMAKE_PREFIX_PATH={tmp_path / 'moved'}",
        flags,
    )
    run("cmake", "--build", tmp_path / "build")
    assert str(tmp_path / "moved") in run("ldd", tmp_path / "build/guard_example")
    assert run(tmp_path / "build/guard_example").splitlines() == [
        f"kvcanary {kvcanary.__version__}",
        "evict page 5",
        "bytes differ in slot 21, position 1",
        "2 tokens complete a group",
        "capped to 30.00 and -13.86",
    ]


def test_the_extension_builds_with_no_flags_and_runs(prefix, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SKBUILD")}
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-build-isolation",
        "--no-deps",
        "--target",
        tmp_path,
    ]
    run(*install, EXAMPLES / "extension", env=environment)
    (tmp_path / "kvcanary").symlink_to(prefix)
    output = run(
        sys.executable,
        "-c",
        "import capped; print(capped.kvcanary_version(), capped.softcap(2000, 30))",
        cwd=tmp_path,
    )
    assert output.split() == [kvcanary.__version__, "30.0"]


def test_the_library_exports_its_api_and_nothing_else(prefix):
    headers = "".join(header.read_text() for header in (prefix / "include/kvcanary").iterdir())
    declared = re.findall(r"^KVCANARY_API [^(]*?(\w+)\(", headers, re.MULTILINE)
    symbols = run(
        "nm", "--dynamic", "--defined-only", "--demangle", prefix / "lib/libkvcanary.so"
    ).splitlines()
    for_the_binding = [
        f"engine::{name}"
        for name in ("add_head_digests", "byte_dates", "mark_logits", "record_states", "verify_states")
    ]
    assert sorted(line.split(maxsplit=2)[2].partition("(")[0] for line in symbols) == sorted(
        f"kvcanary::{name}" for name in declared + for_the_binding
    )
    assert set(re.findall(r"#include <(.*)>", headers)) == {"stdint.h"}


def test_neither_binary_links_torch_or_a_shared_cuda_runtime(prefix):
    for binary in (prefix / "lib/libkvcanary.so", kvcanary._native.__file__):
        needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "--dynamic", binary))
        assert "libc.so.6" in needed
        assert not [name for name in needed if re.search("torch|c10|cuda", name)]
