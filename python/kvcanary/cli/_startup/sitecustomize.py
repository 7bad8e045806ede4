"""`kvcanary run` puts this folder on PYTHONPATH, so every Python of its command runs this file as it starts.

That may be any Python, with or without kvcanary. Nothing is imported until an engine is.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# By module, the function of kvcanary that takes it. vLLM loads its plugin itself, if it is there.
_ENGINES = {
    "transformers.generation.continuous_batching.continuous_api": "guard_engines",
    "transformers.cli.serving.utils": "guard_server",
    "vllm": None,
}


def _guard(name: str, module: ModuleType) -> None:
    try:
        if _ENGINES[name] is None:
            if importlib.util.find_spec("kvcanary") is None:
                raise ImportError("No module named 'kvcanary'")
            return
        adapter = importlib.import_module("kvcanary.integrations.transformers._everywhere")
    except ImportError as error:
        sys.stderr.write(
            f"kvcanary run: WARNING: {name.split('.')[0]} is UNGUARDED in {sys.executable}, "
            f"which cannot import kvcanary ({error}). Install it there\n"
        )
    else:
        getattr(adapter, str(_ENGINES[name]))(module)


class _Loader:
    def __init__(self, name: str, loader: Any) -> None:
        self._name, self._loader = name, loader

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._loader, attribute)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _guard(self._name, module)


class _Finder:
    """Finds nothing itself. It has the other finders' loaders call `_guard`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _ENGINES:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(name, spec.loader)
                return spec  # type: ignore[no-any-return]
        return None


def _run_the_hidden_one() -> None:
    """Python runs only the first sitecustomize on its path, and the user or the system may have one."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_the_hidden_one()
