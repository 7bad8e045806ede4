"""The table that `kvcanary check` prints."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from kvcanary._text import printable
from kvcanary.consistency import Gaps, Report, Turn, Verdict
from kvcanary.consistency._report import TESTED

from ._verdict_output import STYLES, last_line, new_table, show

_SHOWN_FINDINGS = 3


def print_summary(report: Report) -> None:
    show(*_parts(report))


def _parts(report: Report) -> Iterator[RenderableType]:
    yield "{url}: {dialect}, {model}, page size {page_size}".format(**report.settings)
    yield f"cached counts: {report.settings['rule']}"
    yield f"tested: {TESTED}"
    if report.turns:
        yield _table(report)
    yield from (f"note: {note}" for note in report.notes)
    # Findings about the whole run have no scenario, and come last.
    for name in (*report.scenarios, None):
        findings = [finding for finding in report.findings if finding.scenario == name]
        yield from (f"- {finding}" for finding in findings[:_SHOWN_FINDINGS])
        if len(findings) > _SHOWN_FINDINGS:
            yield f"  and {len(findings) - _SHOWN_FINDINGS} more in {name}; --json lists them all"
    compared, hits = Gaps.of(report.turns).tokens, Gaps.of(turn for turn in report.turns if turn.hit).tokens
    yield last_line(report.verdict, f"{compared} tokens compared, {hits} of them after a cache hit")


def _table(report: Report) -> Table:
    table = new_table("scenario", "hits", "tokens", "mean KL", "bound", "worst gap", "bound")
    for name, turns in report.scenarios.items():
        gaps, bound = Gaps.of(turns), report.bounds[name]
        figures = [f"{gaps.kl:.1e}", f"{bound.kl:.1e}", f"{gaps.worst:.3g}", f"{bound.worst:.3g}"]
        hits = f"{sum(turn.hit for turn in turns)}/{len(turns)}"
        shown = figures if gaps.tokens else ["-"] * len(figures)
        table.add_row(printable(name), hits, str(gaps.tokens), *shown, _result(report, name, turns))
    return table


def _result(report: Report, name: str, turns: Sequence[Turn]) -> Text:
    verdicts = {finding.verdict for finding in report.findings if finding.scenario == name}
    if Verdict.INCONSISTENT in verdicts:
        return Text("FAIL", STYLES[Verdict.INCONSISTENT])
    if verdicts or not all(turn.gaps for turn in turns):
        return Text("incomplete", STYLES[Verdict.INCONCLUSIVE])
    if name == "cold":
        return Text("floor")
    if not any(turn.hit for turn in turns):
        return Text("no hit", STYLES[Verdict.INCONCLUSIVE])
    return Text("ok", STYLES[Verdict.CONSISTENT])
