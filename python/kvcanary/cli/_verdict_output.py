"""What `check` and `probe` share on the terminal: exit statuses, progress, and output that nobody may be reading."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from kvcanary._text import printable
from kvcanary.consistency import ServerError, Verdict

ERROR = 2
STATUS = {Verdict.CONSISTENT: 0, Verdict.INCONSISTENT: 1, Verdict.INCONCLUSIVE: 3}
STYLES = {Verdict.CONSISTENT: "green", Verdict.INCONSISTENT: "red", Verdict.INCONCLUSIVE: "yellow"}


def emit(text: str, stream: TextIO | None = None) -> bool:
    """Write to standard output, or to `stream`. False if its reader has gone, as `head` does.

    Left to rich or typer, a broken pipe ends in status 1, which would accuse the server.
    """
    stream = stream or sys.stdout
    try:
        print(text, end="", file=stream, flush=True)
    except BrokenPipeError:
        # Python flushes once more as it exits, and a failure then would change the status.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        return False
    return True


def show(*parts: RenderableType) -> bool:
    """As `emit`, for lines and tables. Names and messages come from the server, so none is read as markup."""
    console = Console(markup=False, emoji=False, highlight=False)
    with console.capture() as captured:
        for part in parts:
            console.print(
                printable(part) if isinstance(part, str) else part, soft_wrap=not isinstance(part, Table)
            )
    return emit(captured.get())


def new_table(first: str, *figures: str) -> Table:
    """A column of names, columns of figures, and the result."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(first, no_wrap=True)
    for title in figures:
        table.add_column(title, justify="right", overflow="fold")
    table.add_column("result", no_wrap=True)
    return table


def last_line(verdict: Verdict, summary: str) -> Text:
    return Text(f"{verdict.value.upper()}: {summary}", f"bold {STYLES[verdict]}")


def complain(command: str, message: str) -> None:
    emit(f"kvcanary {command}: {printable(message)}\n", sys.stderr)


def describe(error: Exception) -> str:
    """For any exception: Python's own status for an uncaught one is 1, which would accuse the server."""
    if isinstance(error, ServerError | ValueError | ImportError | OSError):
        return str(error)
    return f"internal error: {type(error).__name__}: {error}"


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    console = Console(stderr=True)
    columns = (TextColumn("{task.description:<11}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)
        yield lambda name, done, total: bar.update(task, description=name, completed=done, total=total)
