"""A picture of a report: one panel for each scenario, one dot for each compared token."""

import math
from collections.abc import Mapping

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("a plot needs matplotlib: install kvcanary with its `plot` extra") from error

from kvcanary._text import printable

from ._turn import Gaps, Turn, size

_LINEAR_BELOW = 1e-3
_HIT, _MISS, _OVER, _FLOOR = "#0072b2", "#777777", "#d55e00", "#dcecdc"


def draw(
    title: str, scenarios: Mapping[str, tuple[Turn, ...]], bounds: Mapping[str, Gaps], floor: Gaps | None
) -> Figure:
    figure = Figure(figsize=(max(3.0 * len(scenarios), 9), 4.6), layout="constrained")
    panels = figure.subplots(1, max(len(scenarios), 1), sharey=True, squeeze=False)[0]
    sizes = [size(gap) for turns in scenarios.values() for turn in turns for gap in turn.gaps.values()]
    sizes += [bound.worst for bound in bounds.values()]
    top = 2 * min(max([_LINEAR_BELOW, *filter(math.isfinite, sizes)]), 1e6)
    for panel, (name, turns) in zip(panels, scenarios.items(), strict=False):
        _draw_scenario(panel, name, turns, bounds[name], floor, top)
    panels[0].set_yscale("symlog", linthresh=_LINEAR_BELOW, linscale=0.5)
    panels[0].set_ylim(-_LINEAR_BELOW / 5, top * 1.3)
    panels[0].set_ylabel("gap between generation and replay (nats)")
    figure.suptitle(printable(title), parse_math=False)
    if scenarios:
        handles, labels = panels[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    return figure


def _draw_scenario(
    panel: Axes, name: str, turns: tuple[Turn, ...], bound: Gaps, floor: Gaps | None, top: float
) -> None:
    if floor:
        panel.axhspan(0, min(floor.worst, top), color=_FLOOR, label="noise floor (worst cold token)")
    panel.axhline(bound.worst, color=_OVER, linestyle="--", linewidth=1, label="bound")
    tokens = [(_HIT if turn.hit else _MISS, size(gap)) for turn in turns for gap in turn.gaps.values()]
    colours = [_OVER if gap > bound.worst else colour for colour, gap in tokens]
    for colour, marker, label in (
        (_MISS, ".", "no cache hit"),
        (_HIT, ".", "after a cache hit"),
        (_OVER, "x", "over the bound"),
    ):
        xs = [x for x, found in enumerate(colours) if found == colour]
        panel.scatter(xs, [min(tokens[x][1], top) for x in xs], 18, colour, marker=marker, label=label)
    kl = Gaps.of(turns).kl
    summary = f"mean KL {kl:.2g}, bound {bound.kl:.2g}" if tokens else "nothing compared"
    colour = _OVER if kl > bound.kl else "black"
    panel.set_title(f"{printable(name)}\n{summary}", fontsize=10, color=colour, parse_math=False)
    panel.set_xlabel("token, by sample and turn")
    panel.spines[["top", "right"]].set_visible(False)
