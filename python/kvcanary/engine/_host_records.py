"""The records of KV that an engine has offloaded, kept on the host by the place that the bytes have there."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvcanary.engine._rank import RankGuard


class HostRecords:
    """Each group has a table on the host, `[places, ..., words]`. A place is one slot, or one block's slots."""

    def __init__(self, rank: RankGuard, tables: Sequence[Tensor]) -> None:
        self._rank, self._tables = rank, tables
        self._copying: deque[tuple[Any, int, Tensor, Tensor]] = deque()
        """Records on their way to the host: an event, the group, the places and the rows."""

    def keep(self, index: int, places: Tensor, slots: Tensor) -> None:
        """The slots' records as they are at this point of the current stream. It never waits."""
        self._file(0)
        rows, event = self._rank.records(index, slots).to("cpu", non_blocking=True), None
        if self._rank.device.type == "cuda":
            event = torch.cuda.current_stream(self._rank.device).record_event()
        self._copying.append((event, index, places, rows))

    def rows(self, index: int, places: Tensor) -> Tensor:
        """One for each slot. It waits only for these places: the newest copies are behind the forward in flight."""
        needed = [
            nth
            for nth, (_, group, theirs, _) in enumerate(self._copying, 1)
            if group == index and torch.isin(theirs, places).any()
        ]
        self._file(max(needed, default=0))
        return self._tables[index][places].flatten(0, -2)

    def _file(self, at_least: int) -> None:
        """Moves the oldest copies to the tables, and then those that have arrived."""
        for nth in range(len(self._copying)):
            event, index, places, rows = self._copying[0]
            if event is not None:
                if nth >= at_least and not event.query():
                    return
                event.synchronize()
            self._tables[index][places] = rows.view(-1, *self._tables[index].shape[1:])
            self._copying.popleft()
