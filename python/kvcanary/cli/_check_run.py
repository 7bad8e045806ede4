"""The terminal side of `kvcanary check`: consent, and from an outcome to an exit status."""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvcanary.consistency import Interrupted, Report, Server, ServerError, Verdict, connect
from kvcanary.consistency._errors import FlushNotAgreed
from kvcanary.consistency._http import base_url

from ._check_summary import print_summary
from ._verdict_output import ERROR, STATUS, complain, describe, emit

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def connect_with_consent(url: str, *, flush: bool, **settings: Any) -> Server:
    try:
        return connect(url, flush=flush, **settings)
    except FlushNotAgreed:
        return connect(url, flush=ask_to_flush(url), **settings)


def ask_to_flush(url: str) -> bool:
    warning = (
        f"The check empties the cache of {base_url(url)} many times, which slows a server in use and erases "
        "any damage that is in it now; `kvcanary probe` does neither."
    )
    if not (sys.stdin and sys.stdin.isatty()):
        raise ValueError(f"{warning} Pass --flush to agree.")
    print(f"{warning} Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ValueError("not agreed; nothing was flushed")
    return True


def conclude(measure: Callable[[], Report], *, as_json: bool, plot: Path | None) -> int:
    """Run `measure`, show whatever it found, and give the exit status."""
    report, failed = None, False
    try:
        try:
            if plot:
                _require_plottable(plot)
            report = measure()
        except Interrupted as interruption:
            report = interruption.report
        except ServerError as error:
            report, failed = error.report if error.report is not None and error.report.turns else None, True
            complain("check", str(error))
        if report is None:
            return ERROR
        if as_json:
            emit(report.to_json() + "\n")
        else:
            print_summary(report)
        if plot:
            report.plot(plot)
    except KeyboardInterrupt:
        complain("check", "interrupted")
        return STATUS[Verdict.INCONCLUSIVE if report is None else report.verdict]
    except Exception as error:
        complain("check", describe(error))
        failed = True
    # An inconsistency stands, whatever went wrong after it was measured.
    if report is None or (failed and report.verdict is not Verdict.INCONSISTENT):
        return ERROR
    return STATUS[report.verdict]


def _require_plottable(path: Path) -> None:
    """Fail now, rather than after minutes of measuring."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot: expected a name that ends in {', '.join(_PLOT_SUFFIXES)}, got {path}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(
            f"--plot: cannot write {path}: expected a file in a folder that exists and is writable"
        )
    importlib.import_module("kvcanary.consistency._plot")
