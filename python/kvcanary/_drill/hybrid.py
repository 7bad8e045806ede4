"""A toy pool of recurrent state: 2 layers of a convolution's and a scan's, in 12 slots."""

import zlib
from collections.abc import Mapping, Sequence

import torch

from kvcanary import StateGuard
from kvcanary._drill.engine import Engine, Request

SLOTS = 12
SHAPES = {
    f"layer{layer}.{kind}": shape
    for layer in range(2)
    for kind, shape in [("conv", (64, 3)), ("ssm", (4, 16, 16))]
}


class StatePool:
    """A request's one page is its live slot."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.pool = {name: torch.zeros(SLOTS, *shape, device=engine.device) for name, shape in SHAPES.items()}
        self.guard = StateGuard(
            self.pool,
            reserved_slots=[0],
            scrub_period=engine.scrub_period,
            on_violation=lambda violation: None,
        )
        engine.watchers = [self.guard]

    def store(self, slot: int, context: Sequence[int]) -> None:
        generator = torch.Generator().manual_seed(zlib.crc32(repr(list(context)).encode()))
        for view in self.pool.values():
            view[slot] = torch.rand(view.shape[1:], generator=generator)

    def step(
        self,
        request: Request,
        tokens: Sequence[int],
        *,
        read: int | None = None,
        also: Mapping[int, int] = {},
    ) -> None:
        """`also` has the slots that get the state after so many of the new tokens."""
        live = request.pages[0]
        if read is None:
            read = live if request.tokens else -1
        batch = self.engine.batch((request, tokens), slots=None)
        targets = {len(tokens): live, **also}
        self.guard.verify(batch, torch.tensor([read], device=self.engine.device))
        for count, slot in targets.items():
            self.store(slot, [*request.tokens, *tokens[:count]])
        writes = [targets.get(count + 1, -1) for count in range(len(tokens))]
        self.guard.record(batch, torch.tensor(writes, device=self.engine.device))
        request.tokens += tokens

    def admit(self, id: int, slot: int, tokens: Sequence[int], also: Mapping[int, int] = {}) -> Request:
        # Enough entries for the toy engine to build a batch, whose table a StateGuard does not read.
        request = Request(id, [slot] * 16)
        self.step(request, tokens, also=also)
        return request

    def copy(self, source: int, target: int, share: float = 1.0) -> None:
        for view in self.pool.values():
            count = int(view[0].numel() * share)
            view[target].flatten()[:count] = view[source].flatten()[:count]
        self.guard.copy_slots([source], [target])

    def resume(
        self, id: int, checkpoint: int, slot: int, tokens: Sequence[int], share: float = 1.0
    ) -> Request:
        self.copy(checkpoint, slot, share)
        return Request(id, [slot] * 16, list(tokens))
