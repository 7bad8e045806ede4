"""What the adapter needs of vLLM, and the refusal of all else."""

from collections.abc import Iterator
from typing import Any

import vllm

from kvcanary.engine._support import Methods, Support

SUPPORT = Support("vLLM", vllm.__version__, known_version="0.35")
refusal = SUPPORT.refusal

METHODS: Methods = {
    "vllm.v1.engine.core.EngineCore": {
        "_initialize_kv_caches": (),
        "_set_kv_connector_handshake_metadata": (),
    },
    "vllm.v1.core.sched.scheduler.Scheduler": {
        "schedule": (),
        "update_from_output": ("scheduler_output", "model_runner_output"),
        "_preempt_request": ("request", "timestamp", "drop_stale_output"),
        "_handle_stopped_request": ("request",),
        "_free_request": ("request",),
        "_update_waiting_for_remote_kv": ("request",),
        "_refresh_queued_workload": ("request",),
        "finish_requests": (),
        "has_unfinished_requests": (),
        "reset_prefix_cache": (),
        "shutdown": (),
    },
    "vllm.v1.core.block_pool.BlockPool": {
        "evict_blocks": (),
        "get_cached_block": (),
        "touch": (),
        "free_blocks": (),
    },
    "vllm.v1.request.Request": {"truncate_block_hashes": ()},
    "vllm.v1.worker.gpu.async_utils.AsyncOutput": {"get_output": ()},
}
_RUNNER_METHODS = (
    "execute_model",
    "prepare_attn",
    "sample",
    "sample_tokens",
    "postprocess_sampled",
    "pool",
    "shutdown",
)


def check_runner(runner: Any) -> None:
    if runner.device.type not in ("cpu", "cuda"):
        raise refusal(f"the model is on {runner.device}, and only CPU and CUDA are supported")
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    if not isinstance(runner, GPUModelRunner):
        raise refusal(f"its model runner, {type(runner).__name__}, is of an unknown kind")
    for method in _RUNNER_METHODS:
        if not hasattr(runner, method):
            raise refusal(f"it has no GPUModelRunner.{method}")


def check_scheduler(scheduler: Any) -> None:
    from vllm.v1.core.sched.scheduler import Scheduler

    if not isinstance(scheduler, Scheduler):
        raise refusal(f"its scheduler, {type(scheduler).__name__}, is of an unknown kind")


def _unsupported(config: Any) -> Iterator[str]:
    parallel, model = config.parallel_config, config.model_config
    if parallel.pipeline_parallel_size > 1:
        yield "pipeline parallelism"
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "context parallelism"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.tensor_parallel_size > 1:
        yield "tensor parallelism under an external launcher"
    if parallel.enable_elastic_ep or parallel.enable_fault_tolerance:
        yield "ranks that come and go"
    if model.is_encoder_decoder:
        yield "an encoder-decoder model"
    if model.is_diffusion:
        yield "a diffusion model"
    if config.attention_config.hisparse_config is not None:
        yield "HiSparse"


def check_config(config: Any) -> None:
    SUPPORT.refuse_features(_unsupported(config))
