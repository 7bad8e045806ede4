"""Findings made by hand, as a rank would report them."""

from kvcanary import Reason
from kvcanary.engine import EngineViolation
from kvcanary.engine._groups import Block


def bad_bytes(request_id="a", *, page=3, slot=12, layer=1, step=5, last_good_step=4, rank=0):
    violation = EngineViolation(
        reasons=Reason.BYTES,
        request=0,
        position=slot % 4,
        slot=slot,
        page=page,
        sources=(f"layer{layer}.k",),
        step=step,
        count=1,
        expected=1,
        found=2,
        last_good_step=last_good_step,
        key=slot,
        request_id=request_id,
        layers=(layer,),
        affected=(request_id,),
    )
    return rank, Block(0, page), violation
