"""The arguments of the calls. The native module validates them at each launch."""

from dataclasses import dataclass
from enum import IntEnum, IntFlag

import torch

from kvcanary import _native
from kvcanary._arguments import INT32_MAX, expect_integer


class RealKvHashMode(IntEnum):
    NONE = _native.HASH_NONE
    PARTIAL = _native.HASH_PARTIAL
    ALL = _native.HASH_ALL


class CanaryLaunchTag(IntEnum):
    HEAD_K_FULL = 0
    HEAD_V_FULL = 1
    TAIL_K_FULL = 2
    TAIL_V_FULL = 3
    SWEEP_K_FULL = 4
    SWEEP_V_FULL = 5
    HEAD_K_SWA = 6
    HEAD_V_SWA = 7
    TAIL_K_SWA = 8
    TAIL_V_SWA = 9
    SWEEP_K_SWA = 10
    SWEEP_V_SWA = 11


class FailReason(IntFlag):
    VERIFY_CHAIN_HASH_MISMATCH = _native.FAIL_REASONS["VERIFY_CHAIN_HASH_MISMATCH"]
    VERIFY_POSITION_MISMATCH = _native.FAIL_REASONS["VERIFY_POSITION_MISMATCH"]
    VERIFY_REAL_KV_HASH_MISMATCH = _native.FAIL_REASONS["VERIFY_REAL_KV_HASH_MISMATCH"]
    WRITE_TOKEN_MISMATCH = _native.FAIL_REASONS["WRITE_TOKEN_MISMATCH"]
    WRITE_POSITION_MISMATCH = _native.FAIL_REASONS["WRITE_POSITION_MISMATCH"]
    VERIFY_TOKEN_MISMATCH = _native.FAIL_REASONS["VERIFY_TOKEN_MISMATCH"]
    INDEX_OUT_OF_RANGE = _native.FAIL_REASONS["INDEX_OUT_OF_RANGE"]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class RealKvSource:
    """KV bytes to hash. Slot s starts in row `s // page_size`, at byte `s % page_size * num_bytes_per_token`."""

    tensor: torch.Tensor
    page_size: int
    num_bytes_per_token: int
    read_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class VerifyOrWriteContext:
    canary_buf: torch.Tensor
    kernel_kind: CanaryLaunchTag
    violation_ring: torch.Tensor
    violation_write_index: torch.Tensor
    slot_run_counter: torch.Tensor
    kernel_run_counter: torch.Tensor
    real_kv_sources: tuple[RealKvSource, ...]
    real_kv_hash_mode: RealKvHashMode
    enable_chain_position_assert: torch.Tensor


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class VerifyPlan:
    verify_slot_indices: torch.Tensor
    verify_expected_tokens: torch.Tensor
    verify_expected_positions: torch.Tensor
    verify_prev_slot_indices: torch.Tensor
    verify_num_valid: torch.Tensor
    enable: torch.Tensor

    @classmethod
    def allocate(cls, *, verify_capacity: int, device: torch.device | str) -> "VerifyPlan":
        """An enabled plan with no valid entry."""
        expect_integer(verify_capacity, "verify_capacity", 1, INT32_MAX)

        def column(value: int) -> torch.Tensor:
            return torch.full((verify_capacity,), value, dtype=torch.int64, device=device)

        return cls(
            verify_slot_indices=column(0),
            verify_expected_tokens=column(-1),
            verify_expected_positions=column(0),
            verify_prev_slot_indices=column(-1),
            verify_num_valid=torch.zeros(1, dtype=torch.int32, device=device),
            enable=torch.ones(1, dtype=torch.int32, device=device),
        )


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class WritePlan:
    write_offsets: torch.Tensor
    write_seed_slot_indices: torch.Tensor
    write_num_valid_reqs: torch.Tensor

    @classmethod
    def allocate(cls, *, write_req_capacity: int, device: torch.device | str) -> "WritePlan":
        """A plan with no valid request."""
        expect_integer(write_req_capacity, "write_req_capacity", 1, INT32_MAX)
        return cls(
            write_offsets=torch.zeros(write_req_capacity + 1, dtype=torch.int64, device=device),
            write_seed_slot_indices=torch.full((write_req_capacity,), -1, dtype=torch.int64, device=device),
            write_num_valid_reqs=torch.zeros(1, dtype=torch.int32, device=device),
        )
