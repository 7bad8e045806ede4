"""SGLang's pools as LayerGroups. Its tables list slots whatever its page size, so our pages have one slot.

Only an indexer's have more: each keeps all its keys, and then all their scales.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import (
    DSATokenToKVPool,
    HybridLinearKVPool,
    MHATokenToKVPool,
    MLATokenToKVPool,
)
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from torch import Tensor

from kvcanary.engine._groups import LayerGroup
from kvcanary.engine._proof import ordinary_values, writes_land_in
from kvcanary.integrations.sglang._healing._indexer import (
    indexer_group,
    indexer_obstacle,
    is_indexed,
    write_latent,
)
from kvcanary.integrations.sglang._healing._support import refusal

_LEAST_SLOTS_PER_BLOCK = 16  # or an overwritten stretch would be an event for each slot
KNOWN_DRAFTERS = ("EAGLEWorkerV2", "StandaloneWorkerV2")
"""After each forward of the target, these write the same slots of their own pool, and none before them."""


@dataclass(frozen=True)
class Cache:
    pool: Any
    group: LayerGroup
    window_map: Tensor | None
    """From the slots in SGLang's tables to this pool's, if they differ."""

    @functools.cached_property
    def page_size(self) -> int:
        return self.group.first_view.shape[1]

    def pages_of(self, table: Tensor) -> Tensor:
        if self.page_size > 1:
            return table[:: self.page_size] // self.page_size
        return table if self.window_map is None else self.window_map[table]


def _obstacle(pool: Any) -> str | None:
    if type(pool) is MLATokenToKVPool:
        return None
    if type(pool) is DSATokenToKVPool:
        return indexer_obstacle(pool)
    if type(pool) is not MHATokenToKVPool:
        return f"a cache that a {type(pool).__name__} keeps"
    if pool.is_quantized_kv_cache and (pool.k_scale_buffer is None or pool.native_k_scale_buffer is not None):
        return f"a cache in {pool.quant_method.name} whose scales are not kept by slot"
    if pool.use_hnd or pool.kv_cache_layout != "nhd":
        return f"a cache in the layout {pool.kv_cache_layout}"
    return None


def _buffers(pool: Any, index: int) -> dict[str, Tensor]:
    if obstacle := _obstacle(pool):
        raise refusal(f"it cannot follow {obstacle}")
    if isinstance(pool, MLATokenToKVPool):
        buffers = {"kv": pool.kv_buffer[index]}
    else:
        buffers = {"k": pool.k_buffer[index], "v": pool.v_buffer[index]}
    dtype = pool.dtype  # it decides where the Guard looks for NaN
    if type(pool) is MHATokenToKVPool and pool.is_quantized_kv_cache:
        buffers |= {"k_scales": pool.k_scale_buffer[index], "v_scales": pool.v_scale_buffer[index]}
        dtype = torch.uint8
    elif type(pool) is DSATokenToKVPool and pool.dsa_kv_cache_store_fp8:  # with scales and bf16 in each row
        dtype = torch.uint8
    # Memory past the pool's size may be unmapped.
    return {name: buffer[: pool.size + pool.page_size].view(dtype) for name, buffer in buffers.items()}


def _write_token(pool: Any, index: int, slot: int) -> None:
    """Through the call with which attention backends store their keys and values."""
    buffers = _buffers(pool, index)
    if type(pool) is DSATokenToKVPool:
        write_latent(pool, index, slot)
        return
    # A cache with block scales takes floats, and packs two in a byte.
    dtype, packed = (torch.bfloat16, 2) if "k_scales" in buffers else (pool.dtype, 1)
    rows = [
        ordinary_values((1, buffer.shape[1], packed * buffer.shape[-1]), dtype, buffer.device)
        for buffer in list(buffers.values())[:2]
    ]
    slots = torch.tensor([slot], device=rows[0].device)
    pool.set_kv_buffer(None, slots, rows[0], rows[-1], layer_id_override=pool.start_layer + index)


def _views(pool: Any, index: int, layer: int) -> dict[str, Tensor]:
    buffers, first = _buffers(pool, index), pool.page_size
    views = {f"layers.{layer}.{name}": buffer[:, None] for name, buffer in buffers.items()}
    memory = [buffer[first : first + 2] for buffer in buffers.values()]
    if not writes_land_in(views.values(), memory, lambda slot: _write_token(pool, index, slot), first):
        raise refusal(f"it stores layer {layer} in a layout that kvcanary does not know")
    return views


def _group(pool: Any, indices: Mapping[int, int], *, window: int | None = None) -> LayerGroup:
    return LayerGroup(
        layers={layer: _views(pool, index, layer) for layer, index in indices.items()},
        reserved_pages=range(pool.page_size),
        window=window,
        pool=int(window is not None),
        pages_per_block=max(pool.page_size, _LEAST_SLOTS_PER_BLOCK),
    )


def _targets_caches(scheduler: Any) -> list[Cache]:
    """Each view is one that the pool has been seen to write."""
    runner = scheduler.tp_worker.model_runner
    layers = [module for module in runner.model.modules() if isinstance(module, RadixAttention)]
    if any(layer.attn_type == AttentionType.ENCODER_ONLY for layer in layers):
        raise refusal("an encoder keeps no attention cache")
    pool = runner.token_to_kv_pool
    if type(getattr(pool, "full_kv_pool", None)) is DSATokenToKVPool:
        raise refusal("it cannot follow an indexer beside recurrent layers or a sliding window")
    if scheduler.is_hybrid_ssm:
        if type(pool) is not HybridLinearKVPool:
            raise refusal(f"it cannot follow recurrent layers beside a {type(pool).__name__}")
        if not (indices := pool.full_attention_layer_id_mapping):
            raise refusal("a model whose every layer is recurrent keeps no attention cache")
        return [Cache(pool.full_kv_pool, _group(pool.full_kv_pool, indices), None)]
    if type(pool) is not SWAKVPool:
        indices = {pool.start_layer + index: index for index in range(pool.layer_num)}
        latent = Cache(pool, _group(pool, indices), None)
        if type(pool) is DSATokenToKVPool and is_indexed(runner):
            return [latent, Cache(pool, indexer_group(pool), None)]
        return [latent]
    full, sliding = (
        {layer: index for layer, (index, slides) in pool.layers_mapping.items() if slides == wanted}
        for wanted in (False, True)
    )
    windows = [layer.sliding_window_size for layer in layers if layer.layer_id in sliding]
    if not full or min(windows, default=0) <= 0:
        raise refusal("it cannot follow chunked attention, or a model whose every layer slides")
    window = min(max(windows), scheduler.sliding_window_size)
    return [
        Cache(pool.full_kv_pool, _group(pool.full_kv_pool, full), None),
        Cache(
            pool.swa_kv_pool, _group(pool.swa_kv_pool, sliding, window=window), pool.full_to_swa_index_mapping
        ),
    ]


def _drafters_cache(scheduler: Any, targets: Sequence[Cache]) -> Cache | None:
    """Its layers are numbered on from the target's. Only bytes are compared, since its NaN harms no request."""
    # A page from storage is adopted before the drafter has waited for its own part.
    if type(scheduler.draft_worker).__name__ not in KNOWN_DRAFTERS or scheduler.enable_hicache_storage:
        return None
    runner = scheduler.draft_worker.draft_worker.draft_runner
    pool, first = runner.token_to_kv_pool, scheduler.model_config.num_hidden_layers
    if _obstacle(pool) or type(pool) is DSATokenToKVPool:
        return None
    if runner.runner_ids.is_fused_draft or pool.size < targets[0].pool.size:
        return None
    group = _group(pool, {first + index: index for index in range(pool.layer_num)})
    layers = {
        layer: {f"drafter.{name}": view.view(torch.uint8) for name, view in views.items()}
        for layer, views in group.layers.items()
    }
    return Cache(pool, replace(group, layers=layers, pool=len(targets), is_drafters=True), None)


def read_caches(scheduler: Any) -> list[Cache]:
    """Full attention, then any sliding window or indexer, then any drafter."""
    caches = _targets_caches(scheduler)
    return [*caches, *filter(None, [_drafters_cache(scheduler, caches)])]
