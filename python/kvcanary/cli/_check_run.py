"""The terminal side of `kvcanary check`: consent, progress, and from an outcome to an exit status."""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kvcanary._text import printable
from kvcanary.consistency import Interrupted, Report, ServerError, Verdict
from kvcanary.consistency._http import base_url

from ._check_summary import print_summary

_ERROR = 2
_STATUS = {Verdict.CONSISTENT: 0, Verdict.INCONSISTENT: 1, Verdict.INCONCLUSIVE: 3}
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def ask_to_flush(url: str) -> bool:
    warning = f"The check empties the cache of {base_url(url)} many times, which slows a server in use."
    if not (sys.stdin and sys.stdin.isatty()):
        raise ValueError(f"{warning} Pass --flush to agree.")
    print(f"{warning} Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ValueError("not agreed; nothing was sent")
    return True


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    console = Console(stderr=True)
    columns = (TextColumn("{task.description:<11}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)
        yield lambda name, done, total: bar.update(task, description=name, completed=done, total=total)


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
            _complain(str(error))
        if report is None:
            return _ERROR
        if as_json:
            print(report.to_json(), flush=True)
        else:
            print_summary(report)
        if plot:
            report.plot(plot)
    except KeyboardInterrupt:
        _complain("interrupted")
        return _STATUS[Verdict.INCONCLUSIVE if report is None else report.verdict]
    except (ValueError, ImportError, OSError) as error:
        _complain(str(error))
        failed = True
    except Exception as error:
        # Python's own status for an uncaught exception is 1, which would accuse the server.
        _complain(f"internal error: {type(error).__name__}: {error}")
        failed = True
    # An inconsistency stands, whatever went wrong after it was measured.
    if report is None or (failed and report.verdict is not Verdict.INCONSISTENT):
        return _ERROR
    return _STATUS[report.verdict]


def _require_plottable(path: Path) -> None:
    """Fail now, rather than after minutes of measuring."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot: expected a name that ends in {', '.join(_PLOT_SUFFIXES)}, got {path}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(
            f"--plot: cannot write {path}: expected a file in a folder that exists and is writable"
        )
    importlib.import_module("kvcanary.consistency._plot")


def _complain(message: str) -> None:
    print(f"kvcanary check: {printable(message)}", file=sys.stderr)
