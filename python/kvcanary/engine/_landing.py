"""A load that lands a layer at a time during a forward. A layer that comes late is right by any later audit."""

from collections.abc import Container, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvcanary import _native
from kvcanary.engine._evidence import Origin
from kvcanary.engine._inspector import place_of
from kvcanary.engine._prefixes import Prefix, slots_of
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._report import Report
from kvcanary.engine._results import without_slot
from kvcanary.engine._to_host import Milestone
from kvcanary.guard._results import Damage, Reason


class Landing:
    """Of these slots of one group. Each layer is looked at right after the engine has waited for it."""

    def __init__(self, rank: RankGuard, index: int, slots: Tensor, origin: Origin) -> None:
        self._rank, self._index, self._slots, self._origin = rank, index, slots, origin
        self._group = group = rank.groups[index]
        self._differs = slots.new_zeros(len(group.layers), len(slots), dtype=torch.bool)
        self._unread = dict(enumerate(self._differs))
        self._sources_each = len(group.sources) // len(group.layers)
        self._seen: list[tuple[Tensor, dict[str, Tensor], Tensor]] = []
        """A row of `_differs`, that layer's views, and their digests as it was read."""

    def compare(self, nth: int) -> None:
        """The group's `nth` layer, with the slots' records."""
        if (differs := self._unread.pop(nth, None)) is not None:
            count = self._sources_each
            self._rank.guards[self._index]._native.compare_pages(
                self._slots, len(self._slots), nth * count, count, differs
            )

    def note(self, nth: int, views: dict[str, Tensor]) -> None:
        """Where the slots have no records. `end` compares these views of that layer with what they hold then."""
        if (differs := self._unread.pop(nth, None)) is not None:
            self._seen.append((differs, views, self._digests(views)))

    def end(self, step: int, readers: Iterable[Prefix]) -> None:
        """After the forward, which was that check, and began these requests."""
        self.step, self._readers = step, list(readers)
        for differs, views, digests in self._seen:
            torch.ne(digests, self._digests(views), out=differs)
        self._differs = self._differs.to("cpu", non_blocking=True)
        self._copied = Milestone(self._rank.device)

    def report(self, damaged: Container[str] = ()) -> Report | None:
        """What the forward has computed is lost. Of requests that are `damaged` anyway, nothing more is told."""
        self._copied.wait()
        if not self._differs.any():
            return None
        report, rank, group, slots = Report(self.step), self._rank.rank, self._group, self._slots.cpu()
        for prefix in self._readers:
            table = torch.from_numpy(slots_of(group, self._index, prefix, np.arange(prefix.length)))
            own = self._differs & torch.isin(slots, table)
            if layers := tuple(layer for layer, row in zip(group.layers, own, strict=True) if row.any()):
                sources = tuple(name for layer in layers for name in group.layers[layer])
                position = int(torch.isin(table, slots[own.any(0)]).nonzero()[0])
                found = without_slot(Reason.BYTES, prefix.request_id, position, self.step)
                if prefix.request_id not in damaged:
                    report.violations.append((rank, None, replace(found, layers=layers, sources=sources)))
                report.add_damage(prefix.request_id, Damage(prefix.length, self.step - 1))
        place = place_of(self._rank.device, len(group.layers))
        report.add_evidence((rank, None), place._replace(origin=self._origin))
        report.counts["violations_found"] = len(report.violations)
        return report

    def _digests(self, views: dict[str, Tensor]) -> Tensor:
        words = torch.zeros_like(self._slots)
        _native.add_head_digests(views, 0, self._slots, words)
        return words
