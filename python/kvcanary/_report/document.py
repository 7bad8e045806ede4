"""Incidents as plain data: what `--json` prints, and the text is made from."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from kvcanary._report.clues import Clue
from kvcanary._report.incidents import Incident
from kvcanary._report.log import Detail
from kvcanary._text import spans

FORMAT_VERSION = 1
_MOST_EXAMPLES = 3


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _known(values: Iterable[Any]) -> list[Any]:
    return sorted(set(values) - {None})


def _pages(incident: Incident) -> dict[Clue, set[tuple[str | None, int]]]:
    """A page has the same number on each rank of a server."""
    pages: defaultdict[Clue, set[tuple[str | None, int]]] = defaultdict(set)
    for (clue, kind), events in incident.findings.items():
        pages[clue].update((kind.run, event.page) for event in events if event.page is not None)
    return pages


def _details(incident: Incident) -> Iterable[Detail]:
    return (event.detail for events in incident.findings.values() for event in events if event.detail)


def _evidence(
    incident: Incident, pages: dict[Clue, set[tuple[str | None, int]]], bits: Sequence[Any]
) -> list[str]:
    lines = [
        clue.evidence + (f", in {counted(len(each), 'page')}" if each else "") for clue, each in pages.items()
    ]
    lines += [
        f"bit {bit.bit} of byte {bit.byte} in slot {bit.slot} of {bit.source!r} went from {1 - bit.now} to {bit.now}"
        for bit in bits[:_MOST_EXAMPLES]
    ]
    twins = _known(detail.same_as for detail in _details(incident))
    lines += [f"slot {slot} holds the same bytes" for slot in twins[:_MOST_EXAMPLES]]
    if worn := _known(event.page for event in incident.sequels if event.kind.event == "worn_out"):
        lines.append(f"{counted(len(worn), 'block')} went bad three times: {spans(worn[:_MOST_EXAMPLES])}")
    return lines


def _requests(incident: Incident) -> dict[str, list[str]]:
    """Each under the worst that happened to it."""
    endings: defaultdict[str, set[str | None]] = defaultdict(set)
    for event in incident.sequels:
        endings[event.kind.event].add(event.request)
    failed, healed = endings["failed"], endings["healed"]
    named = {event.request for events in incident.findings.values() for event in events}
    return {
        "healed": _known(healed - failed),
        "failed": _known(failed),
        "logged": _known(named - healed - failed),
    }


def describe(incident: Incident) -> dict[str, Any]:
    kinds, pages = [kind for _, kind in incident.findings], _pages(incident)
    bits = _known(detail.bit for detail in _details(incident))
    keepers = _known(event.kind.keeper for event in incident.sequels)
    return {
        "cause": incident.cause.name,
        "meaning": incident.cause.meaning,
        "evidence": _evidence(incident, pages, bits),
        "next": [
            incident.cause.next_step,
            *(f"Empty {keeper}, which may still hold damage." for keeper in keepers),
        ],
        "start": incident.start,
        "end": incident.end,
        "requests": _requests(incident),
        "pages": len(set().union(*pages.values())),
        "layers": _known(layer for kind in kinds for layer in kind.layers),
        "hosts": _known(kind.host for kind in kinds),
        "gpus": _known(kind.gpu for kind in kinds),
        "ranks": _known(kind.rank for kind in kinds),
        "engines": _known(
            kind.engine and f"{kind.engine} {kind.engine_version or ''}".strip() for kind in kinds
        ),
        "models": _known(kind.model for kind in kinds),
        "bits": [bit._asdict() for bit in bits],
    }


def document(incidents: Sequence[Incident]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "incidents": list(map(describe, incidents))}
