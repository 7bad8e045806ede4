"""What the other lines add to a line's clue. Each function changes `clues`, which has one for each event."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import attrgetter

from kvcanary._report.causes import GUARD_OFF, HARDWARE, TRANSPORT, UNKNOWN, WRITE, Cause
from kvcanary._report.clues import (
    BAD_LOGITS,
    NON_FINITE,
    NOT_SEEN,
    ONE_BIT,
    UNEXPLAINED,
    Clue,
    clue_of,
    clue_of_lone_page,
)
from kvcanary._report.log import Event, Kind

QUIET_SECONDS = 600
"""Events further apart than this have nothing to do with each other."""

Clues = list[Clue | None]

_SAME_ADDRESS = Clue(HARDWARE, "the same address has gone bad again")
_SAME_GPU = Clue(HARDWARE, "one row has changed, on a GPU where a bit has flipped too")
_COMPUTED = (NON_FINITE, BAD_LOGITS)
_NOT_AGAIN = Clue(UNKNOWN, "NaN or Inf did not come again when the request was recomputed")
_NEAR_DAMAGE = Clue(UNKNOWN, "NaN or Inf came while other requests had damage")


def device_of(kind: Kind) -> object:
    return kind.gpu or (kind.host, kind.rank)


def find_clues(events: Sequence[Event]) -> Clues:
    by_kind = {kind: clue_of(kind) for kind in {event.kind for event in events}}
    clues = [by_kind[event.kind] for event in events]
    present = set(by_kind.values())
    if UNEXPLAINED in present:
        _blame_repeats(events, clues)
    if any(clue and clue.cause is TRANSPORT for clue in present):
        _doubt_lone_pages(events, clues)
    if any(clue and clue.cause in (TRANSPORT, WRITE) for clue in present):
        _extend_to_the_step(events, clues)
    if not present.isdisjoint(_COMPUTED):
        _trace_non_finite(events, clues)
    return clues


def _blame_repeats(events: Sequence[Event], clues: Clues) -> None:
    flipping = {device_of(event.kind) for event, clue in zip(events, clues, strict=True) if clue is ONE_BIT}
    by_address: defaultdict[object, list[int]] = defaultdict(list)
    for index, event in enumerate(events):
        if clues[index] is UNEXPLAINED and (detail := event.detail) is not None:
            kind = event.kind
            by_address[kind.run, kind.rank, detail.address].append(index)
            if kind.has_one_slot and kind.has_one_source and device_of(kind) in flipping:
                clues[index] = _SAME_GPU
    for indices in by_address.values():
        first, last = events[indices[0]], events[indices[-1]]
        # Damage that stays is told again for each request that reads it. New damage follows a good check.
        if last is not first and last.detail and last.detail.last_good_step >= (first.step or 0):
            for index in indices:
                clues[index] = _SAME_ADDRESS


def _doubt_lone_pages(events: Sequence[Event], clues: Clues) -> None:
    by_kind: defaultdict[Kind, set[int | None]] = defaultdict(set)
    for event, clue in zip(events, clues, strict=True):
        if clue and clue.cause is TRANSPORT and len(seen := by_kind[event.kind]) < 2:
            seen.add(event.page)
    # Kinds that differ only in their rank, or in whether the page was looked at, show one pattern.
    pattern = attrgetter("run", "origin", "layers")
    pages: defaultdict[object, set[int | None]] = defaultdict(set)
    for kind, seen in by_kind.items():
        pages[pattern(kind)] |= seen
    if lone := {kind: clue_of_lone_page(kind) for kind in by_kind if len(pages[pattern(kind)]) == 1}:
        clues[:] = [lone.get(event.kind, clue) for event, clue in zip(events, clues, strict=True)]


def _step_of(event: Event) -> object:
    return event.kind.run, event.step, event.time // QUIET_SECONDS


def _extend_to_the_step(events: Sequence[Event], clues: Clues) -> None:
    """Of a flood, only a few pages are looked at. The rest share their cause, if those agree."""
    undecided = {
        index: _step_of(event)
        for index, (event, clue) in enumerate(zip(events, clues, strict=True))
        if clue
        and clue.cause is UNKNOWN
        and "bytes" in event.kind.reasons
        and (clue is NOT_SEEN or event.kind.origin != "computed")
    }
    if not undecided:
        return
    causes: dict[object, Cause] = {}
    for event, clue in zip(events, clues, strict=True):
        is_decided = clue and clue.cause is not UNKNOWN and "bytes" in event.kind.reasons
        if clue and is_decided and causes.setdefault(step := _step_of(event), clue.cause) is not clue.cause:
            causes[step] = UNKNOWN
    heirs = {cause: Clue(cause, "bytes were found changed in the same step") for cause in (TRANSPORT, WRITE)}
    for index, place in undecided.items():
        clues[index] = heirs.get(causes.get(place, UNKNOWN), clues[index])


def _trace_non_finite(events: Sequence[Event], clues: Clues) -> None:
    """A model that reads damage may compute NaN from it, and the damage may be found later, or never."""
    damage: defaultdict[object, list[int]] = defaultdict(list)
    """By server, and by server and request."""
    endings: Counter[tuple[str, str | None, str | None]] = Counter()
    suspects = {event.request for event, clue in zip(events, clues, strict=True) if clue in _COMPUTED}
    for index, (event, clue) in enumerate(zip(events, clues, strict=True)):
        if clue is not None and clue not in _COMPUTED and clue.cause is not GUARD_OFF:
            damage[event.kind.run].append(index)
            if event.request in suspects:
                damage[event.kind.run, event.request].append(index)
        elif clue is None and event.request in suspects:
            endings[event.kind.event, event.kind.run, event.request] += 1

    def nearest(key: object, index: int) -> Clue | None:
        others = damage.get(key, [])
        place = bisect_left(others, index)
        gaps = {
            other: abs(events[other].time - events[index].time)
            for other in others[max(place - 1, 0) : place + 1]
        }
        return (
            clues[min(gaps, key=gaps.__getitem__)] if gaps and min(gaps.values()) <= QUIET_SECONDS else None
        )

    for index in [index for index, clue in enumerate(clues) if clue in _COMPUTED]:
        run, request = events[index].kind.run, events[index].request
        healed, failed = endings["healed", run, request], endings["failed", run, request]
        if source := nearest((run, request), index):
            clues[index] = Clue(source.cause, "NaN or Inf was computed from that damage")
        elif healed == 1 and not failed:
            clues[index] = _NOT_AGAIN
        elif not healed and nearest(run, index):
            clues[index] = _NEAR_DAMAGE
