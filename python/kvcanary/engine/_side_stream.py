import torch


class SideStream:
    """What is launched inside `with` follows the current stream's work so far, and runs beside what comes next.

    On a CPU it runs in line. It keeps its events and avoids `torch.cuda.stream`, to spare the host.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.Stream(device) if device.type == "cuda" else None
        self._callers: torch.Stream | None = None
        if self._stream is not None:
            self._index = self._stream.device_index
            self._forked, self._finished = torch.Event(device), torch.Event(device)

    def __enter__(self) -> None:
        if self._stream is not None:
            self._callers = torch.accelerator.current_stream(self._index)
            self._forked.record(self._callers)
            self._forked.wait(self._stream)
            torch.accelerator.set_stream(self._stream)

    def __exit__(self, *_: object) -> None:
        if self._stream is not None and self._callers is not None:
            self._finished.record(self._stream)
            torch.accelerator.set_stream(self._callers)

    def join(self) -> None:
        """The stream from which it was last entered waits for it."""
        if self._callers is not None:
            self._finished.wait(self._callers)
            self._callers = None
