"""What `poll` and `drain` do about violations, and about a Guard that checks nothing."""

import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal

from kvcanary.guard._results import CorruptionError, Violation

OnViolation = Literal["log", "raise"] | Callable[[Violation], object]

logger = logging.getLogger("kvcanary")

LINES_PER_INTERVAL = 10
INTERVAL_SECONDS = 10.0
MOST_WAITING = 4096
IDLE_STEPS = 64
BLANK_SLOTS = 64


Handler = Callable[[list[Violation], bool], None]
"""Takes a poll's violations, and whether no poll need follow, as after `drain`."""


class RateLimitedLog:
    def __init__(
        self, line: str = "corrupt KV cache: %s", rest: str = "%d more lines were not logged"
    ) -> None:
        self._line, self._rest = line, rest
        self._interval_end = 0.0
        self._lines_left = 0
        self._withheld = 0

    def __call__(self, items: Sequence[object], last: bool) -> None:
        if not items and not self._withheld:
            return
        if (now := time.monotonic()) >= self._interval_end:
            self._log_withheld()
            self._interval_end = now + INTERVAL_SECONDS
            self._lines_left = LINES_PER_INTERVAL
        shown = items[: self._lines_left]
        self._lines_left -= len(shown)
        self._withheld += len(items) - len(shown)
        for item in shown:
            logger.error(self._line, item)
        if last:
            self._log_withheld()

    def _log_withheld(self) -> None:
        if self._withheld:
            logger.error(self._rest, self._withheld)
        self._withheld = 0

    __del__ = _log_withheld


def _log_of(subject: str) -> RateLimitedLog:
    return RateLimitedLog(f"corrupt {subject}: %s", f"corrupt {subject}: %d more violations were not logged")


def _raise(subject: str, violations: list[Violation], _: bool) -> None:
    if violations:
        error = CorruptionError(violations)
        error._subject = subject
        raise error


class _CallEach:
    """If the callback raises, that violation is logged, and those after it wait for the next poll."""

    def __init__(self, callback: Callable[[Violation], object], subject: str) -> None:
        self._callback, self._subject = callback, subject
        self._waiting: deque[Violation] = deque()
        self._overflow = _log_of(subject)

    def __call__(self, violations: list[Violation], last: bool) -> None:
        self._waiting.extend(violations)
        try:
            while self._waiting:
                self._call(self._waiting.popleft())
        except KeyboardInterrupt:
            offered_again = set(map(id, violations))
            self._waiting = deque(waiting for waiting in self._waiting if id(waiting) not in offered_again)
            raise
        finally:
            excess = len(self._waiting) - MOST_WAITING
            self._overflow([self._waiting.pop() for _ in range(excess)], last)

    def _call(self, violation: Violation) -> None:
        try:
            self._callback(violation)
        except BaseException:
            logger.error("corrupt %s (on_violation raised): %s", self._subject, violation)
            raise


def make_handler(on_violation: OnViolation, subject: str = "KV cache") -> Handler:
    if callable(on_violation):
        return _CallEach(on_violation, subject)
    if on_violation not in ("log", "raise"):
        raise ValueError(f"on_violation: expected 'log', 'raise' or a callable, got {on_violation!r}")
    return _log_of(subject) if on_violation == "log" else functools.partial(_raise, subject)


class CoverageWatch:
    """Warns when silence would be taken for a clean cache.

    That is when nothing is checked, the sources are not what the engine writes, or findings are being dropped.
    """

    def __init__(self) -> None:
        self._last = (0, 0, 0, 0, 0)
        self._idle_steps = self._blank_slots = 0
        self._next_drop_warning = 0.0

    def update(self, steps: int, recorded: int, blank: int, checked: int, dropped: int) -> None:
        last_steps, last_recorded, last_blank, last_checked, last_dropped = self._last
        self._last = steps, recorded, blank, checked, dropped
        if dropped > last_dropped:
            self._warn_of_drops(dropped)
        if blank - last_blank < recorded - last_recorded:
            self._blank_slots = 0
        elif blank > last_blank:
            self._count_blank(blank - last_blank)
        if checked != last_checked:
            self._idle_steps = 0
        else:
            # An engine that records and never verifies takes steps too.
            self._count_idle(steps - last_steps or recorded != last_recorded)

    def _count_blank(self, slots: int) -> None:
        before = self._blank_slots
        self._blank_slots += slots
        if before < BLANK_SLOTS <= self._blank_slots:
            logger.warning(
                "the last %d new tokens were all zeros: are the sources views of the live cache, not copies?",
                self._blank_slots,
            )

    def _count_idle(self, steps: int) -> None:
        before = self._idle_steps
        self._idle_steps += steps
        if before < IDLE_STEPS <= self._idle_steps:
            logger.warning(
                "nothing was checked in the last %d steps: is step or verify called, with the real prefix_lens?",
                self._idle_steps,
            )

    def _warn_of_drops(self, total: int) -> None:
        if (now := time.monotonic()) >= self._next_drop_warning:
            self._next_drop_warning = now + INTERVAL_SECONDS
            logger.warning("the violation log was full: %d findings have been dropped so far", total)
