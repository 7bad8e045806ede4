"""The records of KV that an engine has offloaded, kept on the host by the place that the bytes have there."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from kvcanary.engine._rank import RankGuard
from kvcanary.engine._to_host import Milestone


class HostRecords:
    """Each group has a table on the host, `[places, ..., words]`. A place is one slot, or one block's slots."""

    def __init__(self, rank: RankGuard, tables: Sequence[Tensor]) -> None:
        self._rank, self._tables = rank, tables
        self._copying: deque[tuple[Milestone, int, Tensor, Tensor]] = deque()
        """Records on their way to the host: their arrival, the group, the places and the rows."""

    def keep(self, index: int, places: Tensor, slots: Tensor) -> None:
        """The slots' records as they are at this point of the current stream. It never waits."""
        self._file(0)
        rows = self._rank.records(index, slots).to("cpu", non_blocking=True)
        self._copying.append((Milestone(self._rank.device), index, places, rows))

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
            arrival, index, places, rows = self._copying[0]
            if nth >= at_least and not arrival.is_reached():
                return
            arrival.wait()
            self._tables[index][places] = rows.view(-1, *self._tables[index].shape[1:])
            self._copying.popleft()
