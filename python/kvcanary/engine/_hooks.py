"""Wrapping methods of single objects, so that other engines in the process stay as they are."""

import functools
import weakref
from collections.abc import Callable
from typing import Any


class Hooks:
    """Holds its objects weakly: a cycle would keep a dropped engine's memory until the next garbage collection.

    That costs each hook a call, which is spared for an engine that ends only with its process.
    """

    def __init__(self, *, for_good: bool = False) -> None:
        self._for_good = for_good
        self._installed: list[tuple[weakref.ref[Any], str, object]] = []

    def wrap(self, owner: object, name: str, hook: Callable[..., Any]) -> None:
        """`owner.name(...)` becomes `hook(original, ...)`."""
        previous = vars(owner).get(name)
        if previous is None and not self._for_good:
            # Not a WeakMethod, which is slow for a hook that runs for each request at each step.
            method = getattr(owner, name)
            bind, target = method.__func__.__get__, weakref.ref(method.__self__)
            setattr(owner, name, lambda *args, **kwargs: hook(bind(target()), *args, **kwargs))
        else:
            setattr(owner, name, functools.partial(hook, getattr(owner, name)))
        self._installed.append((weakref.ref(owner), name, previous))

    def remove(self) -> None:
        while self._installed:
            reference, name, previous = self._installed.pop()
            if (owner := reference()) is None:
                continue
            if previous is None:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)
