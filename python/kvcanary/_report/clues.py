"""What one line says of its cause, taken alone."""

from typing import NamedTuple

from kvcanary._report.causes import (
    GUARD_OFF,
    HARDWARE,
    MODEL,
    TABLES,
    TRANSPORT,
    UNKNOWN,
    WEIGHTS,
    WRITE,
    Cause,
)
from kvcanary._report.log import Kind

_OF_BYTES = {"bytes", "non_finite", "stale_bytes"}
_MISDIRECTED = {"mapping", "collision"}
_ARRIVALS = {
    "copied": "a copy on the device",
    "offloaded": "a return from the host",
    "transferred": "a transfer from outside",
}


class Clue(NamedTuple):
    cause: Cause
    evidence: str


ONE_BIT = Clue(HARDWARE, "one bit has flipped")
NON_FINITE = Clue(MODEL, "the model has computed NaN or Inf")
BAD_LOGITS = Clue(MODEL, "the logits held NaN or Inf, and no damage was found in the cache")
UNEXPLAINED = Clue(UNKNOWN, "bytes have changed, to no pattern that is known")
NOT_SEEN = Clue(UNKNOWN, "bytes have changed, and the log does not say to what")


def clue_of(kind: Kind) -> Clue | None:
    """None for an event that only follows from another."""
    if kind.event == "switched_off":
        return Clue(GUARD_OFF, f"the guard has switched itself off: {kind.cause}")
    if kind.event == "weights_damaged":
        return Clue(WEIGHTS, "sealed tensors have changed")
    if kind.event != "damage":
        return None
    if kind.part == "logits":
        return BAD_LOGITS
    reasons = set(kind.reasons)
    if records := sorted(reasons - _OF_BYTES):
        if "bytes" in reasons and not reasons & _MISDIRECTED:
            return Clue(UNKNOWN, f"both bytes and records are wrong ({', '.join(records)})")
        return Clue(TABLES, f"the tables disagree with the records ({', '.join(records)})")
    if "bytes" in reasons and kind.part == "state":
        return _of_changed_state(kind)
    if "bytes" in reasons:
        return _of_changed_bytes(kind)
    if "stale_bytes" in reasons:
        return Clue(WRITE, "a slot got a new token and kept its old bytes")
    if kind.origin in _ARRIVALS:
        return Clue(UNKNOWN, "NaN or Inf came from outside, made by the sender or on the way")
    return (
        NON_FINITE if kind.has_request else Clue(UNKNOWN, "NaN or Inf lies where no request has computed it")
    )


def _of_changed_state(kind: Kind) -> Clue:
    if 1 < len(kind.layers) == kind.group_layers:
        return Clue(WRITE, "a recurrent state has changed in every layer of its block")
    return Clue(UNKNOWN, "a recurrent state has changed")


def _of_changed_bytes(kind: Kind) -> Clue:
    if kind.content == "one_bit":
        return ONE_BIT
    in_every_layer = kind.reasons == ("bytes",) and len(kind.layers) == kind.group_layers
    if arrival := _ARRIVALS.get(kind.origin or ""):
        return _after_arrival(kind, arrival, in_every_layer)
    if kind.content == "zeros":
        return Clue(WRITE, "whole rows hold zeros")
    if kind.content == "another_slot":
        return Clue(WRITE, "the bytes are another slot's")
    # Only code that goes by slot or page reaches the same one in every layer.
    if in_every_layer and len(kind.layers) > 1 and kind.origin == "computed":
        return Clue(WRITE, "the same slots have changed in every layer")
    return UNEXPLAINED if kind.content == "other" else NOT_SEEN


def _after_arrival(kind: Kind, arrival: str, in_every_layer: bool) -> Clue:
    if in_every_layer and kind.content == "zeros":
        return Clue(WRITE, f"every layer holds zeros right after {arrival}")
    if in_every_layer and kind.content == "another_slot":
        return Clue(WRITE, f"the bytes are another slot's right after {arrival}")
    # The bytes are not checked as they leave, so a page may have been bad by then.
    if kind.has_one_slot:
        return Clue(UNKNOWN, f"one slot differs right after {arrival}")
    # Pages from outside are recorded as they land, so neither an earlier write nor a skipped copy would show.
    if in_every_layer and kind.origin != "transferred":
        candidates = "a wrong layout, a skipped copy, or a write before the page left"
        return Clue(UNKNOWN, f"every layer differs right after {arrival} ({candidates})")
    return Clue(
        TRANSPORT,
        f"{'every layer differs' if in_every_layer else 'the same layers differ'} right after {arrival}",
    )


def clue_of_lone_page(kind: Kind) -> Clue:
    """In place of TRANSPORT: a transport that is at fault spoils other pages in the same way."""
    arrival = _ARRIVALS[kind.origin or ""]
    return Clue(
        UNKNOWN, f"a page differs like no other right after {arrival} (the transport, or a stray write)"
    )
