"""Findings in an engine's terms, and the totals that outlive it."""

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from kvcanary.guard._alerts import OnViolation, make_handler
from kvcanary.guard._results import Reason, Stats, Violation

_GUARDS_FIELDS = [field.name for field in fields(Violation)]
KEPT_VIOLATIONS = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineViolation(Violation):
    """A Violation in the engine's terms. `request` only numbers the requests as they come."""

    request_id: str | None
    layers: tuple[int, ...]
    """The layers whose bytes differ. For a wrong record or table entry, all that use that table."""
    affected: tuple[str, ...]
    """`request_id`, and the other requests that hold the same page, sorted."""

    def __str__(self) -> str:
        others = len(set(self.affected) - {self.request_id})
        who = f"request {self.request_id!r}" + (f" (and {others} more on that page)" if others else "")
        return f"{who}: {Violation.__str__(replace(self, request=None))}"


def of_request(violation: Violation, request_id: str | None, layers: tuple[int, ...]) -> EngineViolation:
    return EngineViolation(
        **{name: getattr(violation, name) for name in _GUARDS_FIELDS},
        request_id=request_id,
        layers=layers,
        affected=() if request_id is None else (request_id,),
    )


def without_slot(reason: Reason, request_id: str, position: int, step: int) -> EngineViolation:
    """A violation that no Guard has reported. It names no source, layer or page."""
    return EngineViolation(
        reasons=reason,
        request=None,
        position=position,
        slot=None,
        page=None,
        sources=(),
        step=step,
        count=1,
        expected=None,
        found=None,
        key=step,
        request_id=request_id,
        layers=(),
        affected=(request_id,),
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineStats(Stats):
    """`steps` counts forward passes. A slot counts once for each group of layers."""

    hits_audited: int
    """Audits of a request that took over pages: by a cache hit, fork, merge or return from the CPU."""
    exits_audited: int
    """Audits of a request that finished or was preempted."""
    requests_healed: int = 0
    """Each healing counts, so one request may count twice."""
    requests_failed: int = 0
    pages_unverified: int = 0
    """Pages that came from outside with no records, and were taken as they came."""
    faults: int = 0
    """Of kvcanary's own. Each has switched an engine's guard off."""


class HandlerError(Exception):
    """The user's `on_violation` has raised this error's cause. That is no fault of ours, and stops the engine."""


class Findings:
    """Written by the engines' threads, read by any."""

    def __init__(self, on_violation: OnViolation) -> None:
        self._handle = make_handler(on_violation)
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._violations: dict[object, EngineViolation] = {}
        self.error: Exception | None = None
        """What the guard stopped an engine with."""

    def count(self, increments: Mapping[str, int]) -> None:
        with self._lock:
            for name, count in increments.items():  # Counter.update takes several times as long
                self._counts[name] += count

    def report(self, violations: list[EngineViolation], *, last: bool) -> None:
        with self._lock:
            for new in violations:
                key = (new.request_id, new.layers, new.key)
                if old := self._violations.get(key):
                    affected = tuple(sorted({*old.affected, *new.affected}))
                    self._violations[key] = replace(old, count=old.count + new.count, affected=affected)
                elif len(self._violations) < KEPT_VIOLATIONS:
                    self._violations[key] = new
        try:
            self._handle(list(violations), last)
        except Exception as error:
            raise HandlerError from error

    def violations(self) -> list[EngineViolation]:
        with self._lock:
            return list(self._violations.values())

    def stats(self) -> EngineStats:
        with self._lock:
            return EngineStats(**{field.name: self._counts[field.name] for field in fields(EngineStats)})
