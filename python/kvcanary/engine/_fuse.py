"""Keeps a fault of our own from taking the server down."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from kvcanary.engine._results import HandlerError
from kvcanary.guard._alerts import logger

P = ParamSpec("P")
T = TypeVar("T")


class Fuse:
    """Runs our part of each hook. After one has raised, it runs nothing more."""

    def __init__(self, mode: str) -> None:
        self._stops_server = mode == "raise"
        self.fault: str | None = None

    def run(self, action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        if self.fault is not None:
            return None
        try:
            return action(*args, **kwargs)
        except Exception as error:
            if self._stops_server or isinstance(error, HandlerError):
                raise
            logger.exception("a fault in kvcanary itself")
            self.fault = repr(error)
            return None
