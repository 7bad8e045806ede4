"""The faults of token KV. Each case serves healthy traffic, injects its fault, and says what must be reported."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from kvcanary import Reason, identity
from kvcanary._drill.engine import NAMES, PAGE_SIZE, PAGES, Engine, Request, text
from kvcanary.sweep import build_verify_plan_radix_sweep

A, B = 101, 102


class Trial:
    """`step` runs until a violation has `reason` and every value in `fields`."""

    def __init__(self, step: Callable[[], object], reason: Reason, **fields: object) -> None:
        self.step, self.reason, self.fields = step, reason, fields


@dataclass
class Answer:
    """For a check that answers its caller and logs nothing. `ask` says what it found, if that is right."""

    ask: Callable[[], str | None]


Inject = Callable[[Engine], Trial | Answer]


@dataclass
class Fault:
    name: str
    by_scrub: bool
    cases: list[tuple[Inject, dict[str, Any]]] = field(default_factory=list)


FAULTS: dict[int, Fault] = {}


def fault(
    number: int, name: str, *, by_scrub: bool = False, **engine_options: Any
) -> Callable[[Inject], Inject]:
    def register(inject: Inject) -> Inject:
        FAULTS.setdefault(number, Fault(name, by_scrub)).cases.append((inject, engine_options))
        return inject

    return register


def _two_requests(engine: Engine, length: int = 32) -> tuple[Request, Request]:
    return engine.admit(A, [3, 4, 5], text(1000, length)), engine.admit(B, [7, 8, 9], text(2000, length))


@fault(1, "bit flip", by_scrub=True)
def _bit_flip(engine: Engine) -> Trial:
    a = engine.admit(A, [1, 2], text(1000, 32))
    engine.rows("layer3.v")[37, 9] ^= 1
    return Trial(
        partial(engine.step, a), Reason.BYTES, request=A, slot=37, position=21, sources=("layer3.v",)
    )


def _transfer_without(engine: Engine, names: tuple[str, ...]) -> Trial:
    a = engine.admit(A, [1, 2], text(1000, 32))
    engine.move_bytes([1, 2], [5, 6], leave_out=names)
    engine.guard.copy_pages([1, 2], [5, 6])
    a.pages = [5, 6]
    return Trial(partial(engine.step, a), Reason.BYTES, request=A, sources=names)


@fault(2, "layer missing from a transfer")
def _missing_layer(engine: Engine) -> Trial:
    return _transfer_without(engine, ("layer2.k", "layer2.v"))


@fault(3, "layers swapped", by_scrub=True)
def _swapped_layers(engine: Engine) -> Trial:
    a, _ = _two_requests(engine)
    for half in "kv":
        one, two = engine.cache[f"layer1.{half}"], engine.cache[f"layer2.{half}"]
        one[3], two[3] = two[3].clone(), one[3].clone()
    return Trial(partial(engine.step, a), Reason.BYTES, page=3, sources=NAMES[2:6])


@fault(4, "late write", by_scrub=True)
def _late_write(engine: Engine) -> Trial:
    old_owner = engine.admit(B, [1], text(2000, 3))
    a = engine.admit(A, [2], text(1000, 16))
    engine.move_bytes([2], [1])
    engine.guard.restore_pages([1], engine.guard.export_pages([2]))
    a.pages = [1]
    engine.step(a)
    engine.store({19: [*old_owner.tokens, 2003]})
    return Trial(partial(engine.step, a), Reason.BYTES, request=A, slot=19)


@fault(5, "failed copy counted as done")
def _failed_copy(engine: Engine) -> Trial:
    engine.admit(A, [4, 5], text(1000, 32))
    return Trial(partial(engine.step, Request(B, [4, 5], text(2000, 32))), Reason.TOKEN, request=B, slot=64)


@fault(6, "side buffer left stale", side_buffer=True)
def _stale_side_buffer(engine: Engine) -> Trial:
    return _transfer_without(engine, ("side",))


@fault(7, "padding lands on a live slot", by_scrub=True)
def _padding_on_live_slots(engine: Engine) -> Trial:
    a, _ = _two_requests(engine)
    engine.store({3 * PAGE_SIZE + offset: [0] for offset in range(1, 5)}, ["layer1.k", "layer1.v"])
    return Trial(partial(engine.step, a), Reason.BYTES, slot=49, sources=("layer1.k", "layer1.v"))


def _rotten_idle_prefix(engine: Engine) -> Request:
    idle, running = _two_requests(engine)
    engine.rows("layer3.v")[53, 0] ^= 1
    engine.step((running, [7]))
    return idle


@fault(8, "idle prefix rots")
def _rot_found_at_a_hit(engine: Engine) -> Trial:
    hit = _rotten_idle_prefix(engine).sibling(103, [3, 4])
    return Trial(partial(engine.audit, hit), Reason.BYTES, request=103, slot=53, sources=("layer3.v",))


@fault(8, "idle prefix rots")
def _rot_found_while_idle(engine: Engine) -> Trial:
    idle = _rotten_idle_prefix(engine)
    leaf = SimpleNamespace(value=[engine.slot(idle, position) for position in range(32)], children={})
    tree = SimpleNamespace(root_node=SimpleNamespace(value=[], children={0: leaf}))
    plan = build_verify_plan_radix_sweep(radix_cache=tree, device=engine.device)
    return Trial(partial(engine.guard.sweep, plan), Reason.BYTES, slot=53, sources=("layer3.v",))


def _other_identity(written: int, read: int, engine: Engine) -> Trial:
    b = engine.admit(A, [1, 2], text(1000, 32), written).sibling(B, [1, 2])
    b.identity = read
    return Trial(partial(engine.step, b), Reason.IDENTITY, request=B, expected=read, found=written)


for _window in (None, 4):
    for _pair in [
        (identity(adapter=("x", 1)), identity(adapter=("x", 2))),
        (identity(adapter="s"), identity(salt="s")),
    ]:
        fault(9, "same tokens, other adapter or salt", window=_window)(partial(_other_identity, *_pair))
fault(10, "cache outlives a weight update")(
    partial(_other_identity, identity(weights=0), identity(weights=1))
)


@fault(9, "same tokens, other adapter or salt")
def _other_identity_in_the_same_step(engine: Engine) -> Trial:
    a, b = Request(A, [1], identity=identity(salt="a")), Request(B, [1], text(1000, 16), identity(salt="b"))
    return Trial(partial(engine.step, (a, text(1000, 16)), b), Reason.IDENTITY, request=B, found=a.identity)


@fault(11, "same placeholders, other image")
def _other_image(engine: Engine) -> Trial:
    engine.admit(A, [1], text(10, 4) + [0x1ABCD] * 8)
    b = Request(B, [1], text(10, 4) + [0x2ABCD] * 8)
    return Trial(partial(engine.step, b), Reason.TOKEN, position=4, expected=0x2ABCD, found=0x1ABCD)


@fault(12, "one wrong table entry")
def _wrong_entry(engine: Engine) -> Trial:
    a, b = _two_requests(engine)
    a.pages[1] = b.pages[1]
    return Trial(partial(engine.step, a, b, history=None), Reason.CHAIN, request=A, position=16, page=8)


@fault(13, "a whole foreign row")
def _foreign_row(engine: Engine) -> Trial:
    a, b = _two_requests(engine)
    a.pages = b.pages
    return Trial(partial(engine.step, a, b), Reason.TOKEN, request=A, position=0)


@fault(14, "sibling branch")
def _sibling_branch(engine: Engine) -> Trial:
    a = engine.admit(A, [1, 2], text(1000, 32))
    engine.step((a.sibling(B, [1, 3], 16), [*a.tokens[16:31], 7]))
    a.pages[1] = 3
    return Trial(partial(engine.step, a), Reason.TOKEN, request=A, position=31, found=7)


@fault(15, "entry zeroed")
def _zeroed_entry(engine: Engine) -> Trial:
    a, _ = _two_requests(engine, 40)
    a.pages[1] = 0
    return Trial(partial(engine.step, a), Reason.RESERVED_PAGE, request=A, position=16)


def _out_of_range(overrides: dict[str, object], found: int, engine: Engine) -> Trial:
    a, _ = _two_requests(engine)
    return Trial(partial(engine.step, a, **overrides), Reason.RANGE, request=A, slot=None, found=found)


for _page in (PAGES, -7):
    fault(16, "index out of range")(partial(_out_of_range, {"block_table": [[3, _page]]}, _page))
fault(16, "index out of range")(partial(_out_of_range, {"prefix_lens": [49]}, 49))


@fault(17, "never-written slot")
def _never_written(engine: Engine) -> Trial:
    a, _ = _two_requests(engine, 20)
    return Trial(partial(engine.step, a, prefix_lens=[21]), Reason.UNWRITTEN, request=A, position=20)


@fault(18, "use after free")
def _use_after_free(engine: Engine) -> Trial:
    a, _ = _two_requests(engine)
    engine.guard.free_pages([4])
    return Trial(partial(engine.step, a), Reason.FREED, request=A, page=4)


@fault(19, "one slot for two tokens")
def _collision(engine: Engine) -> Trial:
    a = engine.admit(A, [2], text(1000, 8))
    return Trial(
        partial(engine.step, (a, [1]), (a.sibling(B, [2]), [2])),
        Reason.COLLISION,
        slot=40,
        expected=A,
        found=B,
    )


@fault(19, "one slot for two tokens")
def _page_given_out_twice(engine: Engine) -> Trial:
    a = engine.admit(A, [2], text(1000, 8))
    return Trial(
        partial(engine.step, a, (Request(B, [2]), [1])), Reason.COLLISION, slot=32, expected=A, found=B
    )


@fault(20, "write slot disagrees with the table")
def _wrong_write_slot(engine: Engine) -> Trial:
    a = engine.admit(A, [2], text(1000, 9))
    return Trial(partial(engine.step, (a, [1]), slots=[57]), Reason.MAPPING, request=A, expected=41, found=57)


@fault(21, "heavy sharing")
def _heavy_sharing(engine: Engine) -> Trial:
    a, b = _two_requests(engine)
    crowd = [a.sibling(1000 + index, list(a.pages)) for index in range(200)]
    engine.step(*crowd)
    crowd[177].pages[1] = b.pages[1]
    return Trial(partial(engine.step, *crowd, history=None), Reason.CHAIN, request=1177, position=16)


def _bad_window_map(leads_to: int, reason: Reason, engine: Engine) -> Trial:
    engine.window_map = list(range(PAGES * PAGE_SIZE))
    a, _ = _two_requests(engine)
    engine.window_map[engine.slot(a, 30)] = leads_to
    return Trial(partial(engine.step, a, history=None), reason, request=A, position=30)


for _case in [(8 * PAGE_SIZE + 14, Reason.CHAIN), (0, Reason.RESERVED_PAGE)]:
    fault(22, "window map stale or zeroed", window=4)(partial(_bad_window_map, *_case))


def _wrong_ring_start(length: int, start: int, reason: Reason, engine: Engine) -> Trial:
    a = engine.admit(A, [1], text(1000, length))
    return Trial(
        partial(engine.step, a, ring_starts=[start], history=None), reason, request=A, slot=PAGE_SIZE + start
    )


for _ring in [(2, 2, Reason.UNWRITTEN), (6, 0, Reason.POSITION)]:
    fault(23, "ring read from the wrong start", window=4, ring_size=4)(partial(_wrong_ring_start, *_ring))


@fault(24, "draft positions advanced early")
def _early_positions(engine: Engine) -> Trial:
    a = engine.admit(A, [1], text(1000, 7))
    return Trial(
        partial(engine.step, (a, [1, 2]), positions=[8, 9]), Reason.POSITION, request=A, expected=7, found=8
    )


@fault(25, "wrong token at a chunk edge")
def _chunk_edge(engine: Engine) -> Trial:
    a = engine.admit(A, [1], [10, 11, 12, 99])
    a.tokens[3] = 13
    return Trial(partial(engine.step, (a, text(14, 4))), Reason.TOKEN, position=3, expected=13, found=99)


def _model_writes(value: float, engine: Engine) -> Trial:
    a = engine.admit(A, [1], text(1000, 5))
    batch = engine.batch((a, [1]))
    engine.forward(batch, (a, [1]))
    for name in NAMES[4:]:
        engine.poison(name, 21, value)
    return Trial(
        partial(engine.guard.record, batch), Reason.NON_FINITE, request=A, slot=21, sources=("layer2.k",)
    )


for _dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2):
    fault(26, "the model writes NaN or Inf", dtype=_dtype)(partial(_model_writes, -torch.inf))
for _dtype in (torch.bfloat16, torch.float8_e4m3fn):
    fault(26, "the model writes NaN or Inf", dtype=_dtype)(partial(_model_writes, torch.nan))


def _masked_nan(slot: int, engine: Engine) -> Trial:
    a = engine.admit(A, [1], text(1000, 5))
    engine.poison("layer1.v", slot, torch.nan)
    return Trial(partial(engine.step, (a, [1])), Reason.NON_FINITE, slot=slot, sources=("layer1.v",))


for _slot in (3, 30):
    fault(27, "NaN where masking multiplies it", check_padding=True)(partial(_masked_nan, _slot))


@fault(28, "store skipped or misdirected")
def _skipped_store(engine: Engine) -> Trial:
    engine.admit(A, [1], text(1000, 5))
    engine.guard.free_pages([1])
    return Trial(
        partial(engine.guard.record, engine.batch((Request(B, [1]), [2000]))),
        Reason.STALE_BYTES,
        request=B,
        slot=16,
    )
