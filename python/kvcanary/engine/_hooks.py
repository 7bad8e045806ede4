"""Wrapping methods of single objects, so that other engines in the process stay as they are."""

import weakref
from collections.abc import Callable
from typing import Any


class Hooks:
    """Holds its objects weakly: a cycle would keep a dropped engine's memory until the next garbage collection."""

    def __init__(self) -> None:
        self._installed: list[tuple[weakref.ref[Any], str, object]] = []

    def wrap(self, owner: object, name: str, hook: Callable[..., Any]) -> None:
        """`owner.name(...)` becomes `hook(original, ...)`."""
        previous = vars(owner).get(name)
        method = weakref.WeakMethod(getattr(owner, name)) if previous is None else lambda: previous
        self._installed.append((weakref.ref(owner), name, previous))
        setattr(owner, name, lambda *args, **kwargs: hook(method(), *args, **kwargs))

    def remove(self) -> None:
        while self._installed:
            reference, name, previous = self._installed.pop()
            if (owner := reference()) is None:
                continue
            if previous is None:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)
