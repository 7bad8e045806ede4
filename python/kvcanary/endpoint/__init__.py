"""Binds record buffers, sources and counters to the verify and write kernels, under SGLang's names."""

from kvcanary.endpoint._decode import RingReport, RingViolation, decode_violations
from kvcanary.endpoint._endpoint import CanaryEndpoint, build_endpoints_from_group
from kvcanary.endpoint._state import (
    CanaryBufferGroup,
    CanaryDeviceState,
    ExpectedInputs,
    PoolKind,
    ViolationLog,
)

__all__ = [
    "CanaryBufferGroup",
    "CanaryDeviceState",
    "CanaryEndpoint",
    "ExpectedInputs",
    "PoolKind",
    "RingReport",
    "RingViolation",
    "ViolationLog",
    "build_endpoints_from_group",
    "decode_violations",
]
