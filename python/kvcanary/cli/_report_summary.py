"""Incidents as text for the person on call."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import Any

from rich.text import Text

from kvcanary._report.document import counted, describe
from kvcanary._report.incidents import Incident
from kvcanary._text import printable, spans
from kvcanary.cli._verdict_output import show

_MOST_INCIDENTS = 20
_MOST_NAMES = 4
_ENDINGS = {"healed": "healed", "failed": "failed", "logged": "only logged"}


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _when(incident: dict[str, Any]) -> str:
    start, end = (datetime.fromtimestamp(int(incident[key]), timezone.utc) for key in ("start", "end"))
    until = f" to {end:%H:%M:%S}" if end.date() == start.date() else f" to {end:%Y-%m-%d %H:%M:%S}"
    return f"{start:%Y-%m-%d %H:%M:%S}{until if end > start else ''} UTC"


def _rows(incident: dict[str, Any]) -> Iterator[tuple[str, Sequence[str]]]:
    ranks, layers, requests = incident["ranks"], incident["layers"], incident["requests"]
    where = [_some(incident[key]) for key in ("engines", "models", "hosts", "gpus") if incident[key]]
    where += [f"{'rank' if len(ranks) == 1 else 'ranks'} {spans(ranks)}"] if ranks else []
    reach = [counted(sum(map(len, requests.values())), "request"), counted(incident["pages"], "page")]
    reach += [f"{'layer' if len(layers) == 1 else 'layers'} {spans(layers)}"] if layers else []
    yield "when", [_when(incident)]
    yield "where", ["; ".join(where)] if where else []
    yield "reach", [", ".join(reach)]
    for ending, label in _ENDINGS.items():
        yield label, [_some(list(map(repr, requests[ending])))] if requests[ending] else []
    yield "evidence", incident["evidence"]
    yield "next", incident["next"]


def _paragraph(number: int, incident: dict[str, Any]) -> Iterator[str | Text]:
    yield Text(f"Incident {number}, {incident['cause']}: {incident['meaning']}", "bold red")
    width = max(min(shutil.get_terminal_size((110, 0)).columns, 110) - 15, 30)
    for label, items in _rows(incident):
        wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
        lines = [line for item in items for line in wrapper.wrap(printable(item))]
        yield from (f"  {'' if index else label:<12} {line}" for index, line in enumerate(lines))
    yield ""


def print_summary(incidents: Sequence[Incident], lines: int) -> None:
    read = counted(lines, "line")
    if not incidents:
        show(Text(f"No incident in {read}.", "bold green"))
        return
    hidden = max(len(incidents) - _MOST_INCIDENTS, 0)
    shown = list(enumerate(map(describe, incidents[hidden:]), hidden + 1))
    causes = Counter(incident.cause.name for incident in incidents).most_common()
    total = f"{counted(len(incidents), 'incident')} in {read}: {', '.join(f'{n:,} {name}' for name, n in causes)}."
    if hidden:
        total += f" These are the last {len(shown)}; --json has all."
    show(*(part for number, incident in shown for part in _paragraph(number, incident)), Text(total, "bold"))
