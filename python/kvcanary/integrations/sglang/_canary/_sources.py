"""Where each slot's bytes lie in SGLang's pools, for every layer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from sglang.srt.mem_cache import memory_pool

from kvcanary.ops import RealKvSource

# Subclasses may order their scales otherwise, and hashing another slot's would raise a false alarm.
_SCALES_BY_SLOT = (
    memory_pool.MHATokenToKVPool,
    memory_pool.MHATokenToKVPoolFP4,
    memory_pool.MLATokenToKVPoolFP4,
)


@dataclass(frozen=True)
class PoolSources:
    num_slots: int
    k: tuple[RealKvSource, ...]
    v: tuple[RealKvSource, ...] | None  # None: the pool has no V half

    def reading(self, read_bytes: int) -> "PoolSources":
        """With at most `read_bytes` of each source, and with none at 0."""

        def cut(sources: Iterable[RealKvSource]) -> tuple[RealKvSource, ...]:
            return tuple(replace(s, read_bytes=min(s.read_bytes, read_bytes)) for s in sources if read_bytes)

        return PoolSources(self.num_slots, cut(self.k), None if self.v is None else cut(self.v))


def _source(pages: torch.Tensor, page_size: int) -> RealKvSource:
    # `view` fails where a reshape would quietly give a copy that never changes.
    rows = pages.view(torch.uint8).view(len(pages), -1)
    slot_bytes = rows.shape[1] // page_size
    return RealKvSource(
        tensor=rows, page_size=page_size, num_bytes_per_token=slot_bytes, read_bytes=slot_bytes
    )


def _row_per_slot(pool: Any, name: str) -> Iterator[RealKvSource]:
    for layer, buffer in enumerate(getattr(pool, name)):
        if buffer.numel() == 0:
            continue
        if len(buffer) != pool.size + pool.page_size:
            raise ValueError(
                f"{type(pool).__name__}.{name}[{layer}]: expected a row for each of {pool.size + pool.page_size} "
                f"slots, got shape {list(buffer.shape)}"
            )
        yield _source(buffer, 1)


def _half(pool: Any, name: str) -> tuple[RealKvSource, ...]:
    """`name` is "k", "v" or "kv"."""
    layout = getattr(pool, "kv_cache_layout", "nhd")
    if layout == "hnd":
        # [pages, heads, page_size, dim]: only within one head are a slot's bytes together.
        heads = (head for buffer in getattr(pool, f"{name}_buffer") for head in buffer.unbind(1))
        return tuple(_source(head, pool.page_size) for head in heads)
    if layout != "nhd":
        raise ValueError(f"{type(pool).__name__}: expected KV layout nhd or hnd, got {layout!r}")
    sources = tuple(_row_per_slot(pool, f"{name}_buffer"))
    if type(pool) in _SCALES_BY_SLOT and getattr(pool, f"{name}_scale_buffer", None):
        sources += tuple(_row_per_slot(pool, f"{name}_scale_buffer"))
    return sources


def of_token_pool(pool: Any) -> PoolSources:
    """An MHA or MLA pool."""
    num_slots = pool.size + pool.page_size
    if isinstance(pool, memory_pool.MHATokenToKVPool):
        return PoolSources(num_slots, _half(pool, "k"), _half(pool, "v"))
    if isinstance(pool, memory_pool.MLATokenToKVPool):
        return PoolSources(num_slots, _half(pool, "kv"), None)
    raise TypeError(f"pool: expected an MHA or MLA pool, got {type(pool).__name__}")


def of_deepseek_v4_pool(pool: Any) -> PoolSources:
    """A DeepSeekV4SingleKVPool, whose buffers have a row for each page."""
    layout, page_size, slot_bytes = pool.kv_layout, pool.page_size, pool.get_bytes_per_token()
    # V4's 584 bytes are not together: a page holds every slot's 576 bytes of data, then every slot's 8 of scales.
    split = slot_bytes == layout.bytes_per_token and layout.scale_bytes and not layout.is_interleaved
    edges = (0, layout.data_bytes, slot_bytes) if split else (0, slot_bytes)
    sources = [
        _source(buffer.view(torch.uint8)[:, start * page_size : end * page_size], page_size)
        for buffer in pool.kv_buffer
        for start, end in pairwise(edges)
    ]
    num_slots = len(pool.kv_buffer[0]) * page_size if pool.kv_buffer else pool.size + pool.global_page_size
    return PoolSources(num_slots, tuple(sources), None)
