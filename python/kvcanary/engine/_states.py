"""One rank's recurrent state: a StateGuard for each group of layers, and what they find in the engine's terms."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvcanary.engine._groups import Block
from kvcanary.engine._inspector import place_of
from kvcanary.engine._report import Report
from kvcanary.engine._results import EngineViolation
from kvcanary.engine._side_stream import SideStream
from kvcanary.engine._upload import upload
from kvcanary.guard._batch import Batch
from kvcanary.guard._results import Damage, Reason, Violation
from kvcanary.regions._state_guard import StateGuard

_STEPS_TO_KEEP_NAMES = 64


class StateGroup(NamedTuple):
    """Layers whose states share a block table. A state's slot is its block."""

    layers: Mapping[int, Mapping[str, Tensor]]
    """Views [blocks, ...] of what each layer keeps, by name."""
    reserved_blocks: Sequence[int]
    pool: int = 0


class StateAccess(NamedTuple):
    """What one forward does with one group's blocks. -1 stands for none."""

    reads: Tensor
    """[R]: where each request's state is as the forward starts."""
    copied_from: Tensor | None
    """[R]: the block that the engine has just copied there, or that one itself."""
    writes: Tensor
    """[T]: the block that holds the state after each new token."""
    checkpoints: Tensor
    """Those of the written blocks that a later request may start from."""
    also_writes: Tensor | None = None
    """[T]: as `writes`, where a kernel stores one token's state in two blocks."""
    copied_to: Tensor | None = None
    """For each of `checkpoints`, the block that the forward has copied it to."""


@dataclass(slots=True)
class StateStep:
    """It keeps its tensors alive for the streams that read them."""

    batch: Batch
    request_ids: Sequence[str]
    accesses: list[StateAccess] = field(default_factory=list)
    masks: list[Tensor] = field(default_factory=list)
    damaged_lengths: Tensor | None = None
    """[R], on the host once `recorded` has happened: each request's length if its state is bad, else -1."""
    recorded: torch.Event | None = None


def _is_inherited(violation: Violation) -> bool:
    """Such a state was computed from one that has been reported."""
    return violation.reasons == Reason.CHAIN and violation.expected == 0


class RankStates:
    """On a GPU, `verify` and `record` run beside the caller's stream until `join`. Only `report` waits for them."""

    def __init__(self, groups: Sequence[StateGroup], rank: int) -> None:
        self._groups, self._rank = groups, rank
        self._guards = [
            StateGuard(
                {name: view for views in group.layers.values() for name, view in views.items()},
                reserved_slots=group.reserved_blocks,
                on_violation=lambda _: None,  # `report` takes them
            )
            for group in groups
        ]
        self._device = self._guards[0]._device
        self._streams = [SideStream(self._device) for _ in groups]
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
        for _, guard in self._joined(pool):
            guard.copy_slots(source, target)

    def checkpoint(self, pool: int, blocks: Tensor) -> None:
        """For states that become checkpoints between forwards. The next report has the findings."""
        for _, guard in self._joined(pool):
            guard.checkpoint(blocks)

    def sweep(self, pool: int, blocks: Tensor, report: Report) -> None:
        """Checks states that no request holds, and waits for the device."""
        for group, guard in self._joined(pool):
            guard.audit_slots(blocks)
            self._add_violations(group, guard.drain(), report)

    def verify(
        self, step: int, request_ids: Sequence[str], batch: Batch, accesses: Iterable[StateAccess]
    ) -> StateStep:
        """After the engine has put each state in place. `join` before the forward, which rewrites them.

        The groups run beside each other, and so does what an iterator launches to make each access.
        """
        self.join()
        self._forwards += 1
        self._checks[self._forwards % _STEPS_TO_KEEP_NAMES] = step, request_ids
        result, remaining = StateStep(batch, request_ids), iter(accesses)
        for guard, stream in zip(self._guards, self._streams, strict=True):
            with stream:
                result.accesses.append(access := next(remaining))
                if access.copied_from is not None:
                    guard.copy_slots(access.copied_from, access.reads)
                result.masks.append(guard.verify(batch, access.reads))
        return result

    def record(self, step: StateStep) -> None:
        """`join` before anything writes to a state or to the batch."""
        with self._streams[0]:
            for guard, access in zip(self._guards, step.accesses, strict=True):
                guard.record(step.batch, access.writes)
                if access.also_writes is not None:
                    guard.record(step.batch, access.also_writes)
                if access.checkpoints.numel():
                    guard.checkpoint(access.checkpoints)
                if access.copied_to is not None:
                    guard.copy_slots(access.checkpoints, access.copied_to)
            lengths = step.batch.prefix_lens.clamp(min=0).where(torch.stack(step.masks).any(0), -1)
            step.damaged_lengths = lengths.to("cpu", non_blocking=True)
            if self._device.type == "cuda":
                step.recorded = torch.accelerator.current_stream(self._device).record_event()

    def join(self) -> None:
        for stream in self._streams:
            stream.join()

    def report(self, number: int, step: StateStep) -> Report | None:
        if step.damaged_lengths is None:  # the forward has failed
            return None
        if step.recorded is not None:
            step.recorded.synchronize()
        report = Report(number)
        for request_id, length in zip(step.request_ids, step.damaged_lengths.tolist(), strict=True):
            if length >= 0:
                # Every forward is preceded by a check, so only this one can have read the damage.
                report.add_damage(request_id, Damage(max(length - 1, 0), number - 1))
        for group, guard in zip(self._groups, self._guards, strict=True):
            self._add_violations(group, guard.poll(), report)
        return report if report.has_findings else None

    def _joined(self, pool: int) -> list[tuple[StateGroup, StateGuard]]:
        self.join()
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
        described = EngineViolation(
            **{each.name: getattr(violation, each.name) for each in fields(Violation)},
            request_id=name,
            layers=tuple(layers or group.layers),
            affected=() if name is None else (name,),
        )
        block = None if violation.slot is None else Block(group.pool, violation.slot)
        report.violations.append((self._rank, block, described))
        report.add_evidence((self._rank, block), self._place._replace(group_layers=len(group.layers)))
        report.counts["violations_found"] += violation.count
