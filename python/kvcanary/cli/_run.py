"""`kvcanary run`: checks the settings, and prepares the command's environment."""

import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from kvcanary._text import printable
from kvcanary.engine._events import Events
from kvcanary.engine._settings import MODES, read_settings


def _give_up(message: str) -> NoReturn:
    print(f"kvcanary run: {printable(message)}", file=sys.stderr)
    raise typer.Exit(2)


def run(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND...", show_default=False)] = None,
    mode: Annotated[str, typer.Option(metavar="|".join(MODES), help="What to do about damage.")] = "heal",
) -> None:
    """Run a server, such as `vllm serve` or `transformers serve --continuous-batching`, with its KV cache guarded.

    KVCANARY_SCRUB_PERIOD and KVCANARY_LOG apply. It exits as the command does.
    """
    if mode not in MODES:
        _give_up(f"--mode: expected {', '.join(MODES[:-1])} or {MODES[-1]}, got {mode!r}")
    if not command:
        _give_up("expected a command, as in: kvcanary run -- transformers serve MODEL --continuous-batching")
    environment = {**os.environ, "KVCANARY": mode}
    try:
        # The engine would refuse these too, but only once it has loaded its model.
        if (settings := read_settings(environment)) and settings.log_path:
            Events("", settings.log_path)
            environment["KVCANARY_LOG"] = settings.log_path  # the command may change its directory
    except (OSError, ValueError) as error:
        _give_up(str(error))
    here = Path(__file__).parent
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(here / "_startup"), os.environ.get("PYTHONPATH")])
    )
    # A fresh interpreter waits for the command: this one has torch's memory, and threads that would take signals.
    os.execve(sys.executable, [sys.executable, "-I", "-S", str(here / "_watch.py"), *command], environment)
