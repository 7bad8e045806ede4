"""The scheduler's view of its requests, as Batches. A step sends the device only the tokens that are new."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from kvcanary.engine._upload import upload
from kvcanary.guard._batch import Batch
from kvcanary.integrations.transformers._layout import Group


@dataclass(slots=True, eq=False)
class Request:
    state: Any
    number: int
    row: int
    """In the history."""
    written: int
    """How many positions its pages have received."""
    uploaded: int = 0
    needs_audit: bool = False
    last_step: float = math.inf
    tables: dict[int, tuple[list[int], NDArray[np.int64]]] = field(default_factory=dict)
    """By group: comparing two lists is far cheaper than converting one."""


class Requests:
    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        self._groups = groups
        self._device = device
        self._live: dict[str, Request] = {}
        self._numbers = itertools.count()
        self._free_rows: list[int] = []
        self._num_rows = 0
        self._history = torch.empty(0, 0, dtype=torch.int32, device=device)
        self._known: dict[int, Request] = {}
        """By number: the live ones, and those that a violation on its way can still name."""
        self._left: deque[Request] = deque()

    def get(self, state: Any, cached: int) -> Request:
        """A request that is new here and already has `cached` positions got them from someone else."""
        request = self._live.get(state.request_id)
        if request is not None and request.state is state:
            return request
        if request is not None:
            row = request.row
        elif self._free_rows:
            row = self._free_rows.pop()
        else:
            row, self._num_rows = self._num_rows, self._num_rows + 1
        request = Request(state, next(self._numbers), row, written=cached, needs_audit=cached > 0)
        self._live[state.request_id] = request
        self._known[request.number] = request
        return request

    def find(self, request_id: str) -> Request | None:
        return self._live.get(request_id)

    def remove(self, request_id: str, step: int) -> None:
        if (request := self._live.pop(request_id, None)) is not None:
            request.last_step = step
            self._free_rows.append(request.row)
            self._left.append(request)

    def forget(self, before_step: int) -> None:
        while self._left and self._left[0].last_step < before_step:
            del self._known[self._left.popleft().number]

    def name(self, number: int | None) -> str | None:
        request = None if number is None else self._known.get(number)
        return None if request is None else str(request.state.request_id)

    def holders(self, group: int, page: int | None, step: int) -> frozenset[str]:
        return frozenset(
            request.state.request_id
            for request in self._known.values()
            if request.last_step >= step and group in request.tables and page in request.tables[group][0]
        )

    def describe(
        self, requests: Sequence[Request], lengths: list[int], tables: Sequence[list[int]] | None = None
    ) -> list[Batch]:
        """A Batch for each group, without new tokens. `tables` replaces the scheduler's, for one request."""
        longest = max(lengths)
        self._make_room(longest)
        cached = np.array(lengths)
        parts: list[ArrayLike] = [
            *self._new_history(requests, lengths),
            [request.row for request in requests],
            [request.number for request in requests],
            cached,
        ]
        for index, group in enumerate(self._groups):
            parts.append(self._block_table(index, requests) if tables is None else tables[index] or [-1])
            parts.append(np.maximum(cached - group.window, 0) % group.window if group.window else ())
        cells, tokens, rows, numbers, prefix_lens, *by_group = upload(parts, self._device)

        # The low half of each int64 is the token.
        self._history.view(-1).index_copy_(0, cells, tokens.view(torch.int32)[::2])
        history = self._history[:, :longest].index_select(0, rows)
        return [
            Batch(
                block_table=table.view(len(requests), -1),
                prefix_lens=prefix_lens,
                request_ids=numbers,
                history=history,
                ring_starts=ring_starts if group.window else None,
            )
            for group, table, ring_starts in zip(self._groups, by_group[::2], by_group[1::2], strict=True)
        ]

    def _make_room(self, length: int) -> None:
        rows, width = self._history.shape
        if self._num_rows <= rows and length <= width:
            return
        shape = (max(rows, 1 << (self._num_rows - 1).bit_length()), max(width, 1 << length.bit_length()))
        grown = self._history.new_empty(shape)
        grown[:rows, :width] = self._history
        self._history = grown

    def _new_history(self, requests: Sequence[Request], lengths: list[int]) -> tuple[list[int], list[int]]:
        """The cells of the history that `lengths` newly covers, and their tokens."""
        width = self._history.shape[1]
        cells: list[int] = []
        tokens: list[int] = []
        for request, end in zip(requests, lengths, strict=True):
            if (begin := request.uploaded) >= end:
                continue
            prompt, generated = request.state.initial_tokens, request.state.generated_tokens
            if begin >= len(prompt):
                known = generated[begin - len(prompt) : end - len(prompt)]
            else:
                known = prompt[begin:end] + generated[: max(end - len(prompt), 0)]
            request.uploaded += len(known)
            tokens += known
            # With async batching the scheduler learns a token a step late.
            tokens += [-1] * (end - request.uploaded)
            cells += range(request.row * width + begin, request.row * width + end)
        return cells, tokens

    def _block_table(self, index: int, requests: Sequence[Request]) -> NDArray[np.int64]:
        group = self._groups[index]
        rows = []
        for request in requests:
            pages, seen = group.table(request.state.request_id), request.tables.get(index)
            if seen is None or seen[0] != pages:
                seen = request.tables[index] = (pages[:], np.array(pages, dtype=np.int64))
            rows.append(seen[1])
        table = np.full((len(rows), max(1, *map(len, rows))), -1, dtype=np.int64)
        for number, row in enumerate(rows):
            table[number, : len(row)] = row
        return table
