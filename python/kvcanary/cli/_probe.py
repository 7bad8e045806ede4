"""`kvcanary probe URL`: its options. The work is in _probe_run, which `--help` does not import."""

import contextlib
import enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option


class Route(str, enum.Enum):
    AUTO = "auto"
    CHAT = "chat"
    COMPLETIONS = "completions"


def probe(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, as http://HOST:PORT.")],
    prompts: Annotated[
        Path | None,
        Option(
            help="The prompts that traffic shares: JSON Lines (text or input_ids), or one a line.",
            metavar="FILE",
        ),
    ] = None,
    prompt_file: Annotated[
        list[Path] | None,
        Option(help="A file that is one prompt, however many lines. Repeatable.", metavar="FILE"),
    ] = None,
    route: Annotated[
        Route, Option(help="As traffic sends them. On the chat route, a prompt is the system message.")
    ] = Route.AUTO,
    model: Annotated[str | None, Option(help="The model or adapter; by default the first listed.")] = None,
    every: Annotated[float | None, Option(help="Repeat until stopped.", metavar="SECONDS")] = None,
    metrics: Annotated[
        str | None, Option(help="With --every: serve Prometheus metrics here.", metavar="[HOST:]PORT")
    ] = None,
    noise_factor: Annotated[float, Option(help="How many times the noise floor passes.")] = 4.0,
    min_gap: Annotated[float, Option(help="A gap of this many nats passes, however low the floor.")] = 0.3,
    timeout: Annotated[float, Option(help="Seconds for one attempt at a request.")] = 120.0,
    retries: Annotated[int, Option(help="Further attempts after a time-out or a 5xx.", min=0)] = 2,
    json: Annotated[
        bool, Option("--json", help="Print one line of JSON a round instead of the table.")
    ] = False,
) -> None:
    """Look for a poisoned prefix in a server that is taking traffic. It flushes nothing.

    Exit status: 0 consistent, 1 inconsistent, 2 error, 3 inconclusive.
    An API key is read from KVCANARY_API_KEY.
    """
    from kvcanary.consistency._http import Http
    from kvcanary.consistency._probe_verdict import Tolerance

    from ._probe_run import Prober, gather_prompts, watch
    from ._verdict_output import ERROR, complain, describe

    try:
        tolerance = Tolerance(noise_factor=noise_factor, min_gap=min_gap)
        given = gather_prompts(prompts, prompt_file or [])
        with contextlib.closing(Http(url, None, timeout, retries)) as http:
            prober = Prober(http, model, None if route is Route.AUTO else route.value, given, tolerance)
            status = watch(prober, every, metrics, as_json=json)
    except Exception as error:
        complain("probe", describe(error))
        status = ERROR
    raise typer.Exit(status)
