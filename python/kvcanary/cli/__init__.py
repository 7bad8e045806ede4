"""The `kvcanary` command."""

import typer

from kvcanary.cli._check import check
from kvcanary.cli._demo import demo
from kvcanary.cli._drill import drill
from kvcanary.cli._info import info
from kvcanary.cli._probe import probe
from kvcanary.cli._report import report
from kvcanary.cli._run import run

__all__ = ["main"]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _root() -> None:
    """Catch a corrupt KV cache in an LLM serving engine."""


# Options after the command's name are its own, even with no `--`.
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(report)
app.command()(drill)
app.command()(probe)
app.command()(check)
app.command()(demo)
app.command()(info)


def main() -> None:
    app(prog_name="kvcanary")
