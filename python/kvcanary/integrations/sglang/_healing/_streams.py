"""SGLang launches forwards on one stream, and its scheduler's own may be ahead of that."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from kvcanary.engine._check import Check


def kept(slots: torch.Tensor) -> torch.Tensor:
    """SGLang may free it while the current stream is yet to read it."""
    if slots.is_cuda:
        slots.record_stream(torch.cuda.current_stream(slots.device))
    return slots


class Streams:
    """Our checks run on the stream of the forwards, in order. `groups` are those that a forward writes to."""

    def __init__(self, scheduler: Any, device: torch.device, groups: slice) -> None:
        self._scheduler, self._device, self._groups = scheduler, device, groups
        self._on_gpu = device.type == "cuda"
        self._unjoined: Check | None = None
        self._is_fenced = True
        if self._on_gpu:
            torch.cuda.synchronize(device)

    def end(self, check: Check) -> None:
        """After its forward."""
        self._unjoined, self._is_fenced = check.end(self._groups), False

    def join(self) -> None:
        """On the stream of the forwards. Until then, the last step's bytes are read beside the sampling."""
        if self._unjoined is not None:
            self._unjoined.done(self._groups)
            self._unjoined = None

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        """What runs inside comes after all that either stream has been given."""
        forwards = self._scheduler.forward_stream
        if self._on_gpu:
            forwards.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(forwards) if self._on_gpu else contextlib.nullcontext():
            self.join()
            yield

    def fence(self) -> None:
        """Before the scheduler rewrites tables that a step in flight reads. It does not wait for our kernels."""
        if self._is_fenced:
            return
        with self.in_turn():
            self._is_fenced = True
        if self._on_gpu:
            self._scheduler.wait_for_launched_forward()
