"""Pool adapters: they give each pool its record buffers, and have them travel with its KV in a transfer."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.kv_canary.buffer_group import CanaryBufferGroup, PoolKind
from sglang.srt.kv_canary.pool_patcher.buf_info_splice import patch_buf_info_method
from sglang.srt.kv_canary.pool_patcher.buffer_alloc import alloc_canary_buf
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from kvcanary.integrations.sglang._canary import _sources
from kvcanary.integrations.sglang._canary._sources import PoolSources


@dataclass(frozen=True)
class _Part:
    """What becomes one buffer group."""

    kind: Any
    sources: PoolSources
    page_size: int  # of a transfer


def _parts(pool: Any) -> list[_Part]:
    if isinstance(pool, DeepSeekV4TokenToKVPool):
        if pool.swa_kv_pool is None or pool.swa_req_ring_size is not None:
            raise ValueError(
                "DeepSeekV4TokenToKVPool: expected a paged window pool, got one window per request"
            )
        return [_Part(PoolKind.SWA, _sources.of_deepseek_v4_pool(pool.swa_kv_pool), pool.swa_page_size)]
    if isinstance(pool, SWAKVPool):
        return [
            _Part(PoolKind.FULL, _sources.of_token_pool(pool.full_kv_pool), pool.page_size),
            _Part(PoolKind.SWA, _sources.of_token_pool(pool.swa_kv_pool), pool.page_size),
        ]
    return [_Part(PoolKind.FULL, _sources.of_token_pool(pool), pool.page_size)]


def attach_all_layers(
    *, pool: Any, device: torch.device, read_bytes: int, kv_token_id_vs_position_offset: int
) -> tuple[Any, ...]:
    groups = []
    for part in _parts(pool):
        sources, windowed = part.sources.reading(read_bytes), part.kind is PoolKind.SWA
        names = ("k_head", "k_tail") if sources.v is None else ("k_head", "k_tail", "v_head", "v_tail")
        buffers = {name: alloc_canary_buf(num_slots=sources.num_slots, device=device) for name in names}
        group = CanaryBufferGroup(
            kind=part.kind,
            **{"v_head": None, "v_tail": None, **buffers},
            real_kv_sources_k=sources.k,
            real_kv_sources_v=sources.v or (),
            swa_index_lut=pool.full_to_swa_index_mapping if windowed else None,
            kv_token_id_vs_position_offset=kv_token_id_vs_position_offset,
        )
        patch_buf_info_method(
            pool,
            method_name="get_state_buf_infos" if windowed else "get_contiguous_buf_infos",
            group=group,
            has_v_half=group.has_v_half,
            page_size=part.page_size,
        )
        groups.append(group)
    return tuple(groups)


def attach_records_only(*, read_bytes: int, **arguments: Any) -> tuple[Any, ...]:
    return attach_all_layers(read_bytes=0, **arguments)


def attachers(*, stock_sources: bool) -> dict[type, Any]:
    """By exact pool type. SGLang's own adapters stay for the types that are left out."""
    # SGLang has no adapter for MLA, so no stock node can disagree with this one.
    mla = dict.fromkeys((memory_pool.MLATokenToKVPool, memory_pool.MLATokenToKVPoolFP4), attach_all_layers)
    if stock_sources:
        # SGLang's adapter hashes none of this pool either, but it leaves the last page without records, and
        # our kernels would report those slots as out of range.
        return {**mla, DeepSeekV4TokenToKVPool: attach_records_only}
    others = (
        memory_pool.MHATokenToKVPool,
        memory_pool.MHATokenToKVPoolFP4,
        SWAKVPool,
        DeepSeekV4TokenToKVPool,
    )
    return {**mla, **dict.fromkeys(others, attach_all_layers)}
