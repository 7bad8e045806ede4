"""What a rank tells the scheduler about one check."""

from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from kvcanary.engine._evidence import Evidence
from kvcanary.engine._groups import Block
from kvcanary.engine._results import EngineViolation
from kvcanary.guard._results import Damage


class BadWeights(NamedTuple):
    """Sealed tensors that one rank has newly found changed."""

    rank: int
    host: str
    gpu: str | None
    sources: list[str]


class BadLogits(NamedTuple):
    """Where one request's logits were found to hold NaN or Inf."""

    rank: int
    place: Evidence


def note_earliest(damaged: dict[str, Damage], request_id: str, damage: Damage) -> None:
    damaged[request_id] = Damage(*map(min, damaged.get(request_id, damage), damage))


@dataclass
class Report:
    """Plain data, since it may cross processes. The verdict is `requests` and `blocks`; the rest explains it."""

    step: int = 0
    requests: dict[str, Damage] = field(default_factory=dict)
    blocks: set[Block] = field(default_factory=set)
    violations: list[tuple[int, Block | None, EngineViolation]] = field(default_factory=list)
    """Each after its rank and block."""
    evidence: dict[tuple[int, Block | None], Evidence] = field(default_factory=dict)
    """By rank and block."""
    counts: Counter[str] = field(default_factory=Counter)
    """What the fields of EngineStats have gained."""
    weights: list[BadWeights] = field(default_factory=list)
    fault: str | None = None
    """Why the rank has switched its guard off."""
    logits: dict[str, BadLogits] = field(default_factory=dict)
    """Those of `requests` in which nothing but the logits is wrong."""
    drafts: set[str] = field(default_factory=set)
    """Those of `requests` in which nothing but a drafter's pool is wrong."""
    digests: dict[int, bytes] = field(default_factory=dict)
    """By rank, if RunDigests were asked for."""
    changed_bytes: dict[str, Damage] = field(default_factory=dict)
    """Of an audit, those of `requests` that read changed bytes, dated by those alone."""

    @property
    def has_findings(self) -> bool:
        return bool(self.requests or self.blocks or self.violations or self.weights)

    def add_damage(self, request_id: str, damage: Damage) -> None:
        note_earliest(self.requests, request_id, damage)

    def backdate(self, audit: "Report") -> None:
        """A step checks all records but only a sample of bytes. A whole audit may show that others changed earlier."""
        for request_id in self.requests.keys() & audit.changed_bytes.keys():
            self.add_damage(request_id, audit.changed_bytes[request_id])

    def add_evidence(self, place: tuple[int, Block | None], evidence: Evidence) -> None:
        """The first look at a block's bytes is the one closest to the damage."""
        known = self.evidence.get(place)
        if known is None or (known.content is None and evidence.origin is not None):
            self.evidence[place] = evidence


def _only(first: Report, of_first: Set[str], second: Report, of_second: Set[str]) -> set[str]:
    """The requests with one kind of damage in either report, and no other kind in the other."""
    others = (first.requests.keys() - of_first) | (second.requests.keys() - of_second)
    return {*of_first, *of_second} - others


def merge(reports: Iterable[Report | None]) -> Report | None:
    """One verdict from those of all ranks."""
    merged = None
    for report in filter(None, reports):
        merged = merged or Report()
        merged.drafts = _only(merged, merged.drafts, report, report.drafts)
        # Damage to a request's cache or to the weights, on any rank, is the cause of its NaN and no second finding.
        logits = report.logits | merged.logits
        only_logits = _only(merged, merged.logits.keys(), report, report.logits.keys())
        merged.logits = {name: bad for name, bad in logits.items() if name in only_logits}
        merged.step = max(merged.step, report.step)
        for request_id, damage in report.requests.items():
            merged.add_damage(request_id, damage)
        for request_id, damage in report.changed_bytes.items():
            note_earliest(merged.changed_bytes, request_id, damage)
        merged.blocks |= report.blocks
        merged.violations += report.violations
        for place, evidence in report.evidence.items():
            merged.add_evidence(place, evidence)
        merged.counts.update(report.counts)
        merged.weights += report.weights
        merged.fault = merged.fault or report.fault
        merged.digests |= report.digests
    return merged
