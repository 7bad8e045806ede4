import dataclasses
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from kvcanary import _native
from kvcanary._arguments import expect_names
from kvcanary.guard._alerts import OnViolation
from kvcanary.guard._decode import Entry, decode
from kvcanary.guard._memory import allocate
from kvcanary.guard._results import Violation
from kvcanary.regions._views import memory_order, own_view, with_two_axes
from kvcanary.regions._watcher import Watcher


class Seal(Watcher):
    """Keeps digests of tensors that should not change, such as weights and scales, and checks them.

    Calls run on the current stream, and those on one Seal must be ordered.

    Args:
        tensors: by name, of any dtype and strides, on one device. Their present bytes are taken as right.
        scrub_period: `check` hashes every byte within this many calls.
        on_violation: "log", "raise", or a callable that takes one Violation. Acts in `poll` and `drain`.
    """

    _native: _native.Seal

    def __init__(
        self, tensors: Mapping[str, Tensor], *, scrub_period: int = 1024, on_violation: OnViolation = "log"
    ) -> None:
        expect_names(tensors, "tensors")
        super().__init__(on_violation, "sealed tensor")
        self._views = {name: own_view(name, tensor) for name, tensor in tensors.items()}
        self._orders = [memory_order(view) for view in self._views.values()]
        self._native = _native.Seal(self._as_hashed(self._views), scrub_period, allocate)
        self._indices = {name: index for index, name in enumerate(tensors)}
        self._tensors = list(tensors.values())
        self._note_addresses()
        self._device = self._tensors[0].device

    def check(self) -> None:
        """After each forward: hash this step's share of the bytes. It never waits, and can be captured."""
        self._follow_moves()
        self._native.check()

    def audit(self) -> None:
        """Hash every byte, as after a wake-up. It never waits."""
        self._follow_moves()
        self._native.audit()

    def update(self, names: Iterable[str] | Mapping[str, Tensor] | None = None) -> None:
        """These tensors, or all, were changed on purpose. A mapping gives the tensors that replace them."""
        indices = self._find(names)
        if isinstance(names, Mapping):
            self._adopt(
                [names.get(name, old) for name, old in zip(self._indices, self._tensors, strict=True)]
            )
        self._follow_moves()
        if len(indices) == len(self._tensors):
            self._native.update(0, len(indices))
        else:
            for index in indices:
                self._native.update(index, 1)

    def digests(self) -> dict[str, int]:
        """Of the tensors as they are now: the same for any strides or device. Waits."""
        self._follow_moves()
        found = torch.empty(len(self._views), dtype=torch.int64, device=self._device)
        _native.tensor_digests({name: with_two_axes(view) for name, view in self._views.items()}, found)
        return {name: word % 2**64 for name, word in zip(self._views, found.tolist(), strict=True)}

    def _find(self, names: Iterable[str] | None) -> set[int]:
        if names is None:
            return set(self._indices.values())
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise TypeError(f"names: expected a collection of names, got {type(names).__name__}")
        indices = set()
        for count, name in enumerate(names):
            if not isinstance(name, str) or name not in self._indices:
                raise ValueError(f"names: expected those of sealed tensors, got {name!r}")
            if count == 2**20:  # it may have no end
                raise ValueError(f"names: expected at most {count}, got more")
            indices.add(self._indices[name])
        return indices

    def _as_hashed(self, views: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each keeps the order that it was sealed in, so that its digests hold if its strides change."""
        ordered = zip(views.items(), self._orders, strict=True)
        return {name: with_two_axes(view.permute(order)) for (name, view), order in ordered}

    def _note_addresses(self) -> None:
        """Of our views too: if their storage is freed, a tensor that replaces one may get its very address."""
        self._watched = [*self._tensors, *self._views.values()]
        self._addresses = _native.addresses(self._watched)

    def _follow_moves(self) -> None:
        if _native.addresses(self._watched) != self._addresses:
            self._adopt(self._tensors)

    def _adopt(self, tensors: list[Tensor]) -> None:
        views = {name: own_view(name, tensor) for name, tensor in zip(self._views, tensors, strict=True)}
        for (name, view), old in zip(views.items(), self._views.values(), strict=True):
            if (view.shape, view.dtype, view.device) != (old.shape, old.dtype, old.device):
                was, now = (f"{each.dtype} {list(each.shape)} on {each.device}" for each in (old, view))
                raise ValueError(f"tensor {name!r}: expected {was}, as it was sealed, got {now}")
        self._native.move(self._as_hashed(views))
        self._views, self._tensors = views, tensors
        self._note_addresses()

    def _decode(self, entries: list[Entry]) -> list[Violation]:
        """The native log has a tensor's index in place of a slot."""
        names = list(self._views)
        return [
            dataclasses.replace(
                each, sources=(names[each.slot or 0],), slot=None, page=None, expected=None, found=None
            )
            for each in decode(entries, (), 1)
        ]
