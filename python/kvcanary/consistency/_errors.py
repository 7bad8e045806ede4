"""The exceptions of a check, and the argument tests that their messages share."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._report import Report


class ServerError(Exception):
    """The server could not be reached, refused a request or sent something unusable.

    `status` is the HTTP status, if there was one. When `run` raises this, `report` has what was measured.
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.report: Report | None = None


class NonFinite(ServerError):
    """The server could not write its reply, because a logprob was NaN."""


class FlushNotAgreed(ValueError):
    """This kind of server cannot be checked without emptying its cache."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `run`. `report` has what was measured."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name}: expected an integer of at least {least}, got {value!r}")


def require_amount(name: str, value: object, least: float = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < math.inf:
        raise ValueError(f"{name}: expected a finite number of at least {least}, got {value!r}")
