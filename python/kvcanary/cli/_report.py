"""`kvcanary report FILE...`: its options. The work is in _report_run, which `--help` does not import."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Logs of any ranks and hosts, plain or .gz; - is standard input.",
            readable=False,
        ),
    ],
    json: Annotated[bool, typer.Option("--json", help="Print the whole report as JSON.")] = False,
    plot: Annotated[
        Path | None, typer.Option(help="Draw when and where the damage was.", metavar="FILE.png")
    ] = None,
) -> None:
    """Group the lines of KVCANARY_LOG into incidents, each with its likely cause and the next step.

    Exit status: 0 no incident, 1 any, 2 a file that cannot be read.
    """
    from kvcanary.cli._report_run import run_report

    raise typer.Exit(run_report(files, as_json=json, plot=plot))
