"""As `Hooks.wrap`, for objects that take no new attributes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any


def wrap_slotted(owner: Any, hooks: Mapping[str, Callable[..., Any]]) -> None:
    members: dict[str, Any] = {
        name: staticmethod(functools.partial(hook, getattr(owner, name))) for name, hook in hooks.items()
    }
    if not hasattr(owner, "__struct_fields__"):  # msgspec declares the slots itself
        members["__slots__"] = ()
    owner.__class__ = type(type(owner).__name__, (type(owner),), members)
