"""The caches of DeepSeek's sparse attention. Fused kernels fill them, so the proof of our views is a whole forward."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu.warmup import _warmup_block_counter

from kvcanary.engine._groups import split_pages
from kvcanary.engine._proof import Spot, land_in
from kvcanary.integrations.vllm._support import refusal

_MODULES = (
    "vllm.models.deepseek_v4.",
    "vllm.model_executor.models.deepseek_v2.",
    "vllm.v1.attention.backends.mla.sparse_swa.",
)
"""Their cache layers never write a row again. Other models' subclasses of them may, as with a running maximum."""
_VALUE_BYTES = {584: 576, 132: 128, 68: 64}
"""By the bytes of a row whose scales are at the end of its page."""
_REQUEST = "_kvcanary_proof_"


def is_sparse_kind(layer: Any) -> bool:
    return isinstance(layer, AttentionLayerBase) and f"{type(layer).__module__}.".startswith(_MODULES)


def sparse_views(name: str, cache: Tensor) -> dict[str, Tensor]:
    """Of a cache [pages, rows, channels]."""
    if cache.dtype == torch.uint8 and (value_bytes := _VALUE_BYTES.get(cache.shape[-1])):
        return split_pages(name, cache, value_bytes)
    return {name: cache.unsqueeze(2)}


def _forward(worker: Any, tables: list[list[int]], position: int) -> None:
    """Of one token, as if those before it were cached."""
    tokens, step, end = [1] * (position + 1), SchedulerOutput.make_empty(), SchedulerOutput.make_empty()
    step.scheduled_new_reqs = [
        NewRequestData(
            req_id=_REQUEST,
            prompt_token_ids=tokens,
            prefill_token_ids=tokens,
            mm_features=[],
            sampling_params=SamplingParams(max_tokens=1, temperature=0),
            pooling_params=None,
            block_ids=tuple(tables),
            num_computed_tokens=position,
            lora_request=None,
        )
    ]
    step.num_scheduled_tokens, step.total_num_scheduled_tokens = {_REQUEST: 1}, 1
    step.num_spec_tokens_to_schedule = worker.vllm_config.num_scheduled_spec_tokens
    end.finished_req_ids = {_REQUEST}
    worker.model_runner.kv_connector.set_disabled(True)
    try:
        worker.execute_model(step)
        worker.sample_tokens(None)
        torch.accelerator.synchronize()
        worker.execute_model(end)
    finally:
        worker.model_runner.kv_connector.set_disabled(False)


def prove_by_forward(worker: Any, views: Mapping[str, Mapping[str, Tensor]]) -> None:
    """`views` are by layer. All ranks call it together."""
    runner = worker.model_runner
    config, modules = runner.kv_cache_config, runner.compilation_config.static_forward_context
    specs = {name: spec for group in config.kv_cache_groups for name, spec in group.kv_cache_specs.items()}
    # This token completes a row of every pool, and not a page's first.
    position = 2 * max(4, *(specs[name].tokens_per_state for name in views)) - 1
    if position + 2 > runner.max_model_len or runner.is_pooling_model:
        raise refusal(
            f"it must generate a token after {position + 1} others to prove the layout of a sparse cache"
        )
    count, free = _warmup_block_counter(runner), itertools.count(1)
    tables, spots = [], {}
    for group in config.kv_cache_groups:
        window = getattr(group.manager_config.params, "sliding_window", None) or position + 1
        behind = max(position + 1 - window, 0) // group.block_size
        held = list(itertools.islice(free, count(position + 1, group) - behind))
        tables.append([0] * behind + held)
        for name in views.keys() & group.kv_cache_specs.keys():
            cache, stride = modules[name].kv_cache, specs[name].tokens_per_state
            rows = next(iter(views[name].values())).shape[1]
            if rows * stride != group.block_size:  # other layers' pages then lie between those of a block
                raise refusal(f"it needs --block-size {rows * stride} for the sparse cache of {name}")
            pages = slice(held[0], held[-1] + 1)
            place = divmod((position - behind * group.block_size) // stride, rows)
            spots[name] = Spot([view[pages] for view in views[name].values()], [cache[pages]], *place)
    verdicts = land_in(list(spots.values()), lambda: _forward(worker, tables, position))
    if wrong := sorted(name for name, passes in zip(spots, verdicts, strict=True) if not passes):
        raise refusal(f"it stores the layer {wrong[0]} in a layout that kvcanary does not know")
