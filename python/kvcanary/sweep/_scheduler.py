from collections.abc import Callable

import torch

from kvcanary._arguments import expect_integer
from kvcanary.ops import VerifyPlan
from kvcanary.sweep._build import Planner
from kvcanary.sweep._core_cursor import CoreCursor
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
        self._cursor = (
            CoreCursor()
            if self._planner.has_core
            else Cursor(unlocked_only=unlocked_only, check_tokens=check_tokens)
        )
        self.sweeps = 0

    def step(self) -> None:
        """Check this step's share of the tree, if it has one."""
        self._steps_to_go -= 1
        if self._cursor.finished:
            if self._steps_to_go > 0:
                return
            self._steps_to_go = self._interval
        try:
            self._check(self._next_plan())
        except BaseException:
            self._cursor.reset()  # it has passed slots that were not checked
            raise
        self.sweeps += self._cursor.finished

    def _next_plan(self) -> VerifyPlan:
        planner, cursor, budget = self._planner, self._cursor, self._slots_per_step
        if budget is None:
            return planner.whole()
        if isinstance(cursor, CoreCursor):
            return planner.from_columns(cursor.advance(planner.walk_core(), budget))
        return planner.from_nodes(lambda root: cursor.advance(root, budget))
