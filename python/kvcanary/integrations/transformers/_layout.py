"""All that differs between releases of transformers: where the cache's bytes and tables are."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from kvcanary.engine._groups import Block, LayerGroup

_PACKAGE = "transformers.generation.continuous_batching"

# The methods that are wrapped or called in every release, by module and class.
_WRAPPED = {
    "continuous_api.ContinuousBatchingManager": ("_run_generation_loop", "_generation_loop_body"),
    "continuous_api.ContinuousBatchProcessor": ("fail_all_requests",),
    "continuous_api.OutputRouter": ("deliver_batch",),
    "input_outputs.ContinuousBatchingIOs": ("prepare_batch_update",),
    "model_runner.ModelRunner": ("compute_batch",),
    "offloading_manager.OffloadingManager": ("offload_requests", "restore_scheduled_requests"),
    "cache.PagedAttentionCache": ("free_blocks", "update"),
    "requests.RequestState": ("create_equivalent_initial_request",),
    "distributed.DistributedHelper": ("tp_all_reduce_state",),
}


def refusal(reason: str) -> RuntimeError:
    version = importlib.import_module("transformers").__version__
    return RuntimeError(
        f"kvcanary cannot guard this engine of transformers {version}: {reason}. "
        "It knows the cache layouts of 5.17 and 5.27."
    )


@dataclass(frozen=True, kw_only=True)
class Group(LayerGroup):
    allocator: Any
    page_size: int
    page_stride: int
    """How far apart the engine's token indices put two pages."""

    def table(self, request_id: str) -> list[int]:
        """The scheduler's own list."""
        table: list[int] = self.allocator.block_table.get(request_id, [])
        return table

    def slots(self, indices: torch.Tensor) -> torch.Tensor:
        if self.page_stride == self.page_size:
            return indices
        return torch.add(indices, indices // self.page_stride, alpha=self.page_size - self.page_stride)


class Layout(ABC):
    copy_method: str
    """The cache's method that copies a fork's pages."""
    merge_method: str
    """The cache's method that publishes full pages, and may swap each for an equal one."""

    @abstractmethod
    def groups(self, cache: Any) -> list[Group]:
        """In the order of `write_index`."""

    @abstractmethod
    def copied_pages(self, cache: Any, *arguments: Any) -> list[tuple[list[int], list[int]]]:
        """Each pool's sources and targets, from the arguments of `copy_method`."""

    @abstractmethod
    def has_cached_prefixes(self, cache: Any) -> bool: ...

    @abstractmethod
    def first_pages(self, cache: Any, group: Group) -> list[torch.Tensor]:
        """All that the group's layers may keep in pages 0 and 1, found without its views."""

    @abstractmethod
    def store(
        self, cache: Any, group: Group, layer: int, rows: list[torch.Tensor], index: torch.Tensor
    ) -> None:
        """Has the engine store one token's two rows at one of its own indices."""

    @abstractmethod
    def is_published(self, cache: Any, block: Block) -> bool:
        """Whether the prefix cache hands the block out."""

    @abstractmethod
    def evict(self, cache: Any, block: Block) -> None:
        """Takes a published block out of the prefix cache."""


def _window(allocator: Any, known: Iterable[str]) -> dict[str, Any]:
    """A ring's oldest cell is the next token's, so a step reads one less than the ring holds."""
    if (kind := type(allocator).__name__) not in known:
        raise refusal(f"its cache has an allocator of an unknown kind, {kind}")
    size: int | None = getattr(allocator, "sliding_window", None)
    if size == 1:
        raise refusal("a sliding window of 1 reads nothing from the cache")
    return {} if size is None else {"window": size - 1, "ring_size": size}


class TensorPerLayer(Layout):
    """5.17: tensors [slots, heads, dim], the j-th of which holds the j-th layer of every group."""

    copy_method = "copy_cache"
    merge_method = "mark_shareable_blocks_as_complete"
    _ALLOCATORS = ("FullAttentionCacheAllocator", "SlidingAttentionCacheAllocator")

    def groups(self, cache: Any) -> list[Group]:
        size, pages = cache.block_size, cache.num_blocks
        if (len(cache.key_cache[0]), cache.write_trash_index) != ((pages + 2) * size, (pages + 1) * size):
            raise refusal("its cache does not end in two trash blocks")
        layers: list[dict[int, dict[str, torch.Tensor]]] = [{} for _ in cache.group_cache_managers]
        for layer, (group, index) in cache.layer_index_to_group_indices.items():
            layers[group][layer] = {
                f"layer{layer}.k": cache.key_cache[index].unflatten(0, (-1, size)),
                f"layer{layer}.v": cache.value_cache[index].unflatten(0, (-1, size)),
            }
        return [
            Group(
                allocator=allocator,
                layers=of_group,
                reserved_pages=range(pages, pages + 2),
                page_size=size,
                page_stride=size,
                **_window(allocator, self._ALLOCATORS),
            )
            for allocator, of_group in zip(cache.group_cache_managers, layers, strict=True)
        ]

    def copied_pages(self, cache: Any, *arguments: Any) -> list[tuple[list[int], list[int]]]:
        # One list serves all groups. A page has one owner, so the others move records that nothing reads.
        source, target = arguments
        return [(source, target)]

    def has_cached_prefixes(self, cache: Any) -> bool:
        return bool(cache._block_manager._hash_to_id)

    def first_pages(self, cache: Any, group: Group) -> list[torch.Tensor]:
        return [tensor[: 2 * cache.block_size] for tensor in cache.key_cache + cache.value_cache]

    def store(
        self, cache: Any, group: Group, layer: int, rows: list[torch.Tensor], index: torch.Tensor
    ) -> None:
        keys, values = (row[None, :, None] for row in rows)
        cache.update(keys, values, layer, [index[:0]] * cache.num_groups, [index] * cache.num_groups)

    def is_published(self, cache: Any, block: Block) -> bool:
        known = cache._block_manager._id_to_block.get(block.id)
        return known is not None and known.hash is not None

    def evict(self, cache: Any, block: Block) -> None:
        manager = cache._block_manager
        # The last reference to a block with no hash frees it.
        manager.increase_ref_count(block.id)
        known = manager._id_to_block[block.id]
        manager._hash_to_id.pop(known.hash, None)
        known.hash = None
        manager.decrease_ref_count(block.id)


class SharedBuffer(Layout):
    """5.27: one buffer of sectors, in which a block holds a page of each layer in its group."""

    copy_method = "perform_cache_copy"
    merge_method = "mark_complete_blocks"
    _ALLOCATORS = ("FullAttentionCacheAllocator", "SlidingAttentionCacheAllocator", "MLACacheAllocator")

    def groups(self, cache: Any) -> list[Group]:
        return [self._group(allocator) for allocator in cache.cache_allocators.values()]

    def _group(self, allocator: Any) -> Group:
        window = _window(allocator, self._ALLOCATORS)
        size, stride = allocator.tokens_per_page, allocator.block_physical_stride
        reserved = range(2 * allocator.blocks_per_sector)
        pages = len(reserved) + allocator.num_blocks
        if len(allocator._copy_view) != pages or allocator.write_trash_index // stride not in reserved:
            raise refusal("its cache does not start with two trash sectors")

        def paged(rows: torch.Tensor) -> torch.Tensor:
            return rows.as_strided((pages, size, *rows.shape[1:]), (stride * rows.stride(0), *rows.stride()))

        if type(allocator).__name__ == "MLACacheAllocator":
            names, views = ("latent", "rope"), allocator._latent_token_views
        else:
            names, views = ("k", "v"), allocator._kv_token_views
        layers = {
            layer: {f"layer{layer}.{name}": paged(rows) for name, rows in zip(names, pair, strict=True)}
            for layer, pair in views.items()
        }
        return Group(
            allocator=allocator,
            layers=layers,
            reserved_pages=reserved,
            page_size=size,
            page_stride=stride,
            pool=allocator.index,
            **window,
        )

    def copied_pages(self, cache: Any, *arguments: Any) -> list[tuple[list[int], list[int]]]:
        (by_group,) = arguments
        return [by_group.get(name, ([], [])) for name in cache.cache_allocators]

    def has_cached_prefixes(self, cache: Any) -> bool:
        return any(allocator.ledger.hash_to_block for allocator in cache.cache_allocators.values())

    def first_pages(self, cache: Any, group: Group) -> list[torch.Tensor]:
        return [cache.cache_tensor[: 2 * group.allocator.bytes_per_block].view(cache.dtype)]

    def store(
        self, cache: Any, group: Group, layer: int, rows: list[torch.Tensor], index: torch.Tensor
    ) -> None:
        group.allocator.update(rows[0][None], rows[1][None], layer, index[:0], index)

    def is_published(self, cache: Any, block: Block) -> bool:
        return block.id in list(cache.cache_allocators.values())[block.pool].ledger.block_to_hash

    def evict(self, cache: Any, block: Block) -> None:
        ledger = list(cache.cache_allocators.values())[block.pool].ledger
        del ledger.hash_to_block[ledger.block_to_hash.pop(block.id)]
        if block.id in ledger.cached_blocks:
            del ledger.cached_blocks[block.id]
            cache.pool.free_blocks(block.pool, [block.id])


def engine_class(path: str) -> Any:
    module, name = path.split(".")
    try:
        return getattr(importlib.import_module(f"{_PACKAGE}.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise refusal(f"it has no {name} ({error})") from error


def find_layout() -> Layout:
    """Goes by the structure of the installed transformers, not by its version."""
    try:
        importlib.import_module("transformers")
    except ImportError as error:
        raise ImportError(f"{error}: kvcanary's `transformers` extra installs it") from error
    for path, methods in _WRAPPED.items():
        for method in methods:
            if not hasattr(engine_class(path), method):
                raise refusal(f"it has no {path}.{method}")
    cache = engine_class("cache.PagedAttentionCache")
    for layout in (TensorPerLayer(), SharedBuffer()):
        if hasattr(cache, layout.copy_method) and hasattr(cache, layout.merge_method):
            return layout
    raise refusal("its PagedAttentionCache copies or merges pages in an unknown way")
