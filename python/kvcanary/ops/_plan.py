"""The plan call and the token scatter. Like verify and write, they never wait and can be captured."""

import torch

from kvcanary import _native
from kvcanary.ops._types import VerifyPlan, WritePlan


def launch_canary_plan_kernels(
    *,
    verify_plan_out: VerifyPlan,
    write_plan_out: WritePlan,
    req_pool_indices: torch.Tensor,
    prefix_lens: torch.Tensor,
    extend_seq_lens: torch.Tensor,
    req_to_token: torch.Tensor,
    swa_window_size: int = 0,
    full_to_swa_index_mapping: torch.Tensor | None = None,
    verify_capacity: int,
    req_to_verify_expected_tokens: torch.Tensor | None = None,
    req_to_verify_expected_tokens_valid_lens: torch.Tensor | None = None,
    kv_token_id_vs_position_offset: int = 0,
) -> None:
    """Fill both plans for one step. If the entries do not fit, the verify plan's `enable` becomes 0."""
    _native.canary_plan(
        verify_plan_out,
        write_plan_out,
        req_pool_indices,
        prefix_lens,
        extend_seq_lens,
        req_to_token,
        swa_window_size,
        full_to_swa_index_mapping,
        verify_capacity,
        req_to_verify_expected_tokens,
        req_to_verify_expected_tokens_valid_lens,
        kv_token_id_vs_position_offset,
    )


def launch_scatter_req_token_ids_kernel(
    *, flat_in: torch.Tensor, offsets: torch.Tensor, req_pool_indices: torch.Tensor, pool_out: torch.Tensor
) -> None:
    """Copy each request's range of `flat_in` to the start of its row of `pool_out`, cut at the row's end."""
    _native.canary_scatter_tokens(flat_in, offsets, req_pool_indices, pool_out)
