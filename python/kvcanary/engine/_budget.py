"""How much of a rank's time may go to looking at bad bytes, since the engine's tokens wait meanwhile."""

import contextlib
import time
from collections.abc import Iterator

_SECONDS = 1.0
_IN_SECONDS = 10.0


class Budget:
    """One for all of a rank's groups. Work that has begun is finished, so the last piece may overdraw it."""

    def __init__(self) -> None:
        self._interval_end = self._seconds_left = 0.0

    def has_time(self) -> bool:
        if (now := time.monotonic()) >= self._interval_end:
            self._interval_end, self._seconds_left = now + _IN_SECONDS, _SECONDS
        return self._seconds_left > 0

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._seconds_left -= time.monotonic() - start
