"""From measured turns to a verdict. docs/check.md gives the reasons for the constants."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, is_dataclass

from ._errors import require_amount
from ._options import Options
from ._report import Finding, Report, Verdict
from ._rules import Rule
from ._scenarios import COLD, DECODE_HIT, Scenario
from ._server import Server
from ._turn import Gaps, Turn, size

_MIN_FLOOR_TOKENS = 16
# Rounding alone can do this much, however quiet the floor happened to be.
_MIN_KL = 1e-4
_MIN_GAP = 0.25
# Widens the bounds when the scenario or the floor has few tokens.
_SMALL_SAMPLE = 5.0


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How far generation and replay may differ."""

    noise_factor: float = 4.0
    """How many times the noise floor a scenario may reach."""
    noise_ceiling: float = 0.05
    """The greatest mean KL of the floor itself."""
    gap_ceiling: float = 5.0
    """The greatest gap of any one token, in nats, in the floor and elsewhere."""
    max_kl: float | None = None
    """A fixed bound on every scenario's mean KL, on top of the others."""
    exact: bool = False
    """Any difference fails: for a server in deterministic mode."""

    def __post_init__(self) -> None:
        require_amount("noise_factor", self.noise_factor, 1)
        require_amount("noise_ceiling", self.noise_ceiling)
        require_amount("gap_ceiling", self.gap_ceiling)
        if self.max_kl is not None:
            require_amount("max_kl", self.max_kl)


def judge(
    server: Server,
    scenarios: Sequence[Scenario],
    turns: Sequence[Turn],
    options: Options,
    limits: Limits,
    rule: Rule,
    notes: Sequence[str],
    stopped: str | None,
    non_finite: bool,
) -> Report:
    """`stopped` says why the run ended early, if it did; `non_finite`, that a NaN was the reason."""
    cold = {scenario.name for scenario in scenarios if scenario.kind == COLD}
    warm = [turn for turn in turns if turn.scenario not in cold]
    measured = Gaps.of(turn for turn in turns if turn.scenario in cold and not turn.cached_tokens)
    floor = measured if measured.tokens else None
    usable_floor = measured if measured.tokens >= _MIN_FLOOR_TOKENS else None
    any_hit = any(turn.hit for turn in warm)
    flushes = not any(t.cached_tokens and t.expected_cached for t in turns if t.scenario in cold)

    findings: list[Finding] = []
    bounds = {}
    for scenario in scenarios:
        own = [turn for turn in turns if turn.scenario == scenario.name]
        against = None if scenario.kind == COLD else usable_floor
        bounds[scenario.name] = bound(Gaps.of(own).tokens, against, limits)
        findings += _logprob_findings(own, against, limits)
        findings += _count_findings(own, scenario.kind == COLD, any_hit, flushes)
        findings += (_at(t, Verdict.INCONCLUSIVE, "missing", t.problem) for t in own if t.problem)
    if non_finite:
        message = f"a logprob is NaN, so the server could not answer: {stopped}"
        findings.append(Finding(verdict=Verdict.INCONSISTENT, test="non-finite", message=message))
    elif stopped:
        findings.append(_inconclusive("stopped", f"the check did not finish: {stopped}"))
    else:
        findings += _coverage_findings(server, warm, usable_floor is not None or limits.exact)
        findings += _constant_findings(turns)
        notes = [*notes, *(_coverage_notes(scenarios, warm) if any_hit else ())]
    if {finding.test for finding in findings} == {"cached-count"}:
        notes = [
            *notes,
            "only counts failed: a server that evicts, or has several caches, needs the loose rule",
        ]

    findings.sort(key=lambda finding: finding.verdict is not Verdict.INCONSISTENT)
    return Report(
        verdict=findings[0].verdict if findings else Verdict.CONSISTENT,
        findings=tuple(findings),
        notes=tuple(notes),
        turns=tuple(turns),
        floor=floor,
        bounds=bounds,
        settings={
            **{name: getattr(server, name) for name in ("url", "dialect", "model", "page_size")},
            "rule": repr(rule) if is_dataclass(rule) else getattr(rule, "__name__", type(rule).__name__),
            "options": asdict(options),
            "limits": asdict(limits),
        },
    )


def bound(tokens: int, floor: Gaps | None, limits: Limits) -> Gaps:
    """The greatest mean KL and gap that pass, over `tokens` tokens. Without a floor, the ceilings."""
    if limits.exact:
        return Gaps(tokens, 0.0, 0.0)
    if floor is None:
        kl, worst = limits.noise_ceiling, limits.gap_ceiling
    else:
        factor = limits.noise_factor * (1 + _SMALL_SAMPLE * math.sqrt(1 / floor.tokens + 1 / max(tokens, 1)))
        kl = max(factor * min(floor.kl, limits.noise_ceiling), _MIN_KL)
        worst = min(max(factor * floor.worst, _MIN_GAP), limits.gap_ceiling)
    return Gaps(tokens, kl if limits.max_kl is None else min(kl, limits.max_kl), worst)


def _logprob_findings(turns: Sequence[Turn], floor: Gaps | None, limits: Limits) -> Iterator[Finding]:
    gaps = Gaps.of(turns)
    allowed = bound(gaps.tokens, floor, limits)
    compared = [turn for turn in turns if turn.gaps]
    # The ceiling bounds a mean, which a handful of tokens does not give.
    has_basis = floor is not None or gaps.tokens >= _MIN_FLOOR_TOKENS or allowed.kl == limits.max_kl
    if has_basis and gaps.kl > allowed.kl and math.isfinite(gaps.worst) and not limits.exact:
        if allowed.kl == limits.max_kl:
            test, basis = "max-kl", "the fixed threshold"
        elif floor is None:
            test, basis = "ceiling", "the noise ceiling"
        else:
            test, basis = "mean", f"the noise floor is {floor.kl:.2g}"
        turn = max(compared, key=lambda turn: Gaps.of([turn]).kl)
        message = f"the scenario's mean KL of {gaps.kl:.2g} exceeds {allowed.kl:.2g} ({basis}); worst here"
        yield _at(turn, Verdict.INCONSISTENT, test, message, _worst_token(turn))
    for turn in sorted(turns, key=lambda turn: -Gaps.of([turn]).worst):
        # Not every token is replayed, so look at the generation's own values too.
        values = [*enumerate(turn.logprobs), *turn.replay_logprobs.items()]
        if broken := [index for index, value in values if not math.isfinite(value)]:
            yield _at(turn, Verdict.INCONSISTENT, "non-finite", "a logprob is NaN or infinite", min(broken))
        elif Gaps.of([turn]).worst > allowed.worst:
            token = _worst_token(turn)
            message = (
                f"logprob {turn.logprobs[token]:.4g} when generated, {turn.replay_logprobs[token]:.4g} when "
                f"replayed: a gap of {size(turn.gaps[token]):.3g} nats exceeds {allowed.worst:.3g}"
            )
            yield _at(turn, Verdict.INCONSISTENT, "exact" if limits.exact else "token", message, token)


def _count_findings(turns: Sequence[Turn], is_cold: bool, any_hit: bool, flushes: bool) -> Iterator[Finding]:
    for turn in turns:
        if turn.cached_tokens is None or turn.expected_cached is None:
            continue
        cached, sent, (least, most) = turn.cached_tokens, len(turn.input_ids), turn.expected_cached
        # A server that never hits has its cache off, and one that does not flush has more in it than we
        # know. Either leaves the check inconclusive; neither is a fault of the cache.
        if not (least if any_hit else 0) <= cached <= (most if flushes else sent):
            expected = least if least == most else f"{least} to {most}"
            message = f"{cached} of {sent} input tokens were cached, expected {expected}"
            yield _at(turn, Verdict.INCONSISTENT, "cached-count", message)
        elif is_cold and cached:
            message = f"{cached} tokens were cached after a flush: it failed, or the server has other clients"
            yield _at(turn, Verdict.INCONCLUSIVE, "flush", message)


def _coverage_findings(server: Server, warm: Sequence[Turn], has_floor: bool) -> Iterator[Finding]:
    hits = [turn for turn in warm if turn.hit]
    if not warm:
        yield _inconclusive("no-hit", "only cold scenarios ran, so nothing was read from the prefix cache")
    elif not hits:
        silent = all(turn.cached_tokens is None for turn in warm)
        cause = "the server reported no cached-token count" if silent else "no cache hit took place"
        yield _inconclusive("no-hit", f"{cause}: {server._no_hit_advice}, and send prompts of several pages")
    elif not Gaps.of(hits).tokens:
        yield _inconclusive("no-tokens", "no token was compared after a cache hit")
    if not has_floor:
        message = f"the noise floor needs {_MIN_FLOOR_TOKENS} compared tokens from a cold scenario"
        yield _inconclusive("no-floor", f"{message}: ask for more samples or tokens")


def _constant_findings(turns: Sequence[Turn]) -> Iterator[Finding]:
    values = [turn.logprobs[token] for turn in turns for token in turn.gaps]
    if len(values) >= _MIN_FLOOR_TOKENS and len(set(values)) == 1:
        yield _inconclusive("missing", f"every logprob was {values[0]:g}, so comparing them shows nothing")


def _coverage_notes(scenarios: Sequence[Scenario], warm: Sequence[Turn]) -> Iterator[str]:
    for scenario in scenarios:
        own = [turn for turn in warm if turn.scenario == scenario.name]
        reached_output = (
            (turn.cached_tokens or 0) > len(scenario.samples[turn.sample].input_ids) + 1 for turn in own
        )
        if own and not any(turn.hit for turn in own):
            yield f"{scenario.name} had no cache hit"
        elif scenario.kind == DECODE_HIT and not any(reached_output):
            yield f"{scenario.name} reused no generated token, or only one: ask for more new tokens than a page holds"


def _worst_token(turn: Turn) -> int:
    gaps = turn.gaps
    return max(gaps, key=lambda index: size(gaps[index]))


def _at(turn: Turn, verdict: Verdict, test: str, message: str, token: int | None = None) -> Finding:
    return Finding(
        verdict=verdict,
        test=test,
        message=message,
        scenario=turn.scenario,
        sample=turn.sample,
        visit=turn.visit,
        turn=turn.turn,
        token=token,
    )


def _inconclusive(test: str, message: str) -> Finding:
    return Finding(verdict=Verdict.INCONCLUSIVE, test=test, message=message)
