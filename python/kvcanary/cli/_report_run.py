"""The terminal side of `kvcanary report`: progress, and from incidents to an exit status."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from kvcanary._report.document import json_parts
from kvcanary._report.incidents import find_incidents
from kvcanary._report.log import read_log, size_of
from kvcanary.cli._report_summary import print_summary
from kvcanary.cli._verdict_output import ERROR, complain, describe, emit


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Events hold no cycles, and looking for some among millions takes much time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _report(files: Sequence[Path], as_json: bool, plot: Path | None) -> int:
    if plot:
        from kvcanary._report.plot import draw
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("reading", total=sum(map(size_of, files)) or None)
        log = read_log(files, lambda done: bar.update(task, completed=done))
        bar.update(task, description="grouping")
        incidents = find_incidents(log.events())
    for warning in log.warnings:
        complain("report", f"warning: {warning}")
    if as_json:
        all(map(emit, json_parts(incidents)))  # until the reader has gone
    else:
        print_summary(incidents, log.lines)
    if plot:
        draw(incidents, plot)
    return int(bool(incidents))


def run_report(files: Sequence[Path], *, as_json: bool, plot: Path | None) -> int:
    try:
        with _no_collections():
            return _report(files, as_json, plot)
    except Exception as error:  # Python's own status for it is 1, which would mean an incident
        complain("report", describe(error))
        return ERROR
