"""The pool of DeepSeek's sparse attention, which keeps an indexer's key beside each token's latent."""

from typing import Any

import torch
from sglang.srt.mem_cache.index_key_cache import IndexKeyCache
from torch import Tensor

from kvcanary.engine._groups import LayerGroup, split_pages
from kvcanary.engine._proof import ordinary_values, writes_land_in
from kvcanary.integrations.sglang._healing._support import refusal

_SPARSE_BACKENDS = ("dsa", "nsa")


def indexer_obstacle(pool: Any) -> str | None:
    found = {
        "an indexer whose keys are pooled": pool.index_kpool != 1,
        "an indexer in fp4": pool.use_fp4_indexer or type(pool.index_key_cache) is not IndexKeyCache,
        "sparse attention whose layers share their KV": any(pool.skip_kv_layers),
    }
    return next((name for name, is_there in found.items() if is_there), None)


def is_indexed(runner: Any) -> bool:
    """Any other backend attends to all tokens, and leaves the indexer's pages as they are."""
    backends = (runner.prefill_attention_backend_str, runner.decode_attention_backend_str)
    prefills, decodes = (each in _SPARSE_BACKENDS for each in backends)
    if prefills != decodes:
        raise refusal(f"it cannot follow an indexer with the attention backends {' and '.join(backends)}")
    return prefills


def write_latent(pool: Any, index: int, slot: int) -> None:
    """Through the call with which the sparse backends store it."""
    slots = torch.tensor([slot], device=pool.device)
    latent, rope = (
        ordinary_values((1, 1, width), torch.bfloat16, slots.device)
        for width in (pool.kv_lora_rank, pool.qk_rope_head_dim)
    )
    pool.set_mla_kv_buffer(None, slots, latent, rope, layer_id_override=pool.start_layer + index)


def _views(pool: Any, layer: int, buffer: Tensor) -> dict[str, Tensor]:
    def write(slot: int) -> None:
        key = ordinary_values((1, pool.index_head_dim), torch.float8_e4m3fn, buffer.device)
        scale = ordinary_values((1, 1), torch.float32, buffer.device)
        pool.set_index_k_scale_buffer(layer, torch.tensor([slot], device=buffer.device), key, scale)

    # Memory past the pool's size may be unmapped.
    pages = buffer.view(len(buffer), pool.page_size, -1)[: pool.size // pool.page_size + 1]
    views = split_pages(f"layers.{layer}.indexer", pages, pool.index_head_dim)
    if not writes_land_in(views.values(), [pages[1:3]], write, first_page=1):
        raise refusal(f"it stores the indexer of layer {layer} in a layout that kvcanary does not know")
    return views


def indexer_group(pool: Any) -> LayerGroup:
    """A layer that reuses another's choice of tokens has an empty buffer."""
    buffers = enumerate(pool.index_k_with_scale_buffer, pool.start_layer)
    layers = {layer: _views(pool, layer, buffer) for layer, buffer in buffers if len(buffer)}
    return LayerGroup(layers=layers, reserved_pages=(0,), pool=1)
