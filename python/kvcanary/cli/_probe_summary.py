"""What `kvcanary probe` prints for a round."""

from collections.abc import Iterator
from datetime import datetime, timezone

from rich.text import Text

from kvcanary.consistency import Verdict
from kvcanary.consistency._probe_report import Round

from ._verdict_output import STYLES, last_line, new_table, show

_RESULTS = {Verdict.CONSISTENT: "ok", Verdict.INCONSISTENT: "FAIL"}
_SHOWN_FINDINGS = 10


def print_table(result: Round) -> None:
    table = new_table("prompt", "route", "cached", "gap", "floor", "bound")
    for number, outcome in enumerate(result.outcomes, 1):
        counts = (outcome.cached_tokens, outcome.prompt_tokens)
        figures = (outcome.gap, outcome.floor, outcome.bound)
        table.add_row(
            str(number),
            outcome.route,
            "/".join("-" if count is None else str(count) for count in counts),
            *("-" if figure is None else f"{figure:.3f}" for figure in figures),
            Text(_RESULTS.get(outcome.verdict, str(outcome.test)), STYLES[outcome.verdict]),
        )
    title = "{url}: {model}".format(**result.settings)
    show(title, table, *_findings(result), last_line(result.verdict, _summary(result)))


def print_line(result: Round) -> bool:
    """For a log. False if nobody reads it any more."""
    when = datetime.fromtimestamp(result.started, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    if result.failed:
        return show(f"{when} ERROR: {result.error}")
    return show(Text(f"{when} ") + last_line(result.verdict, _summary(result)), *_findings(result))


def _findings(result: Round) -> Iterator[str]:
    failing = [(number, each) for number, each in enumerate(result.outcomes, 1) if each.message]
    failing.sort(key=lambda pair: pair[1].verdict is not Verdict.INCONSISTENT)
    yield from (f"- prompt {number}: {outcome.message}" for number, outcome in failing[:_SHOWN_FINDINGS])
    if len(failing) > _SHOWN_FINDINGS:
        yield f"  and {len(failing) - _SHOWN_FINDINGS} more; --json lists them all"


def _summary(result: Round) -> str:
    if result.settings["built_in"]:
        return "only the probe's own prompt was tried; --prompts tries the pages that traffic reads"
    verdicts = [outcome.verdict for outcome in result.outcomes]
    passed, failed = verdicts.count(Verdict.CONSISTENT), verdicts.count(Verdict.INCONSISTENT)
    return f"prompts: {passed} passed, {failed} failed, {result.prompts - passed - failed} undecided"
