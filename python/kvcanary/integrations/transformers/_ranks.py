"""Under tensor parallelism each rank has a scheduler of its own. They stay alike by judging the same reports."""

from typing import Any

import torch.distributed as dist

from kvcanary.engine._report import Report


class Ranks:
    def __init__(self, processor: Any) -> None:
        self._helper, self._status = processor.distributed_helper, processor.background_thread_status
        self.count: int = self._helper.tp_size

    @property
    def have_parted(self) -> bool:
        """After a hard stop another rank may have left its loop, and would never answer."""
        return self.count > 1 and self._status.tp_status >= self._status.HARD_STOP

    def gather(self, mine: list[Report]) -> list[Report]:
        """All ranks call it at the same points of the loop. With nothing to report, it is one small all-reduce."""
        if self.count == 1:
            return mine
        # The engine's own exchange, since that is what a rank that has crashed will answer with.
        most, status, *_ = self._helper.tp_all_reduce_state(len(mine), self._status.DONT_STOP)
        if status == self._status.HARD_STOP:
            self._status.update_with_tp_status(status)
        elif most:
            everyones: list[Any] = [None] * self.count
            dist.all_gather_object(everyones, mine, group=self._helper.cpu_comm_group)
            return [report for reports in everyones for report in reports]
        return []
