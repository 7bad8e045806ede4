"""The outcome of a check, as objects and as versioned JSON."""

import enum
import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from kvcanary._text import printable

from ._turn import Gaps, Turn

FORMAT_VERSION = 1
TESTED = "how the server caches and reuses new prompts, not what its cache held before; `kvcanary probe` tests that"


class Verdict(enum.Enum):
    CONSISTENT = "consistent"
    INCONSISTENT = "inconsistent"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A reason why the verdict is not "consistent", with its place as far as it has one."""

    verdict: Verdict
    test: str
    message: str
    scenario: str | None = None
    sample: int | None = None
    visit: int | None = None
    turn: int | None = None
    token: int | None = None

    def __str__(self) -> str:
        place = [] if self.scenario is None else [self.scenario]
        if self.sample is not None:
            place.append(f"sample {self.sample}" + (" (second visit)" if self.visit else ""))
        place += [f"{name} {n}" for name, n in (("turn", self.turn), ("token", self.token)) if n is not None]
        return printable(f"{', '.join(place)}: {self.message}" if place else self.message)


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """Everything that a run measured, and the verdict on it."""

    verdict: Verdict
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    turns: tuple[Turn, ...]
    """By scenario, then in the caller's order of samples."""
    floor: Gaps | None
    """The noise floor: cold generation against its replay."""
    bounds: Mapping[str, Gaps]
    """For each scenario that could be judged, the greatest `kl` and `worst` that pass."""
    settings: Mapping[str, Any]
    """The server, rule, options and limits of the run."""

    def __repr__(self) -> str:
        return f"<Report: {self.verdict.value}, {len(self.findings)} findings, {len(self.turns)} turns>"

    def __bool__(self) -> bool:
        """True only for "consistent", so that `assert report` cannot pass by mistake."""
        return self.verdict is Verdict.CONSISTENT

    @property
    def scenarios(self) -> dict[str, tuple[Turn, ...]]:
        """The turns of each scenario that has any."""
        names = dict.fromkeys(turn.scenario for turn in self.turns)
        return {name: tuple(turn for turn in self.turns if turn.scenario == name) for name in names}

    def explain(self) -> str:
        """The verdict and its findings, one a line."""
        return "\n".join([self.verdict.value, *(f"  {finding}" for finding in self.findings)])

    def to_json(self) -> str:
        """The report in its versioned format. A number that is not finite becomes null."""
        scenarios = [
            {
                "name": name,
                "gaps": asdict(Gaps.of(turns)),
                "bounds": asdict(self.bounds[name]) if name in self.bounds else None,
                "turns": [{**asdict(turn), "gaps": asdict(Gaps.of([turn]))} for turn in turns],
            }
            for name, turns in self.scenarios.items()
        ]
        document = {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            "findings": [asdict(finding) for finding in self.findings],
            "notes": self.notes,
            "tested": TESTED,
            "settings": self.settings,
            "floor": self.floor and asdict(self.floor),
            "scenarios": scenarios,
        }
        return strict_json(document)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw each token's gap against the noise floor. Needs the `plot` extra."""
        from ._plot import draw

        title = f"{self.settings['url']}: {self.verdict.value}"
        draw(title, self.scenarios, self.bounds, self.floor).savefig(path, dpi=130)


def strict_json(document: Mapping[str, Any]) -> str:
    return json.dumps(_plain(document), allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value.value if isinstance(value, Verdict) else value
