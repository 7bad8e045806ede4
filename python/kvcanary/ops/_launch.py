"""Verify and write. Both run on the current stream, never wait for it, and can be captured in a CUDA graph."""

import torch

from kvcanary import _native
from kvcanary.ops._types import VerifyOrWriteContext, VerifyPlan, WritePlan


def launch_canary_verify_kernel(
    *, context: VerifyOrWriteContext, plan: VerifyPlan, check_verify_expected_token: bool
) -> None:
    """Check each entry of `plan` against its record, and append a row to the ring for each that fails."""
    _native.canary_verify(context, plan, check_verify_expected_token, None, 1)


def launch_canary_write_kernel(
    *,
    context: VerifyOrWriteContext,
    plan: WritePlan,
    input_ids: torch.Tensor,
    positions: torch.Tensor,
    out_cache_loc: torch.Tensor,
    enable_write_input_assert: bool,
    expected_input_tokens: torch.Tensor | None = None,
    expected_input_positions: torch.Tensor | None = None,
) -> None:
    """Write the record of each new token. The expected tensors are given exactly when the assert is on."""
    _native.canary_write(
        context,
        plan,
        input_ids,
        positions,
        out_cache_loc,
        enable_write_input_assert,
        expected_input_tokens,
        expected_input_positions,
        None,
    )
