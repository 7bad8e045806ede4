"""The table that `kvcanary check` prints."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvcanary._text import printable
from kvcanary.consistency import Gaps, Report, Turn, Verdict

_SHOWN_FINDINGS = 3
_STYLES = {Verdict.CONSISTENT: "green", Verdict.INCONSISTENT: "red", Verdict.INCONCLUSIVE: "yellow"}


def print_summary(report: Report) -> None:
    # Names and messages come from the server, so nothing here is read as markup.
    console = Console(markup=False, emoji=False, highlight=False)

    def line(text: str, style: str | None = None) -> None:
        console.print(printable(text), style=style, soft_wrap=True)

    line("{url}: {dialect}, {model}, page size {page_size}".format(**report.settings))
    line(f"cached counts: {report.settings['rule']}")
    if report.turns:
        console.print(_table(report))
    for note in report.notes:
        line(f"note: {note}")
    # Findings about the whole run have no scenario, and come last.
    for name in (*report.scenarios, None):
        findings = [finding for finding in report.findings if finding.scenario == name]
        for finding in findings[:_SHOWN_FINDINGS]:
            line(f"- {finding}")
        if len(findings) > _SHOWN_FINDINGS:
            line(f"  and {len(findings) - _SHOWN_FINDINGS} more in {name}; --json lists them all")
    compared, hits = Gaps.of(report.turns).tokens, Gaps.of(turn for turn in report.turns if turn.hit).tokens
    summary = f"{report.verdict.value.upper()}: {compared} tokens compared, {hits} of them after a cache hit"
    line(summary, f"bold {_STYLES[report.verdict]}")


def _table(report: Report) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("scenario", no_wrap=True)
    for title in ("hits", "tokens", "mean KL", "bound", "worst gap", "bound"):
        table.add_column(title, justify="right", overflow="fold")
    table.add_column("result", no_wrap=True)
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
        return Text("FAIL", _STYLES[Verdict.INCONSISTENT])
    if verdicts or not all(turn.gaps for turn in turns):
        return Text("incomplete", _STYLES[Verdict.INCONCLUSIVE])
    if name == "cold":
        return Text("floor")
    if not any(turn.hit for turn in turns):
        return Text("no hit", _STYLES[Verdict.INCONCLUSIVE])
    return Text("ok", _STYLES[Verdict.CONSISTENT])
