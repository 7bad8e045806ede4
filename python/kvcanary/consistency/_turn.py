"""One request's measurements, and the statistics over their gaps."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

# A hit on the BOS token and a first word happens by chance, and shows nothing about the cache.
CHANCE_HIT = 4


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One request and its replay. All indices count from 0."""

    scenario: str
    sample: int
    turn: int
    visit: int = 0
    """1 for the second A of A, B, A."""
    input_ids: tuple[int, ...]
    output_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    replay_logprobs: Mapping[int, float]
    """By index into the output. Empty if the run stopped before the replay."""
    cached_tokens: int | None
    """None if the server did not say."""
    expected_cached: tuple[int, int] | None
    """The least and greatest healthy count. None after a retry, which may hit its own first attempt."""
    problem: str | None = None
    """Why tokens that should have been compared were not."""

    @property
    def gaps(self) -> dict[int, float]:
        """Replay logprob - generation logprob, by index into the output."""
        return {index: value - self.logprobs[index] for index, value in self.replay_logprobs.items()}

    @property
    def hit(self) -> bool:
        """Whether the server says that it took a real part of the input from its cache."""
        return (self.cached_tokens or 0) >= max(min(CHANCE_HIT, len(self.input_ids) // 2), 1)


@dataclass(frozen=True)
class Gaps:
    """Statistics over compared tokens. A gap that is not a number counts as infinite."""

    tokens: int
    kl: float
    """The mean of exp(r) - 1 - r."""
    worst: float
    """The largest |r|, in nats."""

    @classmethod
    def of(cls, turns: Iterable[Turn]) -> "Gaps":
        gaps = [gap for turn in turns for gap in turn.gaps.values()]
        if not gaps:
            return cls(0, 0.0, 0.0)
        return cls(len(gaps), sum(map(_divergence, gaps)) / len(gaps), max(map(size, gaps)))


def size(gap: float) -> float:
    return math.inf if math.isnan(gap) else abs(gap)


def _divergence(gap: float) -> float:
    # expm1 overflows just past 709.
    return math.expm1(gap) - gap if -math.inf < gap < 700 else math.inf
