import dataclasses
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from kvcanary import _native
from kvcanary._arguments import expect_names, integers
from kvcanary.guard._alerts import OnViolation
from kvcanary.guard._batch import Batch
from kvcanary.guard._decode import Entry, decode
from kvcanary.guard._indices import Indices, as_tensor
from kvcanary.guard._memory import allocate
from kvcanary.guard._results import Reason, Violation
from kvcanary.regions._views import memory_order, own_view
from kvcanary.regions._watcher import Watcher

_MOST_LISTED = 2**22


def _by_slot(sources: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views [slots, 1, ...], with each slot's axes in the order of their memory."""
    views: dict[str, Tensor] = {}
    for name, tensor in sources.items():
        view = own_view(name, tensor, most_axes=7)
        first = next(iter(views.values()), view)
        if view.ndim == 0 or view.numel() == 0 or len(view) != len(first):
            slots = len(first) if views else "slots"
            raise ValueError(f"tensor {name!r}: expected a non-empty [{slots}, ...], got {list(view.shape)}")
        views[name] = view.permute(0, *(axis for axis in memory_order(view) if axis != 0)).unsqueeze(1)
    return views


class StateGuard(Watcher):
    """Keeps a record of the prefix that each slot of recurrent state stands for, and checks the pool against them.

    Calls run on the current stream, and those on one StateGuard must be ordered. Given tensors, none waits, and
    all can be captured in a CUDA graph.

    Args:
        sources: live views `[num_slots, ...]` by name, of any dtype and strides, on one device.
        reserved_slots: where the engine dumps padding.
        scrub_period: one part in so many of each live state is hashed between steps.
        on_violation: "log", "raise", or a callable that takes one Violation. Acts in `poll` and `drain`.
    """

    _native: _native.StateGuard

    def __init__(
        self,
        sources: Mapping[str, Tensor],
        *,
        reserved_slots: Iterable[int] = (),
        scrub_period: int = 128,
        on_violation: OnViolation = "log",
    ) -> None:
        expect_names(sources, "sources")
        super().__init__(on_violation, "recurrent state")
        views = _by_slot(sources)
        reserved = sorted(set(integers(reserved_slots, "reserved_slots").tolist()))
        self._native = _native.StateGuard(views, reserved, scrub_period, allocate)
        self._names, self._tensors = tuple(sources), list(sources.values())
        self._addresses = _native.addresses(self._tensors)
        self._device, self._num_slots = self._tensors[0].device, len(self._tensors[0])

    def verify(self, batch: Batch, reads: Tensor) -> Tensor:
        """Before the forward. Returns bool `[R]`, on the device: true for each request that must be dropped.

        Args:
            reads: `[R]`, the slot whose state the kernel starts each request from, or -1 if it starts from none.
        """
        self._expect_in_place()
        return self._native.verify(batch, reads, self._new_mask)

    def record(self, batch: Batch, writes: Tensor) -> None:
        """After the forward, with the batch of the latest `verify`.

        Args:
            writes: `[T]`, the slot that now holds the state after each new token, or -1.
        """
        self._expect_in_place()
        self._native.record(batch, writes)

    def checkpoint(self, slots: Indices) -> None:
        """Hash these states whole, so that each later check of them, or of a copy, compares every byte."""
        self._expect_in_place()
        self._native.checkpoint(self._listed("slots", slots))

    def audit_slots(self, slots: Indices) -> None:
        """Check the bytes of states that no request reads, such as idle checkpoints."""
        self._expect_in_place()
        self._native.audit_slots(self._listed("slots", slots))

    def copy_slots(self, source: Indices, target: Indices) -> None:
        """Follow the engine's `pool[target] = pool[source]`. -1 is padding."""
        self._native.copy_slots(self._listed("source", source), self._listed("target", target, distinct=True))

    def free_slots(self, slots: Indices) -> None:
        """Note that these states were dropped for good, so that a later read of them is reported."""
        self._native.free_slots(self._listed("slots", slots))

    def _expect_in_place(self) -> None:
        if _native.addresses(self._tensors) != self._addresses:
            raise RuntimeError(
                "sources: their memory has moved, as resize_() and share_memory_() move it. Make a new StateGuard"
            )

    def _new_mask(self, requests: int) -> Tensor:
        return torch.empty(requests, dtype=torch.bool, device=self._device)

    def _listed(self, name: str, slots: Indices, *, distinct: bool = False) -> Tensor:
        return as_tensor(
            name, slots, range(-1, self._num_slots), _MOST_LISTED, self._device, distinct=distinct
        )

    def _decode(self, entries: list[Entry]) -> list[Violation]:
        without_values = Reason.BYTES | Reason.STALE_BYTES
        return [
            dataclasses.replace(each, expected=None, found=None) if each.reasons in without_values else each
            for each in decode(entries, self._names, 1)
        ]
