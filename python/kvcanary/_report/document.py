"""Incidents as plain data: what `--json` prints, and the text is made from."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import asdict

from kvcanary._report.clues import Clue
from kvcanary._report.fields import Bit
from kvcanary._report.incidents import Incident
from kvcanary._report.log import Detail, Kind
from kvcanary._text import spans

FORMAT_VERSION = 1
_MOST_EXAMPLES = 3
_INCIDENTS_AT_A_TIME = 256


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _known(values: Iterable[Any]) -> list[Any]:
    return sorted(set(values) - {None})


def _evidence(incident: Incident, details: Sequence[Detail], bits: Sequence[Bit]) -> Iterator[str]:
    for bit in bits[:_MOST_EXAMPLES]:
        place = f"bit {bit.bit} of byte {bit.byte} in slot {bit.slot} of {bit.source!r}"
        yield f"{place} went from {1 - bit.now} to {bit.now}"
    for slot in _known(detail.same_as for detail in details)[:_MOST_EXAMPLES]:
        yield f"slot {slot} holds the same bytes"
    if worn := _known(event.page for event in incident.sequels if event.kind.event == "worn_out"):
        yield f"{counted(len(worn), 'block')} went bad three times: {spans(worn[:_MOST_EXAMPLES])}"


def _requests(incident: Incident, named: set[str | None]) -> dict[str, list[str]]:
    """Each under the worst that happened to it."""
    if not incident.sequels:
        return {"healed": [], "failed": [], "logged": _known(named)}
    failed, healed = (
        {event.request for event in incident.sequels if event.kind.event == ending}
        for ending in ("failed", "healed")
    )
    return {
        "healed": _known(healed - failed),
        "failed": _known(failed),
        "logged": _known(named - healed - failed),
    }


@functools.lru_cache(1024)
def _places(kinds: tuple[Kind, ...]) -> dict[str, list[Any]]:
    return {
        "layers": _known(layer for kind in kinds for layer in kind.layers),
        "hosts": _known(kind.host for kind in kinds),
        "gpus": _known(kind.gpu for kind in kinds),
        "ranks": _known(kind.rank for kind in kinds),
        "engines": _known(
            kind.engine and f"{kind.engine} {kind.engine_version or ''}".strip() for kind in kinds
        ),
        "models": _known(kind.model for kind in kinds),
    }


def describe(incident: Incident) -> dict[str, Any]:
    # A page has the same number on each rank of a server.
    pages: defaultdict[Clue, set[tuple[str | None, int]]] = defaultdict(set)
    named: set[str | None] = set()
    details: list[Detail] = []
    for (clue, kind), events in incident.findings.items():
        of_clue = pages[clue]
        for event in events:
            named.add(event.request)
            if event.page is not None:
                of_clue.add((kind.run, event.page))
            if event.detail is not None:
                details.append(event.detail)
    evidence = [
        clue.evidence + (f", in {counted(len(each), 'page')}" if each else "") for clue, each in pages.items()
    ]
    bits, steps = [], [incident.cause.next_step]
    if details or incident.sequels:
        bits = _known(detail.bit for detail in details)
        evidence += _evidence(incident, details, bits)
        keepers = _known(event.kind.keeper for event in incident.sequels)
        steps += [f"Empty {keeper}, which may still hold damage." for keeper in keepers]
    return {
        "cause": incident.cause.name,
        "meaning": incident.cause.meaning,
        "evidence": evidence,
        "next": steps,
        "start": incident.start,
        "end": incident.end,
        "requests": _requests(incident, named),
        "pages": len(set().union(*pages.values())),
        **_places(tuple([kind for _, kind in incident.findings])),
        "bits": list(map(asdict, bits)),
    }


def json_parts(incidents: Sequence[Incident]) -> Iterator[str]:
    """One document, in pieces, so that it is never in memory as a whole."""
    yield f'{{"format_version": {FORMAT_VERSION}, "incidents": ['
    for start in range(0, len(incidents), _INCIDENTS_AT_A_TIME):
        some = list(map(describe, incidents[start : start + _INCIDENTS_AT_A_TIME]))
        yield ", " * bool(start) + json.dumps(some, check_circular=False)[1:-1]
    yield "]}\n"
