"""Print the folder that holds dlpack.h, without importing the package that ships it."""

import sys
from importlib.util import find_spec
from pathlib import Path

for package, folder in [("tvm_ffi", "include/dlpack"), ("torch", "include/ATen")]:
    spec = find_spec(package)
    if spec and spec.origin and (header := Path(spec.origin).parent / folder / "dlpack.h").exists():
        print(header.parent)
        break
else:
    sys.exit("dlpack.h was not found: install apache-tvm-ffi, or torch 2.10 or later")
