"""Faults and healthy traffic in recurrent state."""

from functools import partial

import torch

from kvcanary import Reason
from kvcanary._drill.engine import Engine, Request, text
from kvcanary._drill.faults import A, B, Trial, fault
from kvcanary._drill.healthy import healthy
from kvcanary._drill.hybrid import SHAPES, StatePool


@fault(29, "a new request inherits a state")
def _inherited_state(engine: Engine) -> Trial:
    states = StatePool(engine)
    states.admit(A, 3, text(1000, 9))
    step = partial(states.step, Request(B, [3]), text(2000, 5), read=3)
    return Trial(step, Reason.STALE_BYTES, request=B, slot=3, sources=tuple(SHAPES))


@fault(30, "a checkpoint from the wrong token")
def _late_checkpoint(engine: Engine) -> Trial:
    states = StatePool(engine)
    a = states.admit(A, 1, text(1000, 80), also={70: 5})
    states.guard.checkpoint([5])
    b = states.resume(B, 5, 2, a.tokens[:64])
    return Trial(partial(states.step, b, [7]), Reason.POSITION, request=B, expected=64, found=70)


def _drafts_stay(drafts: list[int], engine: Engine) -> Trial:
    states = StatePool(engine)
    a = states.admit(A, 1, text(1000, 10))
    states.step(a, drafts)
    del a.tokens[11:]
    return Trial(partial(states.step, a, [7]), Reason.POSITION, request=A, expected=11, found=14)


for _drafts in (text(50, 4), [50] * 4):
    fault(31, "rejected drafts stay in the state")(partial(_drafts_stay, _drafts))


def _with_checkpoint(engine: Engine) -> tuple[StatePool, list[int]]:
    states = StatePool(engine)
    a = states.admit(A, 1, text(1000, 64))
    states.guard.checkpoint([1])
    states.copy(1, 5)
    return states, a.tokens


@fault(32, "a checkpoint is damaged or copied in part")
def _partial_copy(engine: Engine) -> Trial:
    states, tokens = _with_checkpoint(engine)
    b = states.resume(B, 5, 2, tokens, share=0.57)
    return Trial(partial(states.step, b, [7]), Reason.BYTES, request=B, slot=2, sources=tuple(SHAPES))


def _rotten_checkpoint(hit: bool, engine: Engine) -> Trial:
    states, tokens = _with_checkpoint(engine)
    states.pool["layer1.ssm"].view(torch.int32)[5, 2, 9, 9] ^= 1
    b = states.resume(B, 5, 2, tokens)
    step = partial(states.step, b, [7]) if hit else partial(states.guard.audit_slots, [5])
    return Trial(step, Reason.BYTES, slot=2 if hit else 5, sources=("layer1.ssm",))


for _hit in (True, False):
    fault(32, "a checkpoint is damaged or copied in part")(partial(_rotten_checkpoint, _hit))


@fault(33, "a live state is overwritten, or slots swap")
def _overwritten(engine: Engine) -> Trial:
    states = StatePool(engine)
    a = states.admit(A, 2, text(1000, 9))
    states.store(2, [0])
    return Trial(partial(states.step, a, [7]), Reason.BYTES, request=A, slot=2, last_good_step=1)


@fault(33, "a live state is overwritten, or slots swap")
def _swapped(engine: Engine) -> Trial:
    states = StatePool(engine)
    a, _ = states.admit(A, 1, [1, 2, 3]), states.admit(B, 2, [2, 1, 3])
    return Trial(partial(states.step, a, [7], read=2), Reason.CHAIN, request=A, slot=2)


@healthy("a state rolled back to the accepted draft")
def _state_rollback(engine: Engine) -> list[Request]:
    states = StatePool(engine)
    a = states.admit(1, 1, text(10, 9))
    states.step(a, text(50, 4), also={1: 6, 2: 7, 3: 8})
    del a.tokens[11:]
    states.copy(7, 1)
    states.step(a, [7])
    return []


@healthy("a checkpoint that is hit twice, and a state slot that is cleared and reused")
def _checkpoint_hits(engine: Engine) -> list[Request]:
    states, tokens = _with_checkpoint(engine)
    states.step(states.resume(2, 5, 2, tokens), [7])
    states.step(Request(3, [3] * 16, list(tokens)), [8], read=5)
    for view in states.pool.values():
        view[1] = 0
    states.step(Request(4, [1]), [9], read=1)
    states.guard.audit_slots([1, 2, 3, 5])
    return []
