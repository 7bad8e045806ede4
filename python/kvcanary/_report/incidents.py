"""An incident: events of one likely cause, with no long quiet between them."""

from collections import defaultdict
from collections.abc import Sequence

from kvcanary._report.causes import GUARD_OFF, HARDWARE, UNKNOWN, WEIGHTS, Cause
from kvcanary._report.clues import Clue
from kvcanary._report.context import QUIET_SECONDS, device_of, find_clues
from kvcanary._report.log import Event, Kind

_NO_DAMAGE_LINE = Clue(UNKNOWN, "the lines that say why are missing from these files")


class Incident:
    __slots__ = ("cause", "end", "findings", "sequels", "start")

    def __init__(self, cause: Cause, start: float) -> None:
        self.cause, self.start, self.end = cause, start, start
        self.findings: defaultdict[tuple[Clue, Kind], list[Event]] = defaultdict(list)
        self.sequels: list[Event] = []
        """What was done about them."""


def _scope(cause: Cause, kind: Kind) -> object:
    """Software that is at fault is so on every host that runs it."""
    if cause is HARDWARE:
        return device_of(kind)
    return kind.run if cause in (UNKNOWN, GUARD_OFF, WEIGHTS) else (kind.engine, kind.model)


def find_incidents(events: Sequence[Event]) -> list[Incident]:
    """`events` are in the order of time, and so is the result."""
    incidents: list[Incident] = []
    latest: dict[object, Incident] = {}
    by_run: dict[str | None, Incident] = {}
    by_request: defaultdict[str | None, dict[str | None, Incident]] = defaultdict(dict)
    scopes: dict[tuple[Clue, Kind], object] = {}
    for event, clue in zip(events, find_clues(events), strict=True):
        time, kind, request = event.time, event.kind, event.request
        if clue is None:
            # A request that took over bad pages from another may have no finding of its own.
            incident = by_request[kind.run].get(request)
            if request is None or incident is None or time - incident.end > QUIET_SECONDS:
                incident = by_run.get(kind.run)
            if incident is not None and time - incident.end <= QUIET_SECONDS:
                incident.sequels.append(event)
                incident.end = time
                continue
        key = clue or _NO_DAMAGE_LINE, kind
        if (scope := scopes.get(key)) is None:
            scope = scopes[key] = key[0].cause.name, _scope(key[0].cause, kind)
        incident = latest.get(scope)
        if incident is None or time - incident.end > QUIET_SECONDS:
            incident = latest[scope] = Incident(key[0].cause, time)
            incidents.append(incident)
        incident.findings[key].append(event)
        incident.end = time
        if clue is None:
            incident.sequels.append(event)
        if incident.cause is not GUARD_OFF:
            by_run[kind.run] = by_request[kind.run][request] = incident
    return incidents
