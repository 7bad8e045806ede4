"""An import-only stand-in for SGLang's CUDA kernel package.

SGLang imports names from it even on the CPU. Every name imports, and calling one is an error.
"""

import importlib.abc
import importlib.machinery
import sys


class _Absent:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, name):
        return _attribute(self._name, name)

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"{self._name} is not part of the CPU set-up")


def _attribute(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(f"{owner}.{name}")


class _Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.startswith(f"{__name__}."):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = lambda name: _attribute(module.__name__, name)


def __getattr__(name):
    return _attribute(__name__, name)


__path__ = []
sys.meta_path.append(_Submodules())
