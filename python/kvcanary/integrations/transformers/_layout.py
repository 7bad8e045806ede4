"""All that differs between releases of transformers: where the cache's bytes and tables are."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

_PACKAGE = "transformers.generation.continuous_batching"

# The methods that are wrapped in every release, by module and class.
_WRAPPED = {
    "continuous_api.ContinuousBatchingManager": ("_run_generation_loop", "_generation_loop_body"),
    "continuous_api.ContinuousBatchProcessor": ("fail_all_requests",),
    "continuous_api.OutputRouter": ("deliver_batch",),
    "model_runner.ModelRunner": ("compute_batch",),
    "offloading_manager.OffloadingManager": ("offload_requests", "restore_scheduled_requests"),
    "cache.PagedAttentionCache": ("free_blocks",),
}


def refusal(reason: str) -> RuntimeError:
    version = importlib.import_module("transformers").__version__
    return RuntimeError(
        f"kvcanary cannot guard this engine of transformers {version}: {reason}. "
        "It knows the cache layouts of 5.17 and 5.27."
    )


@dataclass(frozen=True)
class Group:
    """Layers that share a block table."""

    allocator: Any
    layers: dict[int, dict[str, torch.Tensor]]
    """Views [pages, page_size, ...] of what each layer stores."""
    reserved_pages: range
    page_size: int
    page_stride: int
    """How far apart the engine's token indices put two pages."""
    window: int | None
    """Position p is in cell `p % window` of a ring."""

    def sources(self) -> dict[str, torch.Tensor]:
        return {name: view for views in self.layers.values() for name, view in views.items()}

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
        """Each group's sources and targets, from the arguments of `copy_method`."""

    @abstractmethod
    def has_cached_prefixes(self, cache: Any) -> bool: ...


def _window(allocator: Any, known: Iterable[str]) -> int | None:
    if (kind := type(allocator).__name__) not in known:
        raise refusal(f"its cache has an allocator of an unknown kind, {kind}")
    window: int | None = getattr(allocator, "sliding_window", None)
    if window == 1:
        raise refusal("a sliding window of 1 reads nothing from the cache")
    return window


class TensorPerLayer(Layout):
    """5.17: tensors [slots, heads, dim], the j-th of which holds the j-th layer of every group."""

    copy_method = "copy_cache"
    merge_method = "mark_shareable_blocks_as_complete"
    _ALLOCATORS = ("FullAttentionCacheAllocator", "SlidingAttentionCacheAllocator")

    def groups(self, cache: Any) -> list[Group]:
        size, pages = cache.block_size, cache.num_blocks
        if (len(cache.key_cache[0]), cache.write_trash_index) != ((pages + 2) * size, (pages + 1) * size):
            raise refusal("its cache does not end in two trash blocks")
        groups = [
            Group(allocator, {}, range(pages, pages + 2), size, size, _window(allocator, self._ALLOCATORS))
            for allocator in cache.group_cache_managers
        ]
        for layer, (group, index) in cache.layer_index_to_group_indices.items():
            groups[group].layers[layer] = {
                f"layer{layer}.k": cache.key_cache[index].unflatten(0, (-1, size)),
                f"layer{layer}.v": cache.value_cache[index].unflatten(0, (-1, size)),
            }
        return groups

    def copied_pages(self, cache: Any, *arguments: Any) -> list[tuple[list[int], list[int]]]:
        # One list serves all groups. A page has one owner, so the others move records that nothing reads.
        source, target = arguments
        return [(source, target)] * len(cache.group_cache_managers)

    def has_cached_prefixes(self, cache: Any) -> bool:
        return bool(cache._block_manager._hash_to_id)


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
        return Group(allocator, layers, reserved, size, stride, window)

    def copied_pages(self, cache: Any, *arguments: Any) -> list[tuple[list[int], list[int]]]:
        (by_group,) = arguments
        return [by_group.get(name, ([], [])) for name in cache.cache_allocators]

    def has_cached_prefixes(self, cache: Any) -> bool:
        return any(allocator.ledger.hash_to_block for allocator in cache.cache_allocators.values())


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


def read_groups(layout: Layout, cache: Any) -> list[Group]:
    try:
        return layout.groups(cache)
    except AttributeError as error:
        raise refusal(f"its cache has an unknown layout ({error})") from error
