import os
import shutil
import subprocess
from pathlib import Path

import pytest

from kvcanary import _native

HERE = Path(__file__).parent


def test_the_cpp_entry_points(tmp_path):
    compiler = shutil.which(os.environ.get("CXX", "c++")) or pytest.skip("needs a C++ compiler")
    package, program = Path(_native.__file__).parent, tmp_path / "program"
    library = next(package.glob("lib/libkvcanary.so*"))
    flags = ["-std=c++20", f"-I{package}/include", f"-Wl,-rpath,{library.parent}"]
    subprocess.run([compiler, *flags, HERE / "entry_points.cpp", library, "-o", program], check=True)
    subprocess.run([program], check=True)
