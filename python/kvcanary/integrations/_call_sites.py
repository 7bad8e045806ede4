"""`KVCANARY_KERNELS=1`: putting kvcanary's kernels behind an engine's own functions."""

import functools
import importlib.util
import inspect
import os
import pkgutil
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from kvcanary import _native
from kvcanary.engine._events import show_logs
from kvcanary.guard._alerts import logger

SWITCH = "KVCANARY_KERNELS"
Function = Callable[..., Any]

answered: Counter[str] = Counter()
"""By the function's name, this process's calls that our kernels took. Compiled code and graph replays do not count."""
handed_back: Counter[str] = Counter()
"""Likewise, the calls that went on to the engine's own code."""
_replaced: dict[str, tuple[Function, Function]] = {}


def kernels_are_enabled() -> bool:
    if (value := os.environ.get(SWITCH) or "0") not in ("0", "1"):
        raise ValueError(f"{SWITCH}: expected 0 or 1, got {value!r}")
    return value == "1"


def _count(calls: Counter[str], name: str, first_time: str) -> None:
    # torch.compile would compile its caller again for each value of the count.
    if not torch.compiler.is_compiling():
        calls[name] += 1
        if calls[name] == 1:
            logger.info("%s: %s %s", SWITCH, name, first_time)


def ours_or_theirs(name: str, ours: Function, theirs: Function) -> Function:
    """`ours` refuses a call as the kernels do: with TypeError or ValueError, before it changes an argument."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            result = ours(*args, **kwargs)
        except (TypeError, ValueError) as reason:
            _count(handed_back, name, f"is left to the engine for calls like this one: {reason}")
        else:
            _count(answered, name, "runs on kvcanary's kernel")
            return result
        return theirs(*args, **kwargs)

    return call


@dataclass(frozen=True)
class CallSite:
    module: str
    name: str
    ours: Function
    """It has the parameters of the engine's function."""
    callers: tuple[str, ...]
    """Modules that must use the function. If they had stopped, replacing it would silently do nothing."""

    @property
    def target(self) -> str:
        return f"{self.module}.{self.name}"

    def replacement(self, theirs: Function) -> Function:
        return ours_or_theirs(self.name, self.ours, theirs)


def _source(module: str) -> str:
    """Without importing the module, which may need a device that this process has not chosen yet."""
    spec = importlib.util.find_spec(module)
    return getattr(spec and spec.loader, "get_source", lambda _: None)(module) or ""


def _find(site: CallSite) -> Function:
    try:
        theirs: Function = pkgutil.resolve_name(f"{site.module}:{site.name}")
        sources = {caller: _source(caller) for caller in site.callers}
    except (ImportError, AttributeError) as error:
        raise LookupError(f"cannot find {site.target} and its callers ({error})") from error
    expected, got = (list(inspect.signature(each).parameters) for each in (site.ours, theirs))
    if expected != got:
        raise LookupError(f"{site.target}: expected the parameters {expected}, got {got}")
    for caller, source in sources.items():
        if not re.search(rf"(?<!def )\b{site.name}\b", source):
            raise LookupError(f"{caller} does not use {site.name}")
    return theirs


def _expect_usable_accelerator() -> None:
    """Or the first request would fail."""
    if torch.version.hip:
        raise RuntimeError("kvcanary runs on CPUs and NVIDIA GPUs, and this torch is built for ROCm")
    if not _native.cuda_version() and torch.cuda.device_count():
        raise RuntimeError("this machine has a GPU, and this build of kvcanary is CPU-only")


def _rebind(pairs: Iterable[tuple[Function, Function]]) -> None:
    """In every module, as `from ... import` makes copies of a name."""
    new_by_id = {id(old): new for old, new in pairs}
    for module in list(sys.modules.values()):
        for name, value in list(vars(module).items()) if isinstance(module, ModuleType) else ():
            if id(value) in new_by_id:
                setattr(module, name, new_by_id[id(value)])


def replace(sites: Iterable[CallSite]) -> None:
    """All of them, or none and a LookupError that says what has moved. One that is in place stays as it is."""
    show_logs()
    _expect_usable_accelerator()
    found = {site: _find(site) for site in sites if site.target not in _replaced}
    pairs = {
        site.target: (theirs, functools.wraps(theirs)(site.replacement(theirs)))
        for site, theirs in found.items()
    }
    _rebind(pairs.values())
    _replaced.update(pairs)


def restore() -> None:
    """Gives the engine its own functions back, for a comparison. A captured graph keeps what it has."""
    _rebind((ours, theirs) for theirs, ours in _replaced.values())
    _replaced.clear()
