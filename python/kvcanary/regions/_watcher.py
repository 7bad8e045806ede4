from typing import NoReturn, Protocol

import torch

from kvcanary.guard._alerts import OnViolation, make_handler
from kvcanary.guard._decode import Entry
from kvcanary.guard._inbox import Inbox
from kvcanary.guard._results import Stats, Violation


class NativeWatcher(Protocol):
    def nbytes(self) -> int: ...
    def take(self, inbox: list[Entry], /) -> None: ...
    def stats(self) -> tuple[int, ...]: ...


class Watcher:
    """How a Seal and a StateGuard give their results: as a Guard does."""

    _native: NativeWatcher
    _device: torch.device

    def __init__(self, on_violation: OnViolation, subject: str) -> None:
        self._inbox = Inbox(make_handler(on_violation, subject))

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied")

    @property
    def nbytes(self) -> int:
        """The memory that it takes on the tensors' device."""
        return self._native.nbytes()

    def poll(self) -> list[Violation]:
        """Take the violations that have reached the host. Never waits."""
        return self._poll(last=False)

    def drain(self) -> list[Violation]:
        """Wait for the device, then `poll`."""
        self._settle()
        return self._poll(last=True)

    def stats(self, *, wait: bool = True) -> Stats:
        """The counters. With `wait=False` it touches no device, and counts the calls that have run."""
        if wait:
            self._settle()
        return Stats(**dict(zip(Stats.__dataclass_fields__, self._native.stats(), strict=True)))

    def _decode(self, entries: list[Entry]) -> list[Violation]:
        raise NotImplementedError

    def _has_news(self) -> bool:
        """Whether `poll` would return any, in a fraction of its time."""
        self._native.take(entries := self._inbox.entries)
        return bool(entries)

    def _poll(self, *, last: bool) -> list[Violation]:
        self._native.take(self._inbox.entries)
        return self._inbox.deliver(self._decode, last=last)

    def _settle(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
