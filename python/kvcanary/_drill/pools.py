"""Faults and healthy traffic in pools that keep a row for only some tokens, and in side pools."""

from collections.abc import Sequence
from functools import partial

import torch

from kvcanary import Batch, Guard, Reason
from kvcanary._drill.engine import PAGE_SIZE, PAGES, Engine, Request, text
from kvcanary._drill.faults import A, B, Trial, fault
from kvcanary._drill.healthy import healthy

ROW_BYTES = {"compressed": 584, "indexer": 132, "block_scales": 8}


class RowPool:
    """A row for every fourth token, behind the engine's own block table."""

    STRIDE = 4

    def __init__(self, engine: Engine, offset: int = STRIDE - 1) -> None:
        self.engine, self.offset = engine, offset
        self.generator = torch.Generator().manual_seed(0)
        self.pool = {
            name: torch.zeros(PAGES, PAGE_SIZE // self.STRIDE, size, dtype=torch.uint8, device=engine.device)
            for name, size in ROW_BYTES.items()
        }
        self.guard = Guard(self.pool, scrub_period=engine.scrub_period, on_violation=lambda violation: None)
        engine.watchers = [self.guard]

    def step(
        self, request: Request, tokens: Sequence[int], *, stores: bool = True, rows: list[int] | None = None
    ) -> None:
        """`rows` is where the kernel is told to write, by token."""
        told = None if rows is None else torch.tensor(rows, device=self.engine.device)
        batch = self.engine.batch((request, tokens)).subsample(self.STRIDE, offset=self.offset, slots=told)
        with self.guard.step(batch) as step:
            if stores:
                self._store(batch)
        step.done()
        request.tokens += tokens

    def _store(self, batch: Batch) -> None:
        assert batch.slots is not None
        rows = batch.slots[batch.slots >= 0]
        for view in self.pool.values():
            fresh = torch.randint(256, (len(rows), view.shape[2]), generator=self.generator)
            view.flatten(0, 1)[rows] = fresh.to(view)


@fault(34, "a compressed row is stale, or written a group early")
def _stale_row(engine: Engine) -> Trial:
    pool, a = RowPool(engine), Request(A, [1])
    pool.step(Request(B, [1]), text(2000, 12))
    pool.step(a, text(1000, 11))
    return Trial(partial(pool.step, a, [7], stores=False), Reason.STALE_BYTES, request=A, position=2, slot=6)


def _early_row(length: int, row: int, reason: Reason, engine: Engine) -> Trial:
    pool, a = RowPool(engine), Request(A, [1])
    pool.step(a, text(1000, length))
    return Trial(partial(pool.step, a, [7], rows=[row]), reason, request=A, slot=row)


for _case in [(7, 6, Reason.MAPPING), (6, 5, Reason.POSITION)]:
    fault(34, "a compressed row is stale, or written a group early")(partial(_early_row, *_case))


def _left_behind(name: str, engine: Engine) -> Trial:
    pool, a = RowPool(engine), Request(A, [1])
    pool.step(a, text(1000, 13))
    for other in pool.pool.keys() - {name}:
        pool.pool[other][5] = pool.pool[other][1]
    pool.guard.copy_pages([1], [5])
    a.pages = [5]
    return Trial(partial(pool.step, a, [7]), Reason.BYTES, request=A, sources=(name,))


for _name in ("indexer", "block_scales"):
    fault(35, "an indexer or block scales left out of a move")(partial(_left_behind, _name))


def _chunks_and_rollback(offset: int, engine: Engine) -> list[Request]:
    pool, a = RowPool(engine, offset), Request(1, [1, 2, 3])
    for size in (2, 1, 1, 9, 1, 20):
        pool.step(a, text(10 * size, size))
    del a.tokens[-4:]
    for token in range(5):
        pool.step(a, [token])
    pool.guard.audit(engine.batch((a, ())).subsample(pool.STRIDE, offset=offset))
    return []


healthy("a compressed pool, with a rollback inside a group")(partial(_chunks_and_rollback, 3))
healthy("context parallelism, by tokens")(partial(_chunks_and_rollback, 1))


@healthy("context parallelism, by pages")
def _every_other_page(engine: Engine) -> list[Request]:
    """The rank shows its Guard its own tokens, as a sequence of their own."""
    own, prompt = Request(1, [1, 2]), text(10, 60)
    for start, end in [(0, 7), (7, 20), (20, 40), (40, 49), (49, 60)]:
        engine.step((own, [prompt[p] for p in range(start, end) if p // PAGE_SIZE % 2 == 1]))
    return [own]
