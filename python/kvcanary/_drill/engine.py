"""A toy serving engine: 4 layers of K and V, 2 heads of 16, 16 pages of 16 slots."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kvcanary import Batch, Guard, Seal, StateGuard, Violation

PAGES = PAGE_SIZE = 16
NAMES = tuple(f"layer{layer}.{half}" for layer in range(4) for half in "kv")
SIDE_BYTES = 584


@dataclass
class Request:
    id: int
    pages: list[int]
    tokens: list[int] = field(default_factory=list)
    identity: int = 0

    def sibling(self, id: int, pages: list[int], length: int | None = None) -> "Request":
        """Another request that believes it has this one's first `length` tokens cached."""
        return Request(id, pages, self.tokens[:length], self.identity)


Work = tuple[Request, Sequence[int]]


def text(first: int, count: int) -> list[int]:
    return list(range(first, first + count))


class Engine:
    def __init__(
        self,
        device: torch.device,
        scrub_period: int,
        *,
        dtype: torch.dtype = torch.bfloat16,
        side_buffer: bool = False,
        ring_size: int | None = None,
        reserved_pages: tuple[int, ...] = (0,),
        window: int | None = None,
        check_padding: bool = False,
    ) -> None:
        self.device, self.dtype = device, dtype
        self.window, self.ring = window or 0, ring_size
        self.window_map: list[int] | None = None
        self.cache = {
            name: torch.zeros(PAGES, PAGE_SIZE, 2, 16, dtype=dtype, device=device) for name in NAMES
        }
        if side_buffer:
            self.cache["side"] = torch.zeros(PAGES, PAGE_SIZE, SIDE_BYTES, dtype=torch.uint8, device=device)
        self.guard = Guard(
            self.cache,
            reserved_pages=reserved_pages,
            scrub_period=scrub_period,
            on_violation=lambda violation: None,
            window=window,
            ring_size=ring_size,
            check_padding=check_padding,
        )
        self.scrub_period = scrub_period
        self.watchers: list[Guard | Seal | StateGuard] = [self.guard]
        """A case that sets up its own checks puts them here."""

    def drain(self) -> list[Violation]:
        return [violation for watcher in self.watchers for violation in watcher.drain()]

    def rows(self, name: str) -> torch.Tensor:
        """A source as bytes, [slots, bytes]."""
        return self.cache[name].view(torch.uint8).view(PAGES * PAGE_SIZE, -1)

    def slot(self, request: Request, position: int) -> int:
        page, offset = divmod(position % self.ring if self.ring else position, PAGE_SIZE)
        return request.pages[page] * PAGE_SIZE + offset

    def batch(self, *work: Work, **overrides: Any) -> Batch:
        requests = [request for request, _ in work]
        new = [
            (request, len(request.tokens) + j, token)
            for request, tokens in work
            for j, token in enumerate(tokens)
        ]

        def padded(rows: list[list[int]]) -> list[list[int]]:
            return [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]

        fields = {
            "block_table": padded([request.pages for request in requests]),
            "prefix_lens": [len(request.tokens) for request in requests],
            "query_starts": [sum(len(tokens) for _, tokens in work[:row]) for row in range(len(work) + 1)],
            "tokens": [token for _, _, token in new],
            "positions": [position for _, position, _ in new],
            "slots": [self.slot(request, position) for request, position, _ in new],
            "request_ids": [request.id for request in requests],
            "history": padded([request.tokens for request in requests]),
            "identities": [request.identity for request in requests],
            "window_map": self.window_map,
            "ring_starts": [max(len(r.tokens) - self.window, 0) % self.ring for r in requests]
            if self.ring
            else None,
        } | overrides
        return Batch(
            **{
                name: torch.tensor(value, dtype=torch.int64, device=self.device)
                for name, value in fields.items()
                if value is not None
            }
        )

    def store(self, contexts: Mapping[int, Sequence[int]], names: Iterable[str] | None = None) -> None:
        """Write to each slot the KV of its context's last token. As in a real model, layer 0 sees only that token."""
        for name in (names or self.cache) if contexts else ():
            view, rows = self.cache[name], []
            for context in contexts.values():
                seen = context[-1:] if name.startswith("layer0") else context
                generator = torch.Generator().manual_seed(zlib.crc32(repr((name, list(seen))).encode()))
                rows.append(torch.rand(view.shape[2:], generator=generator).flatten() * 200)
            self.rows(name)[list(contexts)] = (
                torch.stack(rows).to(view.dtype).view(torch.uint8).to(self.device)
            )

    def forward(self, batch: Batch, *work: Work) -> None:
        assert batch.slots is not None
        slots, contexts = iter(batch.slots.tolist()), {}
        for request, tokens in work:
            for token, slot in zip(tokens, slots, strict=False):
                request.tokens.append(token)
                if slot >= 0:
                    contexts[self.window_map[slot] if self.window_map else slot] = list(request.tokens)
        self.store(contexts)

    def step(self, *work: Work | Request, **overrides: Any) -> None:
        """One guarded step. A bare request only reads; `overrides` replace fields of the batch."""
        items = [(item, ()) if isinstance(item, Request) else item for item in work]
        batch = self.batch(*items, **overrides)
        with self.guard.step(batch) as step:
            self.forward(batch, *items)
        step.done()

    def admit(self, id: int, pages: list[int], tokens: Sequence[int], identity: int = 0) -> Request:
        request = Request(id, pages, identity=identity)
        self.step((request, tokens))
        return request

    def audit(self, request: Request) -> None:
        self.guard.audit(self.batch((request, ())))

    def move_bytes(self, source: list[int], target: list[int], *, leave_out: Sequence[str] = ()) -> None:
        for name in self.cache.keys() - leave_out:
            pages = self.rows(name).view(PAGES, -1)
            pages[target] = pages[source]

    def poison(self, name: str, slot: int, value: float) -> None:
        element = torch.tensor([value]).to(self.dtype).view(torch.uint8)
        self.rows(name)[slot, -len(element) :] = element
