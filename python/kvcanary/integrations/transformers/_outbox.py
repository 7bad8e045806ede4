"""Final results that wait for their audit."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from kvcanary.integrations.transformers._layout import engine_class


class Outbox:
    def __init__(self, deliver: Callable[[list[Any]], None], stream: torch.cuda.Stream | None) -> None:
        self._deliver = deliver
        self._stream = stream
        self._held: deque[tuple[int, torch.cuda.Event | None, list[Any]]] = deque()

    def post(self, outputs: list[Any], turn: int) -> None:
        """Streamed tokens leave at once. The audits of the rest must be on the stream already."""
        if streamed := [output for output in outputs if not output.is_finished()]:
            self._deliver(streamed)
        if final := [output for output in outputs if output.is_finished()]:
            event = self._stream.record_event() if self._stream else None
            self._held.append((turn, event, final))

    def wait(self, turn: int) -> bool:
        """Wait for the audits of what was posted up to `turn`, and say whether there is any."""
        events = [event for posted, event, _ in self._held if posted <= turn]
        if events and events[-1] is not None:
            events[-1].synchronize()
        return bool(events)

    def release(self, turn: int) -> None:
        while self._held and self._held[0][0] <= turn:
            self._deliver(self._held.popleft()[2])

    def fail(self, error: Exception) -> None:
        while self._held:
            outputs = self._held.popleft()[2]
            for output in outputs:
                output.status, output.error = engine_class("requests.RequestStatus").FAILED, str(error)
            self._deliver(outputs)
