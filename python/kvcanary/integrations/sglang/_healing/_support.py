"""What the adapter needs of SGLang, and the refusal of all else."""

from collections.abc import Iterator
from typing import Any

from sglang.srt import runtime_context as context

from kvcanary.engine._support import Methods, Support
from kvcanary.integrations.sglang._stop import TESTED_VERSION, sglang_version

SUPPORT = Support("SGLang", sglang_version(), known_version=TESTED_VERSION)
refusal = SUPPORT.refusal
HISTORY_SHARE = 0.005
"""Of the cache's bytes, for the prompts that records are compared with."""

WEIGHT_UPDATES = (
    "update_weights_from_disk",
    "update_weights_from_distributed",
    "update_weights_from_tensor",
    "update_weights_from_ipc",
    "begin_weight_update",
    "plugin_weight_update",
)

METHODS: Methods = {
    "sglang.srt.managers.scheduler.Scheduler": {
        "run_batch": ("batch",),
        "process_batch_result": ("batch", "result"),
        "on_idle": (),
        "is_fully_idle": (),
        "abort_request": (),
        "pause_generation": (),
        "release_host_resources": (),
        "wait_for_launched_forward": (),
        "_add_request_to_queue": ("is_retracted",),
    },
    "sglang.srt.managers.scheduler_components.request_retirer.RequestRetirer": {
        "release": ("checkpoint",),
        "retract": ("evict_for_req_count", "offload_kv"),
        "abort_retracted": ("reason",),
        "settle_output": (),
    },
    "sglang.srt.managers.scheduler_components.output_streamer.SchedulerOutputStreamer": {"stream_output": ()},
    "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager": dict.fromkeys(
        (*WEIGHT_UPDATES, "check_weights", "release_memory_occupation", "resume_memory_occupation"), ()
    ),
    "sglang.srt.managers.tokenizer_manager.TokenizerManager": dict.fromkeys(
        ("_handle_abort_req", "create_health_check_rid", "finish_health_check", "is_healthy"), ()
    ),
    "sglang.srt.managers.schedule_batch.ScheduleBatch": {"filter_batch": ("reqs_to_exclude",)},
    "sglang.srt.beam_search.coordinator.BeamCoordinator": {"_free_member_rows": ("group",)},
    "sglang.srt.model_executor.model_runner.ModelRunner": {
        "forward": ("forward_batch",),
        "_maybe_execute_deferred_mamba_cow_and_clear": (),
    },
    "sglang.srt.mem_cache.memory_pool.MambaPool": {"copy_from": (), "mamba2_layer_cache": ()},
    "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator": {
        "config_from_budget": ("budget_bytes",)
    },
    "sglang.srt.mem_cache.unified_radix_cache.UnifiedRadixCache": {
        "checkpoint": (),
        "insert": (),
        "reset": (),
        "init_load_back": (),
        "evict_host": (),
        "clear_storage_backend": (),
        "_evict_device_leaf": (),
        "_evict_device_next_node": (),
        "_apply_eviction_result": (),
    },
    "sglang.srt.mem_cache.unified_cache.unified_tree_core_interface.UnifiedTreeCoreInterface": {
        "match_full_device_prefix": (),
        "collect_path_info": (),
        "get_parent_node_id": (),
        "get_component_device_value": (),
        "evict_device_start": (),
        "evict_device_leaf": (),
    },
}
_SPECULATION = ("NONE", "EAGLE", "EAGLE3", "STANDALONE", "NGRAM")


def _unsupported_options() -> Iterator[str]:
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    parallel, memory, execution = context.get_parallel(), context.get_memory(), context.get_exec()
    algorithm = context.get_spec().speculative_algorithm
    options = {
        "pipeline parallelism": parallel.pp_size > 1,
        "context parallelism": parallel.attn_cp_size > 1 or parallel.dcp_size > 1,
        "data-parallel attention": parallel.attn_dp_enabled,
        "ranks that come and go": execution.moe.elastic_ep_backend is not None,
        "prefill-decode disaggregation": context.get_disagg().disaggregation_mode != "null",
        "--enable-unified-memory": memory.enable_unified_memory,
        "--enable-hisparse": memory.enable_hisparse,
        "--enable-lmcache": memory.enable_lmcache,
        "--enable-flexkv": memory.enable_flexkv,
        "--enable-unified-cache-external-linker": memory.enable_unified_cache_external_linker,
        "--hicache-host-memory-mode buffer_only": memory.hicache_host_memory_mode == "buffer_only",
        "--enable-streaming-session": context.get_serving().enable_streaming_session,
        "--enable-encoder-swa-bounded-replay": execution.features.enable_encoder_swa_bounded_replay,
        "a diffusion model": execution.dllm.dllm_algorithm is not None,
        f"speculation by {algorithm}": SpeculativeAlgorithm.from_string(algorithm).name not in _SPECULATION,
    }
    return (name for name, is_on in options.items() if is_on)


def check_options() -> None:
    """Before the weights are loaded."""
    if (device := context.get_device().device) not in ("cpu", "cuda"):
        raise refusal(f"the model is on {device}, and only CPU and CUDA are supported")
    SUPPORT.refuse_features(_unsupported_options())


def check_scheduler(scheduler: Any) -> None:
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    tree = type(scheduler.tree_cache)
    found = {
        "an encoder-decoder model": scheduler.model_config.is_encoder_decoder,
        "HiCache with recurrent layers": scheduler.is_hybrid_ssm and scheduler.enable_hierarchical_cache,
        # Its drafts are trees even then, which those layers take for a chain. That changes the output.
        "recurrent layers with --speculative-ngram-max-bfs-breadth 1": scheduler.is_hybrid_ssm
        and scheduler.spec_algorithm.is_ngram()
        and context.get_spec().speculative_eagle_topk == 1,
        "the document reuse of Unlimited-OCR": scheduler.uocr_runtime is not None,
        f"the prefix cache {tree.__name__}": tree is not UnifiedRadixCache,
    }
    SUPPORT.refuse_features(name for name, is_there in found.items() if is_there)
