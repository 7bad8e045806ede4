"""The scheduler's view of its requests, as Batches. A step sends the device only what is new."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kvcanary.engine._upload import upload
from kvcanary.guard._batch import Batch
from kvcanary.integrations.transformers._layout import Group


@dataclass(slots=True, eq=False)
class Request:
    """One stay of a request in the cache."""

    state: Any
    number: int
    row: int
    written: int
    """How many positions its pages have received."""
    needs_audit: bool
    tables: list[list[int]]
    """Each group's table at its last step."""
    known_pages: list[int]
    """How much of each the device has."""
    known_tokens: int = 0
    """How much of its history the device has."""
    audited_after: int | None = None
    """A forward that was foreseen to be its last, and that an audit follows."""
    allocated: dict[int, list[int]] = field(default_factory=dict)
    """By group, a table as it was before an entry changed with no merge to explain it."""


class Requests:
    """On the device each has a row: its history, then its table for each group."""

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        self._groups, self._device = groups, device
        self.live: dict[str, Request] = {}
        self._count = self._num_rows = 0
        self._free_rows: list[int] = []
        self._allocate(1, 1)

    def add(self, state: Any, cached: int) -> Request:
        """A request that already has `cached` positions got them from someone else."""
        self.remove(state.request_id)
        if not self._free_rows:
            self._free_rows.append(self._num_rows)
            self._num_rows += 1
        request = Request(
            state,
            self._count,
            self._free_rows.pop(),
            cached,
            cached > 0,
            [[] for _ in self._groups],
            [0] * len(self._groups),
        )
        self._count += 1
        self.live[state.request_id] = request
        return request

    def remove(self, request_id: str) -> Request | None:
        if (request := self.live.pop(request_id, None)) is not None:
            self._free_rows.append(request.row)
        return request

    def note_merge(self, request: Request) -> None:
        """Its tables have changed for a good reason, and it has pages that it did not compute."""
        request.tables, request.known_pages = [[] for _ in self._groups], [0] * len(self._groups)
        request.needs_audit, request.allocated = True, {}

    def describe(self, requests: Sequence[Request], scheduled: Sequence[Any]) -> list[Batch]:
        """A Batch for each group, without new tokens. This runs at every step, and so is one loop and one copy."""
        ends = [request.state.position_offset for request in requests]
        cells: list[int] = []
        values: list[int] = []
        if self._num_rows > self._height or max(ends) > self._longest:
            self._allocate(max(self._num_rows, self._height), max(*ends, self._longest))
        width, lengths = self._width, []
        for request, entry, end in zip(requests, scheduled, ends, strict=True):
            request.written = end
            lengths.append(length := end - entry.query_length)
            if (begin := request.known_tokens) >= length:
                continue
            state = request.state
            if begin + 1 == length and 0 <= (index := begin - len(state.initial_tokens)) < len(
                state.generated_tokens
            ):
                request.known_tokens = length
                cells.append(request.row * width + begin)
                values.append(state.generated_tokens[index])
            else:
                cells += range(request.row * width + begin, request.row * width + length)
                values += _new_history(request, length)
        for index, group in enumerate(self._groups):
            tables = group.allocator.block_table
            for request in requests:
                table = tables.get(request.state.request_id, [])
                if table != request.tables[index] or not request.known_pages[index]:
                    self._update_table(request, index, table, cells, values)

        rings = [group.ring_starts(lengths) for group in self._groups]
        parts = [cells, values, [request.row for request in requests], lengths, *rings]
        new_cells, new_values, rows, prefix_lens, *ring_starts = upload(parts, self._device)
        # The low half of each int64 is the value.
        self._cells.index_copy_(0, new_cells, new_values.view(torch.int32)[::2])
        return [
            Batch(
                block_table=block_table,
                prefix_lens=prefix_lens,
                rows=rows,
                history=self._history,
                ring_starts=starts if ring else None,
            )
            for block_table, ring, starts in zip(self._tables, rings, ring_starts, strict=True)
        ]

    def _allocate(self, rows: int, longest: int) -> None:
        """Sizes are powers of two, so it is rare. Each request's next step fills its row again."""
        self._height, self._longest = (1 << (size - 1).bit_length() for size in (rows, longest))
        self._columns = -(-self._longest // self._groups[0].page_size)
        self._width = self._longest + self._columns * len(self._groups)
        self._cells = torch.full((self._height * self._width,), -1, dtype=torch.int32, device=self._device)
        sizes = [self._longest] + [self._columns] * len(self._groups)
        self._history, *self._tables = self._cells.view(self._height, -1).split_with_sizes(sizes, dim=1)
        for request in self.live.values():
            request.known_tokens, request.known_pages = 0, [0] * len(self._groups)

    def _update_table(
        self, request: Request, index: int, table: list[int], cells: list[int], values: list[int]
    ) -> None:
        before, request.tables[index] = request.tables[index], table[:]
        first, request.known_pages[index] = request.known_pages[index], len(table)
        if table[: len(before)] != before:
            request.allocated.setdefault(index, before)
            first = 0
        # Pages that are allocated ahead of their tokens may not fit, and are not read.
        pages = (table + [-1] * (len(before) - len(table)))[first : self._columns]
        start = request.row * self._width + self._longest + index * self._columns + first
        cells += range(start, start + len(pages))
        values += pages


def _new_history(request: Request, end: int) -> list[int]:
    begin, prompt = request.known_tokens, request.state.initial_tokens
    generated = request.state.generated_tokens[max(begin - len(prompt), 0) : max(end - len(prompt), 0)]
    tokens: list[int] = prompt[begin:end] + generated
    request.known_tokens += len(tokens)
    # With async batching the scheduler can learn a token a step late.
    return tokens + [-1] * (end - request.known_tokens)
