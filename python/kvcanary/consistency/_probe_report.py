"""One round of a probe over all its prompts, and its versioned JSON."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ._probe_verdict import Outcome
from ._report import Verdict, strict_json

FORMAT_VERSION = 1


@dataclass
class Round:
    settings: Mapping[str, Any]
    prompts: int
    """How many it set out to probe."""
    outcomes: list[Outcome] = field(default_factory=list)
    error: str | None = None
    started: float = field(default_factory=time.time)

    @property
    def verdict(self) -> Verdict:
        verdicts = [outcome.verdict for outcome in self.outcomes]
        if Verdict.INCONSISTENT in verdicts:
            return Verdict.INCONSISTENT
        return Verdict.CONSISTENT if verdicts == [Verdict.CONSISTENT] * self.prompts else Verdict.INCONCLUSIVE

    @property
    def failed(self) -> bool:
        """An inconsistency stands, whatever went wrong after it was measured."""
        return self.error is not None and self.verdict is not Verdict.INCONSISTENT

    def to_json(self) -> str:
        return strict_json(
            {
                "format_version": FORMAT_VERSION,
                "time": self.started,
                "verdict": self.verdict,
                "error": self.error,
                "settings": self.settings,
                "prompts": [{"prompt": n, **asdict(each)} for n, each in enumerate(self.outcomes, 1)],
            }
        )
