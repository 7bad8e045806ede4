"""The scheduler's half: one decision from each report, for an adapter to carry out."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from kvcanary.engine._events import Events
from kvcanary.engine._groups import Block
from kvcanary.engine._report import Report, note_earliest
from kvcanary.engine._results import EngineViolation, Findings, without_slot
from kvcanary.engine._terms import Terms
from kvcanary.guard._results import CorruptionError, Damage, Reason

MOST_HITS = 3
_SAME_TERMS = Terms()

BlocksOf = Callable[[str], Iterable[tuple[int, Block]]]
"""A request's blocks in every group, guarded or not, each after the position at which it ends."""


@dataclass
class Decision:
    heal: list[str] = field(default_factory=list)
    """Drop their tokens that have not left, those of steps in flight too, and recompute them."""
    fail: dict[str, str] = field(default_factory=dict)
    """Drop those tokens, and end each request with an error. The value says why."""
    trusted_through: dict[str, int] = field(default_factory=dict)
    """For each of those requests, the last step whose tokens are right."""
    evict: set[Block] = field(default_factory=set)
    positions: dict[str, int] = field(default_factory=dict)
    """Whatever else is cached for one of these requests, in any tier, is bad from this position on."""
    retire: set[Block] = field(default_factory=set)
    """Never allocate these again."""


@dataclass(slots=True)
class _Progress:
    admitted: int = 0
    inherited: int = 0
    """How many positions it then found in the cache."""
    computes_from: int = 0
    audited_through: int = 0
    """Its tokens up to this step are right, whatever is found later."""
    last_sent: int = 0
    hits: int = 0
    recomputable: bool = True
    goes_on_damaged: bool = False
    """A verdict has named it under `log`, so later NaN is no news."""

    def trusted_through(self, damage: Damage) -> int:
        return max(damage.last_good_step, self.audited_through)


class Supervisor:
    """Steps are numbered as a RankGuard numbers its checks."""

    def __init__(self, mode: str, findings: Findings, events: Events) -> None:
        self.mode, self.findings, self.events = mode, findings, events
        self.acts = mode in ("heal", "fail")
        self._requests: dict[str, _Progress] = {}
        self._dropped_through: dict[str, int] = {}
        """Steps that were in flight when a request was healed or failed find the same damage again."""
        self._strikes: Counter[Block] = Counter()
        self._last_strike: dict[Block, int] = {}
        self.weights_are_damaged = False

    def admit(self, request_id: str, step: int, inherited: int) -> None:
        """A request starts or resumes in this step."""
        progress = self._requests.setdefault(request_id, _Progress())
        progress.admitted, progress.inherited, progress.computes_from = step, inherited, inherited

    def merged(self, request_id: str, step: int, inherited: int) -> None:
        """From this step on, it reads the cache's copy of some positions that it has computed too."""
        if progress := self._requests.get(request_id):
            progress.admitted, progress.inherited = step, inherited

    def sent(self, request_ids: Iterable[str], step: int) -> None:
        """These requests' tokens of this step have left, and cannot be taken back."""
        for progress in map(self._requests.get, request_ids):
            if progress is not None:
                progress.last_sent = step

    def audited(self, request_id: str, step: int) -> None:
        """All that the request had read up to this step was intact, or it has been dealt with."""
        if (progress := self._requests.get(request_id)) and self._dropped_through.get(request_id, 0) < step:
            progress.audited_through = step

    def forbid_recompute(self, request_id: str) -> None:
        if progress := self._requests.get(request_id):
            progress.recomputable = False

    def forget(self, request_id: str) -> None:
        """No client waits for it any more. Reports that name it still lead to evictions."""
        self._requests.pop(request_id, None)

    def unaudited(self, report: Report) -> list[str]:
        """Its requests that may have read more damage than it shows. Audit them and `backdate` it before `judge`."""
        if not self.acts:
            return []
        # The check that admits a request audits it.
        return [
            name
            for name in self._newly_damaged(report)
            if self._requests.get(name, _Progress()).admitted != report.step
        ]

    def judge(
        self, report: Report, newest_step: int, blocks_of: BlocksOf, terms: Terms = _SAME_TERMS
    ) -> Decision | None:
        """Call it in the order of steps, before any token of the report's step leaves.

        Args:
            newest_step: the last that has been handed to the workers.
        """
        violations = self._tell(report, terms)
        for bad in report.weights:
            self.weights_are_damaged = True
            self.events.weights_damaged(bad, terms.step(report.step))
        if self.mode == "raise" and report.weights:
            raise RuntimeError(f"corrupt weights: {report.weights[0].sources[0]!r} has changed")
        if self.mode == "raise" and report.has_findings:
            raise CorruptionError(violations) if violations else RuntimeError("corrupt KV cache")
        if not self.acts:
            return None
        self._dropped_through = {
            name: step for name, step in self._dropped_through.items() if step >= report.step
        }
        damaged = self._newly_damaged(report)
        decision = Decision(retire=self._strike(report))
        if damaged or not report.requests:
            decision.evict |= report.blocks
        harmed = {name: each for name, each in damaged.items() if name not in report.drafts}
        self._add_heirs(harmed, blocks_of, decision)
        for request_id, damage in harmed.items():
            note_earliest(damaged, request_id, damage)
        if report.drafts:
            self._add_heirs(damaged, blocks_of, decision)
        for request_id, damage in damaged.items():
            if progress := self._requests.get(request_id):
                # Damage to a drafter's pool leaves its tokens right, so it goes on if it cannot be recomputed.
                if request_id not in harmed and self.mode == "heal" and self._obstacle(progress, damage):
                    continue
                what = "NaN or Inf in the logits" if request_id in report.logits else "corrupt KV cache"
                self._decide(request_id, progress, damage, what, decision, terms)
            self._dropped_through[request_id] = newest_step
        return decision if decision.evict or decision.positions or decision.retire else None

    def judge_arrival(self, request_id: str, start: int, report: Report, terms: Terms) -> Decision:
        """Of a load from `start` on that nothing has read yet, and that was compared with what its request said.

        That may be a client's invention. So it stops no server, even under `raise`, and blames no block.
        """
        self._tell(report, terms)
        decision = Decision()
        if report.has_findings and self.mode != "log":
            self._decide(request_id, _Progress(), Damage(start, 0), "corrupt KV cache", decision, terms)
        return decision

    def _newly_damaged(self, report: Report) -> dict[str, Damage]:
        dropped = self._dropped_through
        return {name: each for name, each in report.requests.items() if dropped.get(name, -1) < report.step}

    def _tell(self, report: Report, terms: Terms) -> list[EngineViolation]:
        self.findings.count(report.counts)
        told = [(rank, block, terms.violation(block, found)) for rank, block, found in report.violations]
        violations = [violation for _, _, violation in told]
        self.events.damage(told, report.evidence)
        violations += self._tell_of_logits(report, terms)
        self.findings.report(violations, last=False)
        return violations

    def _tell_of_logits(self, report: Report, terms: Terms) -> list[EngineViolation]:
        """Nothing is told of NaN that follows a finding, in a step that was in flight or under `log`."""
        violations = []
        for request_id, (rank, place) in report.logits.items():
            progress = self._requests.get(request_id)
            if progress is None or progress.goes_on_damaged:
                continue
            if self._dropped_through.get(request_id, 0) >= report.step:
                continue
            position, last_good_step = report.requests[request_id]
            found = without_slot(Reason.NON_FINITE, request_id, position, report.step)
            found = replace(found, sources=("logits",), last_good_step=last_good_step)
            violations.append(terms.violation(None, found))
            self.events.damage([(rank, None, violations[-1])], {(rank, None): place})
            self.findings.count({"violations_found": 1})
        for progress in filter(None, map(self._requests.get, report.requests)):
            progress.goes_on_damaged = self.mode == "log"
        return violations

    def _add_heirs(self, damaged: dict[str, Damage], blocks_of: BlocksOf, decision: Decision) -> None:
        """A verdict knows only its own batch. Other requests may have taken blocks that those in it computed."""
        newly = damaged.copy()
        while newly:
            computed: dict[Block, int] = {}
            for request_id, (position, last_good_step) in newly.items():
                decision.positions[request_id] = position
                computes_from = self._requests.get(request_id, _Progress()).computes_from
                for end, block in blocks_of(request_id):
                    if end > position:
                        decision.evict.add(block)
                    if end > max(position, computes_from):
                        computed[block] = last_good_step
            newly = {}
            for request_id, progress in self._requests.items():
                if request_id in damaged:
                    continue
                # What it took before the damage came was computed before it too.
                ends = [
                    end
                    for end, block in blocks_of(request_id)
                    if computed.get(block, progress.admitted) < progress.admitted
                ]
                if ends and min(ends) <= progress.inherited:
                    newly[request_id] = Damage(min(ends) - 1, progress.admitted - 1)
            damaged |= newly

    def _obstacle(self, progress: _Progress, damage: Damage) -> str | None:
        """Why the request cannot be recomputed."""
        found = {
            "the weights that compute it are damaged": self.weights_are_damaged,
            f"the mode is {self.mode}": self.mode != "heal",
            "tokens that may have been computed from the damage have left already": progress.last_sent
            > progress.trusted_through(damage),
            f"it has been hit {MOST_HITS} times": progress.hits + 1 >= MOST_HITS,
            "the engine cannot take its last tokens back": not progress.recomputable,
        }
        return next((cause for cause, holds in found.items() if holds), None)

    def _decide(
        self,
        request_id: str,
        progress: _Progress,
        damage: Damage,
        what: str,
        decision: Decision,
        terms: Terms,
    ) -> None:
        obstacle = self._obstacle(progress, damage)
        progress.hits += 1
        decision.trusted_through[request_id] = progress.trusted_through(damage)
        name, told = terms.name(request_id), Damage(damage.position, terms.step(damage.last_good_step))
        if obstacle is None:
            decision.heal.append(request_id)
            self.findings.count({"requests_healed": 1})
            self.events.healed(name, told)
            return
        decision.fail[request_id] = f"{what} from position {damage.position}, and {obstacle}"
        self.findings.count({"requests_failed": 1})
        self.events.failed(name, told, obstacle)

    def _strike(self, report: Report) -> set[Block]:
        """The blocks whose bytes have now gone bad too often."""
        worn = set()
        for rank, block, violation in report.violations:
            if block is None or Reason.BYTES not in violation.reasons:
                continue
            # A bad checkpoint is found in the request's copy of it, whose block is not to blame.
            if (seen := report.evidence.get((rank, block))) and seen.part == "state":
                continue
            # Unless it has been seen intact since its last strike, this is the same damage again.
            if (violation.last_good_step or 0) >= self._last_strike.get(block, 0):
                self._last_strike[block] = max(violation.step, report.step)
                self._strikes[block] += 1
                if self._strikes[block] == MOST_HITS:
                    worn.add(block)
        return worn
