"""What `poll` and `drain` do about violations, and about a Guard that checks nothing."""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from kvcanary.guard._results import CorruptionError, Violation

OnViolation = Literal["log", "raise"] | Callable[[Violation], object]

logger = logging.getLogger("kvcanary")

LINES_PER_INTERVAL = 10
INTERVAL_SECONDS = 10.0
IDLE_STEPS = 64


class _RateLimitedLog:
    def __init__(self) -> None:
        self._interval_end = 0.0
        self._lines_left = 0
        self._withheld = 0

    def __call__(self, violations: list[Violation]) -> None:
        if not violations and not self._withheld:
            return
        if (now := time.monotonic()) >= self._interval_end:
            if self._withheld:
                logger.error("corrupt KV cache: %d more violations were not logged", self._withheld)
            self._interval_end = now + INTERVAL_SECONDS
            self._lines_left = LINES_PER_INTERVAL
            self._withheld = 0
        shown = violations[: self._lines_left]
        self._lines_left -= len(shown)
        self._withheld += len(violations) - len(shown)
        for violation in shown:
            logger.error("corrupt KV cache: %s", violation)


def _raise(violations: list[Violation]) -> None:
    if violations:
        raise CorruptionError(violations)


class _CallEach:
    """If the callback raises, the violations after that one wait for the next poll."""

    def __init__(self, callback: Callable[[Violation], object]) -> None:
        self._callback = callback
        self._waiting: deque[Violation] = deque()

    def __call__(self, violations: list[Violation]) -> None:
        self._waiting.extend(violations)
        while self._waiting:
            self._callback(self._waiting.popleft())


def make_handler(on_violation: OnViolation) -> Callable[[list[Violation]], None]:
    if callable(on_violation):
        return _CallEach(on_violation)
    if on_violation not in ("log", "raise"):
        raise ValueError(f"on_violation: expected 'log', 'raise' or a callable, got {on_violation!r}")
    return _RateLimitedLog() if on_violation == "log" else _raise


class IdleWatch:
    """Warns, once per spell, when steps pass and no slot is checked: silence would read as a clean cache."""

    def __init__(self) -> None:
        self._checked = 0
        self._since_step = 0
        self._warned = False

    def update(self, steps: int, slots_checked: int) -> None:
        if slots_checked != self._checked:
            self._checked, self._since_step, self._warned = slots_checked, steps, False
        elif steps - self._since_step >= IDLE_STEPS and not self._warned:
            self._warned = True
            logger.warning(
                "nothing was checked in the last %d steps: do prefix_lens and block_table describe the cache?",
                steps - self._since_step,
            )
