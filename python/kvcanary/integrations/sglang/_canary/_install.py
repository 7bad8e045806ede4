"""What the plugin hooks, and when it proves it."""

import functools
import logging
from typing import Any

import torch
from sglang.srt.kv_canary.pool_patcher import api as pool_api
from sglang.srt.kv_canary.runner import kernel_launcher
from sglang.srt.plugins.hook_registry import HookType

import kvcanary
from kvcanary import _native, ops
from kvcanary.engine._hooks import Hooks
from kvcanary.integrations.sglang._canary import _cpu, _launchers, _phase, _pools, _proof, _softcap, _tokens
from kvcanary.integrations.sglang._canary._hooks import Hook, after_hooks_are_applied, expect_applied
from kvcanary.integrations.sglang._canary._non_finite import NonFinite, last_layers
from kvcanary.integrations.sglang._canary._refusals import refuse_what_records_cannot_follow
from kvcanary.integrations.sglang._canary._retraction import Retraction
from kvcanary.integrations.sglang._canary._ring import Ring
from kvcanary.integrations.sglang._canary._settings import Settings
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
_CANARY = "sglang.srt.kv_canary"
_V_GATE = f"{_CANARY}.runner.kernel_launcher.passes_v_half_gate"


def install(settings: Settings) -> None:
    _expect_usable_accelerator()
    replaced = [Hook(target, function) for target, function in _REPLACEMENTS.items()]
    if not settings.stock_sources:
        replaced.append(Hook(_V_GATE, lambda tag: True))
    additions = _additions(settings)
    for pool_class, attacher in _pools.attachers(stock_sources=settings.stock_sources).items():
        pool_api.register_pool_attacher(pool_class, attacher)

    def prove() -> None:
        with stop_on_failure("proving its hooks"):
            expect_applied(replaced + additions)
            _proof.prove_launchers()
            _proof.prove_softcap()
            _phase.prove()
            for hook in replaced:
                hook.expect_reached()

    after_hooks_are_applied(prove)


def _additions(settings: Settings) -> list[Hook]:
    retraction, tokens = Retraction(), f"{_CANARY}.req_to_expected_token_ids_manager"
    after: dict[str, Any] = {
        f"{_CANARY}.pool_patcher.api.attach_canary_buffers": functools.partial(_after_attach, settings),
        f"{_CANARY}.api.install_canary": functools.partial(_after_install, retraction),
        f"{_CANARY}.config.CanaryConfig.from_env": _tokens.switch_on,
        "sglang.srt.model_executor.forward_batch_info.ForwardBatch.init_new": _tokens.add_to_prefill,
        "sglang.srt.mem_cache.common.backup_kv_cache": retraction.keep,
        "sglang.srt.mem_cache.common.restore_kv_cache": retraction.restore,
        "sglang.srt.mem_cache.common.start_restore_kv_cache": retraction.restore,
    }
    return [
        *(Hook(target, function, HookType.AFTER) for target, function in after.items()),
        Hook(f"{tokens}.compute_req_all_ids_info", _tokens.snapshot),
        Hook(f"{tokens}.populate_req_to_expected_token_ids", _tokens.populate),
        Hook(f"{_CANARY}.runner.canary_manager.create_device_stream", _cpu.create_stream, HookType.AROUND),
        Hook(
            f"{_CANARY}.runner.future_tensor.FutureTensors.device_to_host", _cpu.copy_to_host, HookType.AROUND
        ),
    ]


def _after_install(retraction: Retraction, manager: Any, *, model_runner: Any, **_: Any) -> None:
    if manager is None:
        return
    retraction.groups += manager._buffer_groups
    hooks, reporter = Hooks(), manager._violation_manager._violation_reporter
    hooks.wrap(reporter, "log_or_raise_violation", Ring(reporter).report)
    if not model_runner.is_draft_worker:
        hooks.wrap(model_runner, "forward", NonFinite(model_runner.token_to_kv_pool, manager).forward)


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
    try:
        refuse_what_records_cannot_follow(pool)
    except ValueError as error:
        raise RuntimeError(failure_message("reading its options", error)) from error
    mode, compares_tokens = config.real_kv_hash_mode, config.enable_verify_token_assert
    gaps = {"a hit's tokens": not compares_tokens, "NaN": not last_layers(pool)}
    period = settings.scrub_period if mode == ops.RealKvHashMode.ALL else 1
    for group in groups:
        k, v = group.real_kv_sources_k, group.real_kv_sources_v if group.has_v_half else None
        try:
            _proof.prove_faults_are_seen(device, mode, k, v, compares_tokens=compares_tokens)
        except Exception as error:
            # SGLang answers an Exception here by stopping all its processes, and would not notice an exit.
            raise RuntimeError(failure_message(f"injecting faults on {device}", error)) from error
        for buffer in (group.k_tail, group.v_tail):
            if period > 1 and buffer is not None:
                _launchers.start_scrub(buffer, period)
        logger.info(
            "kvcanary %s in SGLang %s saw its injected faults on %s. %s, %s group: %s%s",
            kvcanary.__version__,
            sglang_version(),
            device,
            type(pool).__name__,
            group.kind.name,
            _coverage(group, mode, period),
            "".join(f". Not checked: {name}" for name, is_gap in gaps.items() if is_gap),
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
