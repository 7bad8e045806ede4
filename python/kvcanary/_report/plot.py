"""A picture of the incidents: when and on which device, and where in the cache."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

try:
    from matplotlib.axes import Axes
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("a plot needs matplotlib: install kvcanary with its `plot` extra") from error

from kvcanary._report.causes import CAUSES, Cause
from kvcanary._report.document import counted
from kvcanary._report.incidents import Incident
from kvcanary._report.log import Event, Kind
from kvcanary._text import printable

_COLOURS = ("#d55e00", "#0072b2", "#e69f00", "#cc79a7", "#009e73", "#56b4e9", "#000000", "#999999")
_STYLES = dict(zip(CAUSES, zip(_COLOURS, "Xs^DvP*o", strict=True), strict=True))
_CELLS = 400  # along an axis. Marks that are closer would only hide each other
_MOST_ROWS = 20
_DAY = 86400

Findings = dict[Cause, list[tuple[Kind, list[Event]]]]


def _device(kind: Kind) -> str:
    rank = None if kind.rank is None else f"rank {kind.rank}"
    parts = (kind.host and kind.host[:28], rank, kind.gpu and kind.gpu[:12])
    return printable(", ".join(filter(None, parts))) or "server"


def _draw_times(axes: Axes, findings: Findings, start: float, end: float) -> None:
    names = sorted({_device(kind) for groups in findings.values() for kind, _ in groups})
    rows = {name: min(row, _MOST_ROWS - 1) for row, name in enumerate(names)}
    if len(names) > _MOST_ROWS:
        names[_MOST_ROWS - 1 :] = [f"{len(names) - _MOST_ROWS + 1} others"]
    origin = date2num(datetime.fromtimestamp(start, timezone.utc))  # type: ignore[no-untyped-call]
    cell, margin = (end - start) / _CELLS or 1, max((end - start) / 30, 2) / _DAY
    for number, (cause, groups) in enumerate(findings.items()):
        marks: set[tuple[float, int]] = set()
        for kind, events in groups:
            row = rows[_device(kind)]
            marks.update((moment, row) for moment in {(event.time - start) // cell for event in events})
        shift, (colour, marker) = (number - (len(findings) - 1) / 2) * 0.1, _STYLES[cause]
        xs, ys = [origin + moment * cell / _DAY for moment, _ in marks], [row + shift for _, row in marks]
        axes.scatter(xs, ys, 40, colour, marker=marker, label=cause.name, linewidths=0, zorder=-number)
    axes.set_yticks(range(len(names)), names, fontsize=8, parse_math=False)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_xlim(origin - margin, origin + (end - start) / _DAY + margin)
    axes.xaxis.set_major_locator(locator := AutoDateLocator(tz=timezone.utc))  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, tz=timezone.utc))  # type: ignore[no-untyped-call]
    axes.set_xlabel("time (UTC)")


def _draw_places(axes: Axes, findings: Findings) -> None:
    pages = (event.page or 0 for groups in findings.values() for _, events in groups for event in events)
    cell = max(pages) // _CELLS + 1
    for cause, groups in reversed(findings.items()):
        marks: set[tuple[int, int]] = set()
        for kind, events in groups:
            columns = {event.page // cell * cell for event in events if event.page is not None}
            marks.update((column, layer) for column in columns for layer in kind.layers)
        colour, marker = _STYLES[cause]
        size = 40 if len(marks) < 100 else 10
        axes.scatter([x for x, _ in marks], [y for _, y in marks], size, colour, marker=marker, linewidths=0)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="page", ylabel="layer")


def draw(incidents: Sequence[Incident], path: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle(f"kvcanary: {counted(len(incidents), 'incident')}")
    if incidents:
        findings: Findings = defaultdict(list)
        for incident in sorted(incidents, key=lambda each: CAUSES.index(each.cause)):
            findings[incident.cause] += [(kind, events) for (_, kind), events in incident.findings.items()]
        times, places = figure.subplots(2)
        _draw_times(times, findings, incidents[0].start, max(incident.end for incident in incidents))
        _draw_places(places, findings)
        figure.legend(loc="outside lower center", ncols=len(findings), frameon=False)
        for axes in (times, places):
            axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
