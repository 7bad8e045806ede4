"""The runner's caches as LayerGroups."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.kv_cache_interface import KVQuantMode

from kvcanary._text import spans
from kvcanary.engine._groups import LayerGroup
from kvcanary.engine._proof import ordinary_values, writes_land_in
from kvcanary.integrations.vllm._sparse import is_sparse_kind, prove_by_forward, sparse_views
from kvcanary.integrations.vllm._states import StatePart, read_states, states_obstacle
from kvcanary.integrations.vllm._support import refusal

Views = dict[str, Tensor]


@dataclass
class Caches:
    groups: list[LayerGroup] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    """vLLM's, of each group. One of its groups is several of ours if it has compressed layers."""
    states: list[StatePart] = field(default_factory=list)
    unguarded: list[str] = field(default_factory=list)


def layer_number(name: str) -> int:
    return int(found[1]) if (found := re.search(r"(?:^|\.)(\d+)(?:\.|$)", name)) else 0


def _typed(cache: Tensor, spec: Any, layer: Any) -> Tensor:
    """The dtype decides where the Guard looks for NaN. vLLM types fp8 as bytes, and packs scales among floats."""
    if spec.state_content_bytes is not None:
        return cache.view(torch.uint8)
    if spec.kv_quant_mode == KVQuantMode.FP8_PER_TENSOR and layer.kv_cache_dtype in (
        "fp8",
        "fp8_e4m3",
        "fp8_e5m2",
    ):
        return cache.view(torch.float8_e5m2 if layer.kv_cache_dtype == "fp8_e5m2" else torch.float8_e4m3fn)
    return cache


def _layouts(name: str, cache: Tensor) -> Iterator[Views]:
    """What a cache [pages, heads, tokens, channels] may really be. The declared layout comes first."""
    yield {name: cache.transpose(1, 2)}
    pages, heads, tokens, channels = cache.shape
    if channels % 2 == 0 and cache.stride()[2:] == (channels, 1):
        # The CPU's kernels keep, for each head, keys [channels, tokens] and then values [tokens, channels].
        keys, values = cache.view(pages, heads, 2, -1).unbind(2)
        yield {
            f"{name}.k": keys.view(pages, heads, -1, tokens).permute(0, 3, 1, 2),
            f"{name}.v": values.view(pages, heads, tokens, -1).transpose(1, 2),
        }


def _write_token(layer: Any, spec: Any, dtype: torch.dtype, slot: int) -> None:
    """Through the very call with which a forward stores its keys and values."""
    cache, store = layer.kv_cache, layer.impl.do_kv_cache_update

    def values(*shape: int) -> Tensor:
        return ordinary_values((1, *shape), dtype, cache.device)

    slots = torch.tensor([slot], device=cache.device)
    if isinstance(layer, MLAAttention):
        latent, rope = values(layer.kv_lora_rank), values(1, layer.qk_rope_head_dim)
        store(latent, rope, cache, slots, layer.kv_cache_dtype, layer._k_scale)
    else:
        keys = values(spec.num_kv_heads, spec.head_size)
        store(layer, keys, values(spec.num_kv_heads, spec.head_size_v), cache, slots)


def _views(name: str, layer: Any, spec: Any, dtype: torch.dtype, *, prove: bool) -> Views:
    if is_sparse_kind(layer) and spec.uses_slot_mapping:
        return sparse_views(name, layer.kv_cache)
    if not isinstance(layer, Attention | MLAAttention):
        raise refusal(f"the layer {name} is of an unknown kind, {type(layer).__name__}")
    if spec.tokens_per_state != 1 or not spec.uses_slot_mapping or (prove and spec.cache_role is not None):
        raise refusal(f"the layer {name} has a compressed or sparse cache of an unknown kind")
    backend = layer.get_attn_backend().get_name()
    if prove and not hasattr(layer.impl, "do_kv_cache_update"):
        raise refusal(f"the attention backend {backend} cannot be asked to store a token")
    cache = _typed(layer.kv_cache if layer.kv_cache.ndim == 4 else layer.kv_cache.unsqueeze(1), spec, layer)
    for views in _layouts(name, cache):
        if not prove or writes_land_in(
            views.values(), [cache[1:3]], lambda slot: _write_token(layer, spec, dtype, slot), first_page=1
        ):
            return views
    raise refusal(
        f"the attention backend {backend} stores the layer {name} in a layout that it does not know"
    )


def _as_blocks(view: Tensor, pages_per_block: int) -> Tensor | None:
    """A view of the kernels' pages as one of the scheduler's blocks, if a block's tokens are evenly spaced."""
    pages, size, *rest = view.shape
    if pages_per_block > 1 and view.stride(0) != size * view.stride(1):
        return None
    shape = (pages // pages_per_block, size * pages_per_block, *rest)
    return view.as_strided(shape, (view.stride(0) * pages_per_block, *view.stride()[1:]))


def _layer_group(views: Views, group: Any, tokens_per_row: int) -> LayerGroup:
    if len(sizes := {view.shape[1] for view in views.values()}) > 1:
        raise refusal("layers that share a block table have pages of different sizes")
    pages_per_block = group.block_size // (sizes.pop() * tokens_per_row)
    merged = {
        name: whole
        for name, view in views.items()
        if (whole := _as_blocks(view, pages_per_block)) is not None
    }
    if len(merged) == len(views):
        views, pages_per_block = merged, 1
    layers: dict[int, Views] = {}
    for name, view in views.items():
        layers.setdefault(layer_number(name), {})[name] = view
    slides = group.manager_cls.__name__ == "SlidingWindowManager"
    # vLLM's window includes the token that is being computed.
    if (window := group.manager_config.params.sliding_window - 1 if slides else None) == 0:
        raise refusal("a sliding window of 1 reads nothing from the cache")
    if slides and tokens_per_row > 1:
        raise refusal("it cannot follow a sliding window over compressed rows")
    return LayerGroup(
        layers=layers,
        reserved_pages=range(pages_per_block),
        window=window,
        pages_per_block=pages_per_block,
        tokens_per_row=tokens_per_row,
    )


def read_caches(worker: Any, *, prove: bool) -> Caches:
    """With `prove`, each view is one that the layer has been seen to write."""
    runner = worker.model_runner
    modules = runner.compilation_config.static_forward_context
    is_sparse = any(map(is_sparse_kind, modules.values()))
    if is_sparse and runner.parallel_config.use_ubatching:
        raise refusal("it cannot follow a sparse cache in micro-batches")
    by_layer: dict[str, Views] = {}
    drafted = getattr(runner.speculator, "draft_attn_layer_names", ())
    caches = Caches()
    recurrent: dict[int, dict[str, int]] = {}
    for index, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        specs = {name: spec for name, spec in group.kv_cache_specs.items() if name not in drafted}
        if (kind := group.manager_cls.__name__) == "MambaManager":
            recurrent[index] = {name: layer_number(name) for name in specs}
        elif specs and (
            kind not in ("FullAttentionManager", "SlidingWindowManager") or group.prefix_replay_tokens
        ):
            raise refusal(f"it cannot follow the cache of {next(iter(specs))}, which a {kind} keeps")
        elif specs:
            parts: dict[tuple[int, type | None], Views] = {}
            for name, spec in specs.items():
                # Such a layer reads another's cache, and has none of its own.
                if getattr(modules[name], "kv_sharing_target_layer_name", None) is None:
                    by_layer[name] = _views(
                        name, modules[name], spec, runner.dtype, prove=prove and not is_sparse
                    )
                    # Each kind of compressed layer is told the rows to write in a list of its own.
                    stride = spec.tokens_per_state
                    parts.setdefault((stride, type(modules[name]) if stride > 1 else None), {}).update(
                        by_layer[name]
                    )
            caches.groups += [_layer_group(views, group, stride) for (stride, _), views in parts.items()]
            caches.numbers += [index] * len(parts)
    if not caches.groups:
        raise refusal("the model keeps no attention cache")
    if prove and is_sparse:
        prove_by_forward(worker, by_layer)
    layers = {name: number for each in recurrent.values() for name, number in each.items()}
    if layers and (obstacle := states_obstacle(runner, layers)):
        caches.unguarded.append(
            f"the recurrent state of layers {spans(sorted(set(layers.values())))}, with {obstacle}"
        )
    else:
        caches.states = read_states(runner, recurrent)
    if drafted:
        caches.unguarded.append("the drafter's layers")
    return caches
