"""The scheduler's blocks: who holds them, and taking them out of the prefix cache or out of use."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kvcanary.engine._groups import Block
from kvcanary.engine._prefixes import Load, Prefix
from kvcanary.integrations.vllm._identity import content_of, identity_of

Tables = Sequence[Sequence[int]]
"""A request's blocks in every cache group."""


class Blocks:
    def __init__(self, scheduler: Any, guarded: Sequence[int]) -> None:
        self._manager, self.guarded = scheduler.kv_cache_manager, guarded
        self._pool = self._manager.block_pool
        groups = scheduler.kv_cache_config.kv_cache_groups
        self._sizes = [group.block_size for group in groups]
        self._retired: list[Any] = []
        # The longest request must still fit, beside the null block.
        needed = sum(group.max_allocated_blocks_per_request(scheduler.vllm_config) for group in groups)
        self._spare = self._pool.num_gpu_blocks - 1 - needed

    def tables(self, request_id: str) -> Tables:
        tables: Tables = self._manager.get_block_ids(request_id)
        return tables

    def prefix(self, request: Any, tables: Tables, length: int) -> Prefix:
        return Prefix(
            request.request_id, [tables[index] for index in self.guarded], length, identity_of(request)
        )

    def load(self, request: Any, tables: Tables, start: int, end: int) -> Load:
        tokens = list((content_of(request) or request.all_token_ids)[:end])
        return Load(self.prefix(request, tables, end), start, tokens)

    def with_ends(self, tables: Tables) -> Iterator[tuple[int, Block]]:
        for size, table in zip(self._sizes, tables, strict=True):
            for number, block in enumerate(table, 1):
                if block != self._pool.null_block.block_id:
                    yield number * size, Block(0, block)

    def between(self, tables: Tables, start: int, end: int, *, only: int | None = None) -> list[int]:
        """The guarded blocks that hold any of these positions. `only` is a group's place among the guarded."""
        return [
            block
            for index in (dict.fromkeys(self.guarded) if only is None else [self.guarded[only]])
            for block in tables[index][start // self._sizes[index] : -(-end // self._sizes[index])]
            if block != self._pool.null_block.block_id
        ]

    def hashes_from(self, request: Any, position: int) -> list[bytes]:
        """Those of the request's prefixes that include the position."""
        hashes: list[bytes] = request.block_hashes[position // self._pool.hash_block_size :]
        return hashes

    def evict(self, blocks: Iterable[Block], hashes: Iterable[bytes]) -> None:
        """By hash too, for what has left a request's tables: the pages behind a window, and recurrent states."""
        self._pool.evict_blocks({block.id for block in blocks})
        for block_hash in hashes:
            for group in range(len(self._sizes)):
                while cached := self._pool.get_cached_block(block_hash, [group]):
                    self._pool.evict_blocks({cached[0].block_id})

    def retire(self, block: Block) -> bool:
        """Keeps a reference to it for good, if the engine can do without it."""
        if len(self._retired) >= self._spare:
            return False
        self._retired.append(self._pool.blocks[block.id])
        self._pool.touch(self._retired[-1:])
        return True

    @contextlib.contextmanager
    def none_retired(self) -> Iterator[None]:
        """vLLM resets its prefix cache only while no block has a reference."""
        self._pool.free_blocks(self._retired)
        try:
            yield
        finally:
            self._pool.touch(self._retired)
