"""SGLang's check that the canary's calls come in order, in torch ops: its own is compiled by Triton at start-up."""

from typing import Any

import torch


def update(self: Any, *, expect_phase: int, next_phase: int, caller_name: str = "") -> None:
    """`SimplePhaseChecker.update`. The state stays on the device, so a CUDA graph replays the check."""
    in_order = self._enable_assert_device <= (self._phase == int(expect_phase))
    torch._assert_async(in_order, f"kv_canary: {caller_name} expected phase {int(expect_phase)}")
    self._phase.fill_(int(next_phase))


def prove() -> None:
    from sglang.srt.utils.phase_checker import SimplePhaseChecker

    checker = SimplePhaseChecker(initial_phase=0, device=torch.device("cpu"))
    checker.enable_assert()
    for phase in range(2):
        checker.update(expect_phase=phase, next_phase=phase + 1)
