"""SGLang never empties its ring of violations, and so reports nothing more once that is full."""

import logging
import time
from collections.abc import Callable
from typing import Any

logger = logging.getLogger("kvcanary")

_SECONDS_BETWEEN_RINGS = 10.0  # damage that stays is found at every step, and would flood the log


class Ring:
    def __init__(self, reporter: Any) -> None:
        self._reporter, self._log = reporter, reporter._device_state.violation_log
        self._emptied = -_SECONDS_BETWEEN_RINGS

    def report(self, original: Callable[..., None], **options: Any) -> None:
        """Around `ViolationReporter.log_or_raise_violation`."""
        original(**options)
        capacity, now = len(self._log.violation_ring), time.monotonic()
        if (
            self._reporter._last_logged_write_index == capacity
            and now >= self._emptied + _SECONDS_BETWEEN_RINGS
        ):
            lost = int(self._log.violation_write_index) - capacity
            logger.warning("kv_canary: %d more violations did not fit in the ring, which starts again", lost)
            self._log.violation_write_index.zero_()
            self._reporter._last_logged_write_index, self._emptied = 0, now
