"""One rank's recurrent state: a StateGuard for each group of layers, and what they find in the engine's terms."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvcanary import _native
from kvcanary.engine._groups import Block
from kvcanary.engine._inspector import place_of
from kvcanary.engine._report import Report
from kvcanary.engine._results import of_request
from kvcanary.engine._to_host import HostResults
from kvcanary.engine._upload import upload
from kvcanary.guard._batch import Batch
from kvcanary.guard._results import Damage, Reason, Violation
from kvcanary.regions._state_guard import StateGuard

_STEPS_TO_KEEP_NAMES = 64
_FEWEST_RESULTS = 1024


class StateGroup(NamedTuple):
    """Layers whose states share a block table. A state's slot is its block."""

    layers: Mapping[int, Mapping[str, Tensor]]
    """Views [blocks, ...] of what each layer keeps, by name."""
    reserved_blocks: Sequence[int]
    pool: int = 0

    @property
    def views(self) -> dict[str, Tensor]:
        return {name: view for views in self.layers.values() for name, view in views.items()}


class StateAccess(NamedTuple):
    """What one forward does with one group's blocks. -1 stands for none."""

    reads: Tensor
    """[R]: where each request's state is as the forward starts."""
    copied_from: Tensor | None
    """[R]: the block that the engine has just copied there, or that one itself."""
    writes: Tensor | None
    """[T]: the block that holds the state after each new token. None if that is known only after sampling."""
    checkpoints: Tensor | None = None
    """Those of the written blocks that a later request may start from."""
    also_writes: Tensor | None = None
    """[T]: as `writes`, where a kernel stores one token's state in two blocks."""
    copied_to: Tensor | None = None
    """For each of `checkpoints`, the block that the forward has copied it to."""
    table: Tensor | None = None
    """With this flat block table, the others name its cells. The kernels then look the blocks up themselves."""


def _is_inherited(violation: Violation) -> bool:
    """Such a state was computed from one that has been reported."""
    return violation.reasons == Reason.CHAIN and violation.expected == 0


class RankStates:
    """A check records the states beside the caller's stream, so it must be done before any other call here."""

    def __init__(self, groups: Sequence[StateGroup], rank: int) -> None:
        self._groups, self._rank = groups, rank
        self._guards = [
            StateGuard(
                group.views,
                reserved_slots=group.reserved_blocks,
                on_violation=lambda _: None,  # `report` takes them
            )
            for group in groups
        ]
        self._device = self._guards[0]._device
        self._natives = tuple(guard._native for guard in self._guards)
        self._idle: list[HostResults] = []
        self._place = place_of(self._device, 0)._replace(part="state")
        self._forwards = 0
        self._checks: list[tuple[int, Sequence[str]]] = [(0, ())] * _STEPS_TO_KEEP_NAMES
        """By forward, which is what a StateGuard counts: its number as a check, and its requests."""

    @property
    def nbytes(self) -> int:
        return sum(guard.nbytes for guard in self._guards)

    def copy_blocks(self, pool: int, source: Sequence[int], target: Sequence[int]) -> None:
        self.copy(pool, *upload([source, target], self._device))

    def copy(self, pool: int, source: Tensor, target: Tensor) -> None:
        for _, guard in self._of_pool(pool):
            guard.copy_slots(source, target)

    def record(self, pool: int, batch: Batch, writes: Tensor) -> None:
        """For states that are written after the last check has ended. `batch` is that check's."""
        for _, guard in self._of_pool(pool):
            guard.record(batch, writes)

    def checkpoint(self, pool: int, blocks: Tensor) -> None:
        """For states that become checkpoints between forwards. The next report has the findings."""
        for _, guard in self._of_pool(pool):
            guard.checkpoint(blocks)

    def sweep(self, pool: int, blocks: Tensor, report: Report) -> None:
        """Checks states that no request holds, and waits for the device."""
        for group, guard in self._of_pool(pool):
            guard.audit_slots(blocks)
            self._add_violations(group, guard.drain(), report)

    def verify(
        self, step: _native.Step, number: int, request_ids: Sequence[str], accesses: tuple[StateAccess, ...]
    ) -> HostResults:
        """The result has, for each group, each request's length if its state is bad, else -1."""
        self._forwards += 1
        self._checks[self._forwards % _STEPS_TO_KEEP_NAMES] = number, request_ids
        count = len(accesses) * len(request_ids)
        lengths = self._idle.pop() if self._idle else None
        if lengths is None or len(lengths.values) < count:
            lengths = HostResults(max(2 * count, _FEWEST_RESULTS), torch.int64, self._device)
        for guard in self._guards:
            guard._expect_in_place()
        step.verify_states(self._natives, accesses, lengths.tensor)
        return lengths

    def record_late(self, step: _native.Step, accesses: tuple[StateAccess, ...]) -> None:
        step.record_states(self._natives, accesses)

    def report(self, number: int, request_ids: Sequence[str], lengths: HostResults) -> Report | None:
        """Once the step has its verdict."""
        found = lengths.values[: len(self._guards) * len(request_ids)].tolist()
        self._idle.append(lengths)
        violations = [guard.poll() if guard._has_news() else [] for guard in self._guards]
        if max(found, default=-1) < 0 and not any(violations):
            return None
        report = Report(number)
        for request_id, length in zip(itertools.cycle(request_ids), found):
            if length >= 0:
                # Every forward is preceded by a check, so only this one can have read the damage.
                report.add_damage(request_id, Damage(max(length - 1, 0), number - 1))
        for group, of_group in zip(self._groups, violations, strict=True):
            self._add_violations(group, of_group, report)
        return report if report.has_findings else None

    def _of_pool(self, pool: int) -> list[tuple[StateGroup, StateGuard]]:
        return [each for each in zip(self._groups, self._guards, strict=True) if each[0].pool == pool]

    def _add_violations(self, group: StateGroup, violations: Iterable[Violation], report: Report) -> None:
        for violation in violations:
            if not _is_inherited(violation):
                self._add_violation(group, violation, report)

    def _add_violation(self, group: StateGroup, violation: Violation, report: Report) -> None:
        """It may be of a later step, which has run while this one's tokens were on their way."""
        step, request_ids = self._checks[violation.step % _STEPS_TO_KEEP_NAMES]
        name = None if violation.request is None else request_ids[violation.request]
        violation = replace(violation, step=step, last_good_step=step - 1 if violation.sources else None)
        layers = [layer for layer, views in group.layers.items() if views.keys() & violation.sources]
        described = of_request(violation, name, tuple(layers or group.layers))
        block = None if violation.slot is None else Block(group.pool, violation.slot)
        report.violations.append((self._rank, block, described))
        report.add_evidence((self._rank, block), self._place._replace(group_layers=len(group.layers)))
        report.counts["violations_found"] += violation.count
