"""Traffic that must stay silent. Each scenario returns the requests that are left, which are then audited."""

from collections.abc import Callable
from typing import Any

from kvcanary import identity
from kvcanary._drill.engine import NAMES, PAGE_SIZE, PAGES, Engine, Request, text

Scenario = Callable[[Engine], list[Request]]

SCENARIOS: dict[str, tuple[Scenario, dict[str, Any]]] = {}


def healthy(name: str, **engine_options: Any) -> Callable[[Scenario], Scenario]:
    def register(scenario: Scenario) -> Scenario:
        SCENARIOS[name] = (scenario, engine_options)
        return scenario

    return register


def _decode(engine: Engine, requests: list[Request], steps: int = 3) -> list[Request]:
    for step in range(steps):
        engine.step(*((request, [request.id * 100 + step]) for request in requests))
    return requests


def _wipe(engine: Engine, pages: list[int]) -> None:
    for view in engine.cache.values():
        view[pages] = 0


@healthy("prefix sharing, and an unreferenced page hit again")
def _sharing(engine: Engine) -> list[Request]:
    finished = engine.admit(1, [1, 2], text(10, 32))
    return _decode(engine, [finished.sibling(2, [1, 2, 3]), finished.sibling(3, [1, 4], 16)])


@healthy("sharing pages that are written in the same step")
def _same_step_sharing(engine: Engine) -> list[Request]:
    engine.admit(9, [1, 2], text(10, 16) + text(500, 16))
    _wipe(engine, [1, 2])
    prompt = text(10, 50)
    a, b, c = Request(1, [1, 2]), Request(2, [1, 3, 4], prompt[:16]), Request(3, [1, 3, 5, 6], prompt[:32])
    work = [(c, prompt[32:]), (a, prompt[:20]), (b, prompt[16:35])]
    engine.guard.audit(engine.batch(*work))
    engine.step(*work)
    return _decode(engine, [a, b, c])


@healthy("the same prefix under another salt, in recycled slots")
def _other_salt(engine: Engine) -> list[Request]:
    engine.admit(1, [1], text(10, 8), identity(salt="a"))
    return [engine.admit(2, [1], text(10, 8), identity(salt="b")), engine.admit(3, [2], text(10, 8))]


@healthy("a fork that copies a page")
def _fork(engine: Engine) -> list[Request]:
    a = engine.admit(1, [1, 2], text(10, 20))
    engine.move_bytes([2], [3])
    engine.guard.copy_pages([2], [3])
    return _decode(engine, [a, a.sibling(2, [1, 3])])


@healthy("a page swapped for one with equal tokens and other bytes")
def _page_swap(engine: Engine) -> list[Request]:
    a, twin = engine.admit(1, [1, 2], text(10, 20)), Request(2, [3])
    batch = engine.batch((twin, a.tokens[:16]))
    engine.forward(batch, (twin, a.tokens[:16]))
    engine.rows("layer2.k")[48:64, 0] ^= 1
    engine.guard.record(batch)
    a.pages[0] = 3
    return _decode(engine, [a])


@healthy("preemption and recompute, into the same slots and others")
def _preemption(engine: Engine) -> list[Request]:
    tokens = _decode(engine, [engine.admit(1, [1, 2], text(10, 20))])[0].tokens
    engine.guard.free_pages([1, 2])
    return _decode(engine, [engine.admit(1, [1, 5], tokens)])


@healthy("offload, and restore to other pages")
def _offload(engine: Engine) -> list[Request]:
    a = engine.admit(1, [1, 2], text(10, 20))
    export = engine.guard.export_pages(a.pages, len(a.tokens))
    engine.move_bytes([1, 2], [7, 4])
    engine.guard.free_pages([1, 2])
    _wipe(engine, [1, 2])
    engine.guard.restore_pages([7, 4], export)
    a.pages = [7, 4]
    return _decode(engine, [a])


@healthy("window eviction", window=4)
def _window_eviction(engine: Engine) -> list[Request]:
    engine.window_map = [(slot + 3 * PAGE_SIZE) % (PAGES * PAGE_SIZE) for slot in range(PAGES * PAGE_SIZE)]
    a = engine.admit(1, [1, 2], text(10, 20), identity(salt="a"))
    engine.guard.free_pages([4])
    _wipe(engine, [4])
    engine.window_map[16:32] = [0] * 16
    return _decode(engine, [a])


@healthy("ring wrap, also by a chunk longer than the ring", window=4, ring_size=4)
def _ring_wrap(engine: Engine) -> list[Request]:
    a, b = _decode(engine, [engine.admit(1, [1], text(10, 2)), engine.admit(2, [2], text(10, 11))], steps=7)
    engine.step((a, text(50, 6)), slots=[-1, -1] + [engine.slot(a, len(a.tokens) + j) for j in range(2, 6)])
    return _decode(engine, [a, b])


@healthy("rollback in a ring with room for the drafts", window=8, ring_size=12)
def _ring_rollback(engine: Engine) -> list[Request]:
    a = engine.admit(1, [1], text(10, 11))
    for step in range(8):
        engine.step((a, text(100 * step, 4)))
        del a.tokens[-3:]
    return [a]


@healthy("a page swap after tokens outside the window went unstored", window=32)
def _unstored_tokens(engine: Engine) -> list[Request]:
    engine.admit(1, [1, 2, 3, 4], text(10, 64))
    b = engine.admit(2, [0, 0, 5, 6, 7], text(10, 64))
    b.pages[2] = 3
    return _decode(engine, [b])


@healthy("speculative rollback")
def _rollback(engine: Engine) -> list[Request]:
    a = engine.admit(1, [1, 2], text(10, 14))
    engine.step((a, text(70, 6)))
    del a.tokens[15:]
    _wipe(engine, [2])
    return _decode(engine, [a])


@healthy("a speculative tree, and the move of its accepted path")
def _tree(engine: Engine) -> list[Request]:
    a = engine.admit(1, [1, 2], text(10, 14))
    engine.step((a, text(70, 6)), parents=[-1, 0, 0, 1, 2, 4], positions=[14, 15, 15, 16, 16, 17])
    source, target = (
        [engine.slot(a, 14 + node) for node in (2, 4, 5)],
        [engine.slot(a, p) for p in (15, 16, 17)],
    )
    for name in NAMES:
        engine.rows(name)[target] = engine.rows(name)[source]
    engine.guard.copy_slots(source, target)
    a.tokens[14:] = [70, 72, 74, 75]
    return _decode(engine, [a])


@healthy("chunked prefill, and equal tokens")
def _chunks(engine: Engine) -> list[Request]:
    a = Request(1, [1, 2, 3])
    for size in (5, 11, 1, 20):
        engine.step((a, [42] * size))
    return [a]


@healthy("warm-up, padding and empty queries", check_padding=True)
def _padding(engine: Engine) -> list[Request]:
    for token in range(3):
        engine.step(*((Request(-1, [0]), [token] * 2) for _ in range(4)))
    a, b = engine.admit(1, [1], text(10, 5)), engine.admit(2, [2], text(20, 5))
    engine.step(
        (a, [3]),
        b,
        (Request(-1, [0]), [0, 0]),
        slots=[21, -1, 0, -1, 7],
        tokens=[3, 0, 0, 0, 0],
        positions=[5, 0, 0, 0, 0],
    )
    return [a, b]


@healthy("slot 0 as a real slot", reserved_pages=())
def _slot_zero(engine: Engine) -> list[Request]:
    return _decode(engine, [engine.admit(1, [0], [0])])
