"""What the plugin hooks, and when it proves it."""

import functools
import logging
from typing import Any

import torch
from sglang.srt.kv_canary.pool_patcher import api as pool_api
from sglang.srt.kv_canary.runner import kernel_launcher

import kvcanary
from kvcanary import _native, ops
from kvcanary.integrations.sglang import _launchers, _phase, _pools, _proof, _softcap
from kvcanary.integrations.sglang._hooks import Hook, after_hooks_are_applied, expect_applied
from kvcanary.integrations.sglang._settings import Settings
from kvcanary.integrations.sglang._stop import failure_message, sglang_version, stop_on_failure

logger = logging.getLogger("kvcanary")

_KERNELS = "sglang.kernels.ops"
_REPLACEMENTS: dict[str, Any] = {
    f"{_KERNELS}.kv_canary.verify.launch_canary_verify_kernel": _launchers.verify,
    f"{_KERNELS}.kv_canary.write.launch_canary_write_kernel": ops.launch_canary_write_kernel,
    f"{_KERNELS}.kv_canary.plan.api.launch_canary_plan_kernels": ops.launch_canary_plan_kernels,
    f"{_KERNELS}.kv_canary.scatter_req_token_ids.launch_scatter_req_token_ids_kernel": (
        ops.launch_scatter_req_token_ids_kernel
    ),
    f"{_KERNELS}.activation.softcap.softcap_inplace_logits": _softcap.softcap_inplace_logits,
    f"{_KERNELS}.activation.softcap.softcap_to_float32_logits": _softcap.softcap_to_float32_logits,
    f"{_KERNELS}.activation.softcap.cast_to_float32_logits": _softcap.cast_to_float32_logits,
    f"{_KERNELS}.activation.softcap.gathered_softcap_logits": _softcap.gathered_softcap_logits,
    "sglang.srt.utils.phase_checker.SimplePhaseChecker.update": _phase.update,
}
_V_GATE = "sglang.srt.kv_canary.runner.kernel_launcher.passes_v_half_gate"
_ATTACH = "sglang.srt.kv_canary.pool_patcher.api.attach_canary_buffers"


def install(settings: Settings) -> None:
    _expect_usable_accelerator()
    replaced = [Hook(target, function) for target, function in _REPLACEMENTS.items()]
    if not settings.stock_sources:
        replaced.append(Hook(_V_GATE, lambda tag: True))
    attach = Hook(_ATTACH, functools.partial(_after_attach, settings), after=True)
    for pool_class, attacher in _pools.attachers(stock_sources=settings.stock_sources).items():
        pool_api.register_pool_attacher(pool_class, attacher)

    def prove() -> None:
        with stop_on_failure("proving its hooks"):
            expect_applied([*replaced, attach])
            _proof.prove_launchers()
            _proof.prove_softcap()
            _phase.prove()
            for hook in replaced:
                hook.expect_reached()

    after_hooks_are_applied(prove)


def _expect_usable_accelerator() -> None:
    """The softcap calls are replaced even without --kv-canary, and would otherwise fail at the first request."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return
    if accelerator.type != "cuda" or torch.version.hip:
        name = "ROCm" if torch.version.hip else accelerator.type
        raise RuntimeError(f"kvcanary runs on CPUs and NVIDIA GPUs, and this torch is built for {name}")
    if not _native.cuda_version() and torch.cuda.device_count():
        raise RuntimeError("this machine has a GPU, and this build of kvcanary is CPU-only")


def _after_attach(settings: Settings, groups: Any, *, pool: Any, config: Any, device: Any, **_: Any) -> None:
    """Runs in each worker once its pool exists, before any graph is captured."""
    mode = config.real_kv_hash_mode
    period = settings.scrub_period if mode == ops.RealKvHashMode.ALL else 1
    for group in groups:
        k, v = group.real_kv_sources_k, group.real_kv_sources_v if group.has_v_half else None
        try:
            _proof.prove_faults_are_seen(device, mode, k, v)
        except Exception as error:
            # SGLang answers an Exception here by stopping all its processes, and would not notice an exit.
            raise RuntimeError(failure_message(f"injecting faults on {device}", error)) from error
        for buffer in (group.k_tail, group.v_tail):
            if period > 1 and buffer is not None:
                _launchers.start_scrub(buffer, period)
        logger.info(
            "kvcanary %s in SGLang %s saw its injected faults on %s. %s, %s group: %s",
            kvcanary.__version__,
            sglang_version(),
            device,
            type(pool).__name__,
            group.kind.name,
            _coverage(group, mode, period),
        )


def _coverage(group: Any, mode: Any, period: int) -> str:
    v_runs = kernel_launcher.passes_v_half_gate(kernel_launcher.CanaryLaunchTag.TAIL_V_FULL)
    k, v = len(group.real_kv_sources_k), len(group.real_kv_sources_v) if v_runs else 0
    if k + v == 0:
        return "records only" + (
            ", as --kv-canary-real-data is none" if mode == ops.RealKvHashMode.NONE else ""
        )
    amount = "every byte" if mode == ops.RealKvHashMode.ALL else "the first 16 bytes"
    return f"{amount} of {k} K and {v} V sources, " + (
        f"once in {period} reads" if period > 1 else "at every read"
    )
