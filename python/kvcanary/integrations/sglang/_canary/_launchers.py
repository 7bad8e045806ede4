"""Verify with a rolling scrub. SGLang's other three launchers are replaced by kvcanary.ops as they are."""

from dataclasses import dataclass

import torch

from kvcanary import _native
from kvcanary.endpoint._endpoint import SWEEP_TAGS
from kvcanary.ops import VerifyOrWriteContext, VerifyPlan

# An attribute of the record buffer, which is all that a launch is told about its pool.
_SCRUB = "_kvcanary_scrub"


@dataclass(frozen=True)
class _Scrub:
    visits: torch.Tensor
    period: int


def start_scrub(buffer: torch.Tensor, period: int) -> None:
    """Call it before any graph is captured: a graph that allocated the counts would zero them at each replay."""
    setattr(buffer, _SCRUB, _Scrub(buffer.new_zeros(len(buffer), dtype=torch.int32), period))


def verify(*, context: VerifyOrWriteContext, plan: VerifyPlan, check_verify_expected_token: bool) -> None:
    scrub = getattr(context.canary_buf, _SCRUB, None)
    if scrub is None or context.kernel_kind in SWEEP_TAGS:
        _native.canary_verify(context, plan, check_verify_expected_token, None, 1)
    else:
        _native.canary_verify(context, plan, check_verify_expected_token, scrub.visits, scrub.period)
