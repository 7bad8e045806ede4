"""Faults and healthy traffic in hand-overs between ranks and tiers."""

from collections.abc import Sequence

import torch

from kvcanary import Guard, Reason
from kvcanary._drill.engine import NAMES, PAGE_SIZE, PAGES, Engine, Request, text
from kvcanary._drill.faults import A, Answer, Trial, fault
from kvcanary._drill.healthy import healthy

TOKENS = 20


class Rank:
    """One tensor-parallel rank of a model with 8 KV heads."""

    def __init__(self, engine: Engine, heads: range) -> None:
        self.engine, self.heads = engine, heads
        shape = (PAGES, PAGE_SIZE, len(heads), 16)
        self.cache = {
            name: torch.zeros(shape, dtype=engine.dtype, device=engine.device) for name in NAMES[:2]
        }
        self.guard = Guard(
            self.cache,
            heads=dict.fromkeys(self.cache, heads),
            scrub_period=engine.scrub_period,
            on_violation=lambda violation: None,
        )
        engine.watchers = [self.guard]

    def prefill(self) -> torch.Tensor:
        """Fills pages 1 and 2, and exports them."""
        generator = torch.Generator().manual_seed(self.heads.start)
        for view in self.cache.values():
            view[1:3] = torch.rand(view[1:3].shape, generator=generator).to(view)
        self.guard.record(self.engine.batch((Request(A, [1, 2]), text(1000, TOKENS))))
        return self.guard.export_pages([1, 2], TOKENS)

    def receive(self, senders: Sequence["Rank"], heads: range) -> None:
        """These of the senders' heads land in pages 5 and 6."""
        for name, view in self.cache.items():
            view[5:7] = torch.cat([sender.cache[name][1:3] for sender in senders], 2)[:, :, heads]

    def read(self) -> None:
        self.guard.verify(self.engine.batch((Request(A, [5, 6], text(1000, TOKENS)), ())))


@fault(39, "a wrong head between tensor-parallel sizes")
def _wrong_heads(engine: Engine) -> Trial:
    sender, receiver = Rank(engine, range(8)), Rank(engine, range(4, 6))
    receiver.guard.restore_pages([5, 6], sender.prefill())
    receiver.receive([sender], range(2))
    names = tuple(f"{name}[{head}]" for name in NAMES[:2] for head in (4, 5))
    return Trial(receiver.read, Reason.BYTES, request=A, sources=names)


@fault(40, "a rank loads another rank's shard")
def _foreign_shard(engine: Engine) -> Answer:
    export, receiver = Rank(engine, range(4)).prefill(), Rank(engine, range(4, 8))

    def restore() -> str | None:
        try:
            receiver.guard.restore_pages([5, 6], export)
        except ValueError as error:
            return f"refused: {error}" if "layer0.k[4]" in str(error) else None
        return None

    return Answer(restore)


@fault(41, "a layer is read before its load ends")
def _early_read(engine: Engine) -> Answer:
    a = engine.admit(A, [1, 2], text(1000, 32))
    engine.guard.restore_pages([5, 6], engine.guard.export_pages([1, 2]))
    a.pages, pages = [5, 6], torch.tensor([5, 6], device=engine.device)

    def forward() -> str | None:
        late = []
        with engine.guard.step(engine.batch((a, ()))) as step:
            engine.move_bytes([1], [5])
            engine.move_bytes([2], [6], leave_out=NAMES[4:6])
            for layer in range(4):
                late.append(engine.guard.compare_pages(pages, NAMES[2 * layer : 2 * layer + 2]))
            engine.move_bytes([2], [6])
        is_right = step.verdict().ok and torch.stack(late).nonzero().tolist() == [[2, 1]]
        return "differs: page 6 of layer 2" if is_right else None

    return Answer(forward)


@healthy("hand-overs from 2 ranks to 1, and to 4")
def _joined_and_split(engine: Engine) -> list[Request]:
    senders = [Rank(engine, range(4)), Rank(engine, range(4, 8))]
    exports = [sender.prefill() for sender in senders]
    receivers = [Rank(engine, heads) for heads in (range(8), range(2, 4), range(4, 6))]
    for receiver in receivers:
        receiver.receive(senders, receiver.heads)
        receiver.guard.restore_pages([5, 6], exports)
        receiver.read()
    engine.watchers = [receiver.guard for receiver in receivers]
    return []


def _record_again(engine: Engine, request: Request) -> list[Request]:
    engine.guard.record(engine.batch((request.sibling(request.id, request.pages, 0), request.tokens)))
    engine.step((request, [7]))
    return [request]


@healthy("a lossy tier that the engine declares")
def _lossy_tier(engine: Engine) -> list[Request]:
    a = engine.admit(1, [1, 2], text(10, 20))
    engine.guard.free_pages([1, 2])
    for view in engine.cache.values():
        view[[2, 5]] = view[[1, 2]].to(torch.float8_e4m3fn).to(view.dtype)
    a.pages = [2, 5]
    return _record_again(engine, a)


@healthy("keys rotated in place after a context shift")
def _context_shift(engine: Engine) -> list[Request]:
    a = engine.admit(1, [1, 2, 3], text(10, 40))
    del a.tokens[16:32], a.pages[1]
    for name in NAMES[::2]:
        engine.cache[name][3] = engine.cache[name][3].roll(1, -1)
    return _record_again(engine, a)
