"""The tensors that endpoints share."""

from dataclasses import dataclass
from enum import IntEnum

import torch

from kvcanary import _native
from kvcanary._arguments import INT32_MAX, expect_integer, expect_tensor
from kvcanary.ops import CanaryLaunchTag, RealKvSource


class PoolKind(IntEnum):
    FULL = 0
    SWA = 1


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class CanaryBufferGroup:
    """One pool's record buffers, each uint8 [slots, 32], and the KV bytes that the tail buffers cover."""

    kind: PoolKind
    k_head: torch.Tensor
    k_tail: torch.Tensor
    v_head: torch.Tensor | None = None
    v_tail: torch.Tensor | None = None
    real_kv_sources_k: tuple[RealKvSource, ...] = ()
    real_kv_sources_v: tuple[RealKvSource, ...] = ()
    swa_index_lut: torch.Tensor | None = None
    kv_token_id_vs_position_offset: int = 0

    def __post_init__(self) -> None:
        if self.kind not in tuple(PoolKind):
            raise ValueError(f"kind: expected PoolKind.FULL or PoolKind.SWA, got {self.kind!r}")
        expect_tensor(self.k_head, "k_head")
        expect_tensor(self.k_tail, "k_tail")
        if (self.v_head is None) != (self.v_tail is None):
            raise ValueError("v_head and v_tail: expected both or neither, got one")
        if self.real_kv_sources_v and not self.has_v_half:
            raise ValueError(
                "real_kv_sources_v: expected none, as a group without v_tail would not hash them"
            )

    @property
    def has_v_half(self) -> bool:
        return self.v_head is not None


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class ViolationLog:
    violation_ring: torch.Tensor
    violation_write_index: torch.Tensor

    @classmethod
    def allocate(cls, *, ring_capacity: int, device: torch.device | str) -> "ViolationLog":
        expect_integer(ring_capacity, "ring_capacity", 1, INT32_MAX)
        return cls(
            violation_ring=torch.zeros(
                ring_capacity, _native.VIOLATION_FIELDS, dtype=torch.int64, device=device
            ),
            violation_write_index=torch.zeros(1, dtype=torch.int32, device=device),
        )


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class CanaryDeviceState:
    """The log, and counters indexed by CanaryLaunchTag."""

    violation_log: ViolationLog
    kernel_run_counters: torch.Tensor
    slot_run_counters: torch.Tensor
    enable_chain_position_assert: torch.Tensor

    @classmethod
    def allocate(cls, *, ring_capacity: int = 1024, device: torch.device | str) -> "CanaryDeviceState":
        """An empty log, zeroed counters, and the position assert on."""
        return cls(
            violation_log=ViolationLog.allocate(ring_capacity=ring_capacity, device=device),
            kernel_run_counters=torch.zeros(len(CanaryLaunchTag), dtype=torch.int64, device=device),
            slot_run_counters=torch.zeros(len(CanaryLaunchTag), dtype=torch.int64, device=device),
            enable_chain_position_assert=torch.ones(1, dtype=torch.int32, device=device),
        )


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class ExpectedInputs:
    """What `input_ids` and `positions` should be, from a second source."""

    tokens: torch.Tensor
    positions: torch.Tensor
