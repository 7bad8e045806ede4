"""The rounds of `kvcanary probe`, and from them to an exit status."""

import contextlib
import random
import signal
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from time import monotonic, sleep

from kvcanary.consistency import ServerError, Verdict, read_prompts
from kvcanary.consistency._first_token import FirstToken, Prompt
from kvcanary.consistency._http import Http
from kvcanary.consistency._probe import probe_prompt
from kvcanary.consistency._probe_report import Round
from kvcanary.consistency._probe_verdict import Tolerance
from kvcanary.consistency._prompts import read_whole_prompt

from ._probe_summary import print_line, print_table
from ._verdict_output import ERROR, STATUS, complain, emit, progress_bar

_LONGEST_INTERVAL = 1_000_000


def gather_prompts(listed: Path | None, whole: Sequence[Path]) -> list[Prompt]:
    return [*(read_prompts(listed) if listed else ()), *map(read_whole_prompt, whole)]


@dataclass
class Prober:
    http: Http
    model: str | None
    route: str | None
    prompts: Sequence[Prompt]
    """Empty for the built-in prompt."""
    tolerance: Tolerance

    def run(self) -> tuple[Round, bool]:
        """One round, as far as it got, and whether it was interrupted."""
        settings = {
            "url": self.http.url,
            "model": None,
            "built_in": not self.prompts,
            **asdict(self.tolerance),
        }
        result = Round(settings, len(self.prompts) or 1)
        try:
            # Looked up for each round: the server may have come back with another model.
            server = FirstToken(self.http, self.model, self.route)
            settings["model"] = server.model
            with progress_bar() as progress:
                for number, prompt in enumerate(self.prompts or [None], 1):
                    progress("prompts", number - 1, result.prompts)
                    with _naming(number):
                        if isinstance(prompt, tuple):
                            server.require_sendable(prompt)
                        result.outcomes.append(probe_prompt(server, prompt, self.tolerance, random.Random()))
        except (ServerError, ValueError) as error:
            result.error = str(error)
        except KeyboardInterrupt:
            return result, True
        return result, False


@contextlib.contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except (ServerError, ValueError) as error:
        raise ServerError(f"prompt {number}: {error}") from None


def watch(prober: Prober, every: float | None, metrics: str | None, *, as_json: bool) -> int:
    """Probe once, or every so many seconds, and give the exit status."""
    if every is None:
        if metrics is not None:
            raise ValueError("--metrics: needs --every, or the probe would end before anyone could read them")
        result, interrupted = prober.run()
        if result.error or interrupted:
            complain("probe", result.error or "interrupted")
        if as_json:
            emit(result.to_json() + "\n")
        elif result.outcomes:
            print_table(result)
        return _status(result)
    if not 0 < every <= _LONGEST_INTERVAL:
        raise ValueError(
            f"--every: expected more than 0 and at most {_LONGEST_INTERVAL} seconds, got {every:g}"
        )
    return _repeat(prober, every, metrics, as_json=as_json)


def _repeat(prober: Prober, every: float, metrics: str | None, *, as_json: bool) -> int:
    """The status is 1 if any round was inconsistent, and otherwise that of the last whole round."""
    status, found = STATUS[Verdict.INCONCLUSIVE], False
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        # A service manager stops us with SIGTERM.
        stack.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        record = None
        if metrics is not None:
            from ._probe_metrics import serve

            record = serve(metrics)
        while True:
            due = monotonic() + every
            result, interrupted = prober.run()
            found |= result.verdict is Verdict.INCONSISTENT
            if interrupted and result.verdict is not Verdict.INCONSISTENT:
                break
            status = _status(result)
            if record:
                record(result)
            has_reader = emit(result.to_json() + "\n") if as_json else print_line(result)
            if interrupted or not has_reader:
                break
            sleep(max(due - monotonic(), 0))
    return STATUS[Verdict.INCONSISTENT] if found else status


def _status(result: Round) -> int:
    return ERROR if result.failed else STATUS[result.verdict]
