from collections.abc import Callable

import torch

from kvcanary._arguments import expect_integer
from kvcanary.ops import VerifyPlan
from kvcanary.sweep._build import Planner
from kvcanary.sweep._cursor import Cursor


class SweepScheduler:
    """Sweeps a prefix tree now and then. Call `step` once per engine step, outside any CUDA graph.

    Args:
        radix_cache: the tree. It and the arguments not listed here are those of `build_verify_plan_radix_sweep`.
        check: takes each plan, and must launch its work before it returns: `guard.sweep`, for example.
        interval: a sweep starts at every `interval`th step, or as soon after as the last one has ended.
        slots_per_step: spread a sweep over steps, with at most this many entries in each. None: all in one.

    Attributes:
        sweeps: how many have been completed.
    """

    def __init__(
        self,
        radix_cache: object,
        check: Callable[[VerifyPlan], object],
        *,
        interval: int,
        slots_per_step: int | None = None,
        swa_window_size: int = 0,
        full_to_swa_index_mapping: torch.Tensor | None = None,
        unlocked_only: bool = False,
        check_tokens: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        if not callable(check):
            raise TypeError(f"check: expected a callable, such as guard.sweep, got {type(check).__name__}")
        expect_integer(interval, "interval", 1)
        if slots_per_step is not None:
            expect_integer(slots_per_step, "slots_per_step", 1)
        self._planner = Planner(
            radix_cache, swa_window_size, full_to_swa_index_mapping, unlocked_only, check_tokens, device
        )
        self._check = check
        self._interval = self._steps_to_go = int(interval)
        self._slots_per_step = None if slots_per_step is None else int(slots_per_step)
        self._cursor = Cursor(unlocked_only=unlocked_only, check_tokens=check_tokens)
        self._next_slot: int | None = None
        self._under_way = False
        self.sweeps = 0

    def step(self) -> None:
        """Check this step's share of the tree, if it has one."""
        self._steps_to_go -= 1
        if not self._under_way:
            if self._steps_to_go > 0:
                return
            self._steps_to_go = self._interval
        if self._slots_per_step is None:
            plan = self._planner.whole()
        elif self._planner.has_core:
            plan = self._slice_of_core(self._slots_per_step)
        else:
            plan = self._slice_of_nodes(self._slots_per_step)
        self._check(plan)
        self.sweeps += not self._under_way

    def _slice_of_nodes(self, budget: int) -> VerifyPlan:
        plan = self._planner.from_nodes(lambda root: self._cursor.advance(root, budget))
        self._under_way = not self._cursor.finished
        return plan

    def _slice_of_core(self, budget: int) -> VerifyPlan:
        """The core can only be walked whole, in an order that changes with the tree, so slices go by slot."""
        columns = self._planner.walk_core()
        slots = columns[0]
        ahead = (
            torch.arange(len(slots))
            if self._next_slot is None
            else (slots >= self._next_slot).nonzero()[:, 0]
        )
        self._under_way, self._next_slot = len(ahead) > budget, None
        if self._under_way:
            lowest, chosen = slots[ahead].topk(budget, largest=False, sorted=False)
            ahead, self._next_slot = ahead[chosen], int(lowest.max()) + 1
        return self._planner.from_columns([column[ahead] for column in columns])
