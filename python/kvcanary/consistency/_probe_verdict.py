"""From a probe's readings of one prompt to a verdict. docs/probe.md gives the reasons for the constants."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median_high

from ._errors import require_amount
from ._first_token import Reading
from ._report import Verdict
from ._turn import CHANCE_HIT

# No rounding moves the likeliest tokens this far on average, so no noise floor excuses it.
_CEILING = 2.0
# Five times a healthy server's floor, and half of what a wrong page does. It may be a fault in every hit.
_HIGHEST_FLOOR = 0.25


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    noise_factor: float
    min_gap: float

    def __post_init__(self) -> None:
        require_amount("--noise-factor", self.noise_factor, 1)
        require_amount("--min-gap", self.min_gap)


@dataclass(frozen=True)
class Comparison:
    """Three answers to one question."""

    shared: Reading
    """With no salt: from the pages that traffic reads."""
    cold: Reading
    """Under a new salt: with no cache."""
    fresh: Reading
    """Under another salt: from pages that were cached a moment ago."""

    @property
    def gap(self) -> float:
        return _distance(self.shared, self.cold)

    @property
    def noise(self) -> float:
        return _distance(self.fresh, self.cold)

    @property
    def has_logprobs(self) -> bool:
        return min(len(each.top) for each in (self.shared, self.cold, self.fresh)) > 1


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The verdict on one prompt. Its fields are those of the JSON report."""

    verdict: Verdict
    test: str | None
    message: str | None
    route: str
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    gap: float | None = None
    floor: float | None = None
    bound: float | None = None
    gaps: tuple[float, ...] = ()


def _distance(first: Reading, second: Reading) -> float:
    """The mean difference in logprob over the tokens of either list, in nats.

    A token that a list lacks is no likelier than that list's last, which gives the least that it can differ.
    """
    both = [abs(value - second.top[token]) for token, value in first.top.items() if token in second.top]
    alone = [
        max(value - min(other.values()), 0.0)
        for own, other in ((first.top, second.top), (second.top, first.top))
        for token, value in own.items()
        if token not in other
    ]
    return fmean(both + alone)


def _floor_and_bound(comparisons: Sequence[Comparison], tolerance: Tolerance) -> tuple[float, float]:
    floor = fmean(each.noise for each in comparisons)
    return floor, max(min(tolerance.noise_factor * floor, _CEILING), tolerance.min_gap)


def _is_noisy(floor: float, tolerance: Tolerance) -> bool:
    hides_anything = tolerance.noise_factor * floor > max(_CEILING, tolerance.min_gap)
    return hides_anything or floor > max(_HIGHEST_FLOOR, tolerance.min_gap / 2)


def is_suspect(comparisons: Sequence[Comparison], tolerance: Tolerance) -> bool:
    """Whether more questions are needed to tell damage from chance."""
    if not all(each.has_logprobs for each in comparisons):
        return False
    floor, bound = _floor_and_bound(comparisons, tolerance)
    # Damage near the bound may keep two questions under it.
    return _is_noisy(floor, tolerance) or any(each.gap > bound / 2 for each in comparisons)


def non_finite(route: str, cause: Exception) -> Outcome:
    message = f"the server's logprobs are NaN or infinite: {cause}"
    return Outcome(verdict=Verdict.INCONSISTENT, test="non-finite", message=message, route=route)


def judge(route: str, comparisons: Sequence[Comparison], tolerance: Tolerance, count_advice: str) -> Outcome:
    if not all(each.has_logprobs for each in comparisons):
        return Outcome(
            verdict=Verdict.INCONCLUSIVE,
            test="missing",
            message="the server gave no top logprobs for the first token",
            route=route,
        )
    gaps = tuple(each.gap for each in comparisons)
    floor, bound = _floor_and_bound(comparisons, tolerance)
    over = sum(gap > bound for gap in gaps)
    counted = f"{over} of {len(gaps)} answers from the cache are over {bound:.2g} nats from those without it"
    verdict, test = Verdict.INCONCLUSIVE, None
    message: str | None = None
    if 2 * over >= len(gaps):
        verdict, test, message = Verdict.INCONSISTENT, "gap", counted
        if floor > bound:
            message += "; so are answers from pages that were just cached, so hits in general are at fault"
    elif untested := _untested(comparisons, count_advice):
        test, message = untested
    elif over:
        test, message = "unconfirmed", f"{counted}: too few to tell damage from chance; probe again"
    elif _is_noisy(floor, tolerance):
        test, message = (
            "noisy",
            f"even fresh hits differ by {floor:.2g} nats, which would hide damage; run check",
        )
    else:
        verdict = Verdict.CONSISTENT
    return Outcome(
        verdict=verdict,
        test=test,
        message=message,
        route=route,
        prompt_tokens=comparisons[0].shared.prompt_tokens,
        cached_tokens=comparisons[0].shared.cached_tokens,
        gap=median_high(gaps),
        floor=floor,
        bound=bound,
        gaps=gaps,
    )


def _untested(comparisons: Sequence[Comparison], count_advice: str) -> tuple[str, str] | None:
    """Why equal answers would prove nothing, if they would."""
    if leaked := max(each.cold.cached_tokens or 0 for each in comparisons):
        return (
            "salt",
            f"{leaked} tokens were cached under a new salt: the server, or a gateway, ignores cache_salt",
        )
    if len({tuple(each.cold.top.values()) for each in comparisons}) == 1:
        return "missing", "different questions got the same logprobs, so comparing them shows nothing"
    hits = [reading for each in comparisons for reading in (each.shared, each.fresh)]
    if all(reading.cached_tokens is None for reading in hits):
        return (
            "no-hit",
            f"the server reported no cached tokens: {count_advice}, and use a prompt of several pages",
        )
    # Later requests, and a retry, may read what the first one has cached.
    first = comparisons[0].shared
    found, most = first.cached_tokens or 0, max(reading.cached_tokens or 0 for reading in hits)
    # A hit on the opening of a chat template must not count. Whole pages are at least half of a prompt.
    if most < max(CHANCE_HIT, (first.prompt_tokens or 0) // 3):
        return (
            "no-hit",
            f"at most {most} tokens came from the cache: it is off or full, or the prompt is too short",
        )
    if 2 * found <= most:
        return "not-cached", (
            f"only {found} of its {most} tokens were in the cache before the probe sent it: "
            "it was evicted, or traffic sends other text, another template or a salt"
        )
    if first.retried:
        return "not-cached", "its first request was retried, and may have read only what it cached itself"
    return None
