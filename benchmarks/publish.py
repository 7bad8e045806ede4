"""Puts results into the manual: `python -m benchmarks.publish RESULTS.json...`.

Each suite replaces the table under its `<!-- suite: NAME -->` line in docs/benchmarks.md. With both `canary` and
`step`, the README's chart is drawn again.
"""

import json
import re
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import Row, table

DOCS = Path(__file__).resolve().parent.parent / "docs"
BLUE = "#2a6fb0"


def _with_table(page: str, suite: str, rows: list[Row]) -> str:
    marker = f"<!-- suite: {suite} -->\n"
    updated, count = re.subn(
        re.escape(marker) + r"\n*(\|.*\n)*\n*", lambda _: f"{marker}\n{table(rows)}\n\n", page
    )
    if count != 1:
        sys.exit(f"docs/benchmarks.md needs one line {marker.strip()}")
    return updated


def _bars(axes: Axes, title: str, values: dict[str, float], label: str) -> None:
    bars = axes.barh(list(values), list(values.values()), color=BLUE, height=0.62)
    axes.bar_label(bars, fmt=label, padding=3)
    axes.invert_yaxis()
    axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def _draw(canary: list[Row], step: list[Row]) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    speed, cost = figure.subplots(1, 2, width_ratios=[4, 3])
    ratios = {row.case.partition(":")[0]: row.ratio for row in canary if row.bytes_moved}
    _bars(speed, "Times as fast as SGLang's canary", ratios, "{:.3g}x")
    speed.set(xscale="log", xlim=(1, 2000), xlabel="log scale; cases are requests x tokens")
    speed.xaxis.set_major_formatter("{x:g}x")
    # A step's limit is 1% of its least possible time, so this quotient is in percent.
    worst: dict[str, float] = {}
    for row in step:
        if plain := re.fullmatch(r"(.+): (prefill \d+|\d+ x \d+)", row.case):
            worst[plain[1]] = max(worst.get(plain[1], 0), row.ours_us / row.limit_us)
    _bars(cost, "What guard.step adds, at worst", worst, "{:.2f}%")
    cost.set(xlim=(0, 1.4), xlabel="share of the least possible step time")
    cost.xaxis.set_major_formatter("{x:g}%")
    figure.savefig(DOCS / "benchmarks.png", dpi=130)


def main(paths: list[str]) -> None:
    if not paths:
        sys.exit(__doc__)
    suites = {
        name: [Row(**row) for row in rows]
        for path in paths
        for name, rows in json.loads(Path(path).read_text())["suites"].items()
    }
    page = (DOCS / "benchmarks.md").read_text()
    for name, rows in suites.items():
        page = _with_table(page, name, rows)
    (DOCS / "benchmarks.md").write_text(page.rstrip() + "\n")
    if {"canary", "step"} <= suites.keys():
        _draw(suites["canary"], suites["step"])


if __name__ == "__main__":
    main(sys.argv[1:])
