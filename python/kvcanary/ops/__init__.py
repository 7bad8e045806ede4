"""The record kernels, under SGLang's names.

The calls read their arguments by attribute, so SGLang's own dataclass instances work as well as these.
"""

from kvcanary.ops._launch import launch_canary_verify_kernel, launch_canary_write_kernel
from kvcanary.ops._plan import launch_canary_plan_kernels, launch_scatter_req_token_ids_kernel
from kvcanary.ops._types import (
    CanaryLaunchTag,
    FailReason,
    RealKvHashMode,
    RealKvSource,
    VerifyOrWriteContext,
    VerifyPlan,
    WritePlan,
)

__all__ = [
    "CanaryLaunchTag",
    "FailReason",
    "RealKvHashMode",
    "RealKvSource",
    "VerifyOrWriteContext",
    "VerifyPlan",
    "WritePlan",
    "launch_canary_plan_kernels",
    "launch_canary_verify_kernel",
    "launch_canary_write_kernel",
    "launch_scatter_req_token_ids_kernel",
]
