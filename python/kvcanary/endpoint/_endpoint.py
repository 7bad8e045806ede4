from dataclasses import dataclass

import torch

from kvcanary import _native
from kvcanary.endpoint._state import (
    CanaryBufferGroup,
    CanaryDeviceState,
    ExpectedInputs,
    PoolKind,
    ViolationLog,
)
from kvcanary.ops import (
    CanaryLaunchTag,
    RealKvHashMode,
    RealKvSource,
    VerifyOrWriteContext,
    VerifyPlan,
    WritePlan,
)

SWEEP_TAGS = frozenset(tag for tag in CanaryLaunchTag if tag.name.startswith("SWEEP"))


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class CanaryEndpoint:
    """One tag's launches. They run on the current stream, never wait, and can be captured in a CUDA graph."""

    kernel_kind: CanaryLaunchTag
    canary_buf: torch.Tensor
    full_to_swa_index_mapping: torch.Tensor | None
    real_kv_sources: tuple[RealKvSource, ...]
    slot_run_counter_view: torch.Tensor
    kernel_run_counter_view: torch.Tensor
    enable_chain_position_assert: torch.Tensor

    def launch_per_forward(
        self,
        *,
        verify_plan: VerifyPlan,
        write_plan: WritePlan,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        out_cache_loc: torch.Tensor,
        enable_write_input_assert: bool = False,
        enable_verify_token_assert: bool = False,
        expected_inputs: ExpectedInputs | None = None,
        violation_log: ViolationLog,
        real_kv_hash_mode: RealKvHashMode,
    ) -> None:
        """Verify the cached tokens, then write the new ones. `out_cache_loc` holds the full pool's slots."""
        if self.kernel_kind in SWEEP_TAGS:
            raise NotImplementedError(self._wrong_kind("launch_per_forward", "HEAD or TAIL"))
        expected_tokens = expected_positions = None
        if enable_write_input_assert:
            if expected_inputs is None:
                raise ValueError(
                    "expected_inputs: expected them, as enable_write_input_assert is on, got None"
                )
            expected_tokens, expected_positions = expected_inputs.tokens, expected_inputs.positions
        context = self._context(violation_log, real_kv_hash_mode)
        _native.canary_verify(context, verify_plan, enable_verify_token_assert, None, 1)
        _native.canary_write(
            context,
            write_plan,
            input_ids,
            positions,
            out_cache_loc,
            enable_write_input_assert,
            expected_tokens,
            expected_positions,
            self.full_to_swa_index_mapping,
        )

    def launch_sweep(
        self,
        *,
        verify_plan: VerifyPlan,
        violation_log: ViolationLog,
        real_kv_hash_mode: RealKvHashMode,
        check_tokens: bool = False,
    ) -> None:
        """Verify only. `check_tokens` is for a plan that was built with it."""
        if self.kernel_kind not in SWEEP_TAGS:
            raise NotImplementedError(self._wrong_kind("launch_sweep", "SWEEP"))
        _native.canary_verify(
            self._context(violation_log, real_kv_hash_mode), verify_plan, check_tokens, None, 1
        )

    def _wrong_kind(self, method: str, wanted: str) -> str:
        return f"{method}: expected a {wanted} endpoint, got {CanaryLaunchTag(self.kernel_kind).name}"

    def _context(self, log: ViolationLog, mode: RealKvHashMode) -> VerifyOrWriteContext:
        return VerifyOrWriteContext(
            canary_buf=self.canary_buf,
            kernel_kind=self.kernel_kind,
            violation_ring=log.violation_ring,
            violation_write_index=log.violation_write_index,
            slot_run_counter=self.slot_run_counter_view,
            kernel_run_counter=self.kernel_run_counter_view,
            real_kv_sources=self.real_kv_sources,
            real_kv_hash_mode=mode,
            enable_chain_position_assert=self.enable_chain_position_assert,
        )


def build_endpoints_from_group(
    *, group: CanaryBufferGroup, device_state: CanaryDeviceState
) -> tuple[CanaryEndpoint, ...]:
    """One endpoint for each tag of the group's kind, in tag order. The V tags need a V half."""
    kind = PoolKind(group.kind)
    halves = {
        "K": (group.k_head, group.k_tail, group.real_kv_sources_k),
        "V": (group.v_head, group.v_tail, group.real_kv_sources_v),
    }
    endpoints = []
    for tag in CanaryLaunchTag:
        stage, half, pool = tag.name.split("_")
        head, tail, sources = halves[half]
        if pool != kind.name or head is None or tail is None:
            continue
        endpoints.append(
            CanaryEndpoint(
                kernel_kind=tag,
                # Before the forward, the new tokens' bytes do not exist yet.
                canary_buf=head if stage == "HEAD" else tail,
                real_kv_sources=() if stage == "HEAD" else tuple(sources),
                full_to_swa_index_mapping=group.swa_index_lut if kind is PoolKind.SWA else None,
                slot_run_counter_view=device_state.slot_run_counters[tag : tag + 1],
                kernel_run_counter_view=device_state.kernel_run_counters[tag : tag + 1],
                enable_chain_position_assert=device_state.enable_chain_position_assert,
            )
        )
    return tuple(endpoints)
