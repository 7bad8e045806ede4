"""Draws the README's picture of a healing: `kvcanary demo --json | python -m benchmarks.picture`."""

import json
import sys
import textwrap

from matplotlib.figure import Figure

from benchmarks.publish import DOCS

GREY, RED, GREEN = "#555555", "#c0392b", "#1e8449"


def main() -> None:
    healing = json.load(sys.stdin)["healing"]
    found = healing["found"]
    place = f"request {found['request_id']}, position {found['position']}, slot {found['slot']}"
    rows = [
        ("Healthy", "", "healthy", GREY),
        ("Damaged", healing["what"], "damaged", RED),
        ("Damaged, with KVCANARY=heal", f"found at {place}; evicted and recomputed", "healed", GREEN),
    ]
    figure = Figure(figsize=(10, 3.3))
    figure.text(0.02, 0.92, f"> {healing['prompt']}", family="monospace", size=11, parse_math=False)
    for nth, (title, note, run, colour) in enumerate(rows):
        top, answer = (
            0.79 - 0.27 * nth,
            textwrap.fill(" ".join(healing[run]["text"].split()), 100, max_lines=2),
        )
        figure.text(0.02, top, title, weight="bold", size=11, color=colour)
        figure.text(0.98, top, note, size=10, color=colour, ha="right", parse_math=False)
        figure.text(0.04, top - 0.04, answer, family="monospace", size=10.5, va="top", parse_math=False)
    figure.savefig(DOCS / "healing.png", dpi=110)


if __name__ == "__main__":
    main()
