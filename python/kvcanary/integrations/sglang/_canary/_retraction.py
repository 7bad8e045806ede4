"""A decode node keeps a retracted request's KV on the host, and gives it other slots. Its records go with it."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor


class Retraction:
    def __init__(self) -> None:
        self.groups: list[Any] = []
        self._kept: weakref.WeakKeyDictionary[Any, list[Tensor]] = weakref.WeakKeyDictionary()

    def keep(self, is_backed_up: bool, req: Any, tree_cache: Any, *_: Any, **__: Any) -> None:
        """After `backup_kv_cache`."""
        if is_backed_up and self.groups:
            self._kept[req] = [buffer[slots].cpu() for buffer, slots in self._places(req, tree_cache)]

    def restore(self, _: None, req: Any, tree_cache: Any, *__: Any, **___: Any) -> None:
        """After `restore_kv_cache` and `start_restore_kv_cache`."""
        if not self.groups or (kept := self._kept.pop(req, None)) is None:
            return
        for (buffer, slots), records in zip(self._places(req, tree_cache), kept, strict=True):
            buffer[slots[slots > 0]] = records.to(buffer.device)[slots > 0]

    def _places(self, request: Any, tree: Any) -> Iterator[tuple[Tensor, Tensor]]:
        table = tree.req_to_token_pool.req_to_token[request.kv.req_pool_idx, : request.seqlen - 1].long()
        for group in self.groups:
            slots = table if group.swa_index_lut is None else group.swa_index_lut[table]
            buffers = (group.k_head, group.k_tail, group.v_head, group.v_tail)
            yield from ((buffer, slots) for buffer in buffers if buffer is not None)
