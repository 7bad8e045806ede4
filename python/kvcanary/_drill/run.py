"""Runs the catalogue."""

from dataclasses import dataclass

import torch

from kvcanary import Violation
from kvcanary._drill import pools, recurrent, transfers, weights  # noqa: F401  (they add their cases to the catalogue)
from kvcanary._drill.engine import Engine
from kvcanary._drill.faults import FAULTS, Answer, Inject
from kvcanary._drill.healthy import SCENARIOS


@dataclass(frozen=True)
class FaultResult:
    number: int
    name: str
    caught: bool
    steps: int | None
    """The most that any of its cases took."""
    promised_steps: int
    cases: int
    report: str


@dataclass(frozen=True)
class HealthyResult:
    name: str
    silent: bool
    slots_checked: int
    report: str


def _run_case(inject: Inject, engine: Engine, limit: int) -> tuple[int | None, str]:
    trial = inject(engine)
    if early := engine.drain():
        return None, f"false alarm before the fault: {early[0]}"
    if isinstance(trial, Answer):
        return (1, found) if (found := trial.ask()) else (None, "the answer was wrong")
    others: list[Violation] = []
    for steps in range(1, limit + 1):
        trial.step()
        for violation in engine.drain():
            if trial.reason in violation.reasons and all(
                getattr(violation, name) == value for name, value in trial.fields.items()
            ):
                return steps, str(violation)
            others.append(violation)
    return None, f"reported wrongly: {others[0]}" if others else "nothing was reported"


def run_fault(number: int, device: torch.device, scrub_period: int) -> FaultResult:
    fault = FAULTS[number]
    limit = scrub_period if fault.by_scrub else 1
    outcomes = [
        _run_case(inject, Engine(device, scrub_period, **options), limit) for inject, options in fault.cases
    ]
    steps, report = max(outcomes, key=lambda outcome: outcome[0] or limit + 1)
    return FaultResult(number, fault.name, steps is not None, steps, limit, len(outcomes), report)


def run_healthy(name: str, device: torch.device, scrub_period: int) -> HealthyResult:
    scenario, options = SCENARIOS[name]
    engine = Engine(device, scrub_period, **options)
    for request in scenario(engine):
        engine.audit(request)
    violations, stats = engine.drain(), [watcher.stats() for watcher in engine.watchers]
    checked = all(each.bytes_checked for each in stats)
    report = str(violations[0]) if violations else "" if checked else "nothing was checked"
    return HealthyResult(name, not report, sum(each.slots_checked for each in stats), report)
