"""The radix tree, by either core: a request's nodes, and the eviction of subtrees."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvcanary.engine._groups import Block

NODES = -1
"""The `pool` of a Block that is a node. The caches' pools count from 0."""


class Tree:
    def __init__(self, cache: Any) -> None:
        self._cache, self._core = cache, cache.tree_core

    def path(self, request: Any, published: int) -> list[tuple[int, Block]]:
        """Its nodes on the device, each after the position at which it ends."""
        if published <= 0:
            return []
        _, last, _ = self._core.match_full_device_prefix(self._key(request, published))
        (path,) = self._core.collect_path_info([last])
        return [(node.path_end, Block(NODES, node.node_id)) for node in path]

    def split(self, request: Any, position: int) -> None:
        """So that the pages before this position can stay. A match ends a node where its key ends."""
        if position >= self._cache.page_size:
            self._cache.match_prefix(MatchPrefixParams(key=self._key(request, position)))

    def evict(self, roots: Iterable[int]) -> None:
        """With all below them, but for nodes that are locked. Those with a copy on the host are only demoted."""
        doomed: dict[int | None, bool] = {None: False} | dict.fromkeys(roots, True)
        # The cores give no node's children, but a walk visits every leaf, and then each parent that is left bare.
        self._core.evict_device_start(ComponentType.FULL, self._cache.full_evictable_size() + 1)
        with contextlib.ExitStack() as stack:
            stack.callback(self._core.evict_device_end, ComponentType.FULL)
            stack.callback(setattr, self._core, "is_write_back", self._core.is_write_back)
            self._core.is_write_back = False  # or the bad pages would first be copied to the host
            going = True
            while going:
                leaf, progress = self._cache._evict_device_next_node(ComponentType.FULL, defaultdict(int))
                going = progress or leaf is not None
                if leaf is not None and self._descends(leaf, doomed):
                    self._cache._apply_eviction_result(self._core.evict_device_leaf(leaf, False))

    def _descends(self, node: int | None, doomed: dict[int | None, bool]) -> bool:
        below = []
        while node not in doomed:
            below.append(node)
            node = self._core.get_parent_node_id(node)
        doomed |= dict.fromkeys(below, doomed[node])
        return doomed[node]

    def _key(self, request: Any, length: int) -> Any:
        """A tree for EAGLE is keyed by pairs of tokens."""
        tokens = (request.origin_input_ids + request.output_ids)[: length + self._core.is_eagle]
        return RadixKey.from_req(request, tokens, is_bigram=self._core.is_eagle)
