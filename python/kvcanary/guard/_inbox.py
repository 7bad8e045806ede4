"""From a native log to the caller and its `on_violation`."""

from collections.abc import Callable

from kvcanary.guard._alerts import Handler
from kvcanary.guard._decode import Entry
from kvcanary.guard._results import Violation


class Inbox:
    def __init__(self, handle: Handler) -> None:
        self.entries: list[Entry] = []
        self.polled = 0
        """The violations that have been delivered, repeats included."""
        self._handle = handle

    def deliver(self, decode: Callable[[list[Entry]], list[Violation]], *, last: bool) -> list[Violation]:
        """What an interrupt cuts short stays in `entries`, and comes again at the next poll."""
        if not self.entries:
            self._handle([], last)
            return []
        violations = decode(self.entries)
        entries, polled = self.entries, self.polled
        try:
            # Before the handler, which may poll or ask for the counters.
            self.entries, self.polled = [], polled + sum(violation.count for violation in violations)
            self._handle(violations, last)
        except KeyboardInterrupt:
            self.entries, self.polled = entries, polled
            raise
        return violations
