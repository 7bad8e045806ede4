"""Gathers the evidence on one group's bad blocks, in bounded time: the engine's tokens wait for it."""

import socket
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import torch

from kvcanary.engine._arrivals import Arrivals
from kvcanary.engine._budget import Budget
from kvcanary.engine._content import read_content
from kvcanary.engine._evidence import Content, Evidence
from kvcanary.engine._groups import Block, LayerGroup
from kvcanary.guard._alerts import RateLimitedLog
from kvcanary.guard._results import Reason, Violation

BLOCKS_READ_PER_REPORT = 4
_REMEMBERED = 4096


def place_of(device: torch.device, group_layers: int) -> Evidence:
    """The GPU is named as `nvidia-smi -L` writes it."""
    gpu = f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None
    return Evidence(socket.gethostname(), gpu, group_layers)


def _most_telling(violations: Sequence[Violation]) -> Violation:
    """An overwritten stretch may cover only a part of the slots at its ends."""
    changed = [each for each in violations if each.reasons == Reason.BYTES] or violations
    widest = max(len(each.sources) for each in changed)
    candidates = [each for each in changed if len(each.sources) == widest]
    return candidates[len(candidates) // 2]


def _identity(violation: Violation) -> object:
    date = violation.last_good_step if violation.reasons == Reason.BYTES else violation.step
    return violation.key, violation.expected, violation.found, date


class Inspector:
    def __init__(self, group: LayerGroup, budget: Budget) -> None:
        self._group, self._budget, self.arrivals = group, budget, Arrivals(group)
        self._place = place_of(group.first_view.device, len(group.layers))
        self._known: OrderedDict[object, Evidence] = OrderedDict()
        """Damage that stays in the cache is found at every step, and looked at once."""
        self._failures = RateLimitedLog(
            "the evidence on a finding could not be gathered: %s", "%d more findings have no evidence"
        )

    def inspect(self, violations: Iterable[tuple[Block | None, Violation]]) -> dict[Block | None, Evidence]:
        evidence: dict[Block | None, Evidence] = {}
        changed: dict[Block | None, list[Violation]] = {}
        for block, violation in violations:
            evidence[block] = self._place
            if violation.reasons in (Reason.BYTES, Reason.NON_FINITE):
                changed.setdefault(block, []).append(violation)
        try:
            evidence |= self._explain(changed)
        except Exception as error:  # such as a device with no memory to spare. Healing does without
            self._failures([repr(error)], False)
        return evidence

    def _explain(self, changed: dict[Block | None, list[Violation]]) -> dict[Block | None, Evidence]:
        chosen = {block: _most_telling(found) for block, found in changed.items()}
        keys = {block: _identity(violation) for block, violation in chosen.items()}
        new = [block for block, key in keys.items() if key not in self._known]
        origins = self.arrivals.origins([chosen[block] for block in new])
        for count, (block, origin) in enumerate(zip(new, origins, strict=True)):
            slots = len({violation.slot for violation in changed[block]})
            content = self._read(chosen[block], slots) if count < BLOCKS_READ_PER_REPORT else None
            self._known[keys[block]] = self._place._replace(origin=origin, content=content)
        evidence = {block: self._known[key] for block, key in keys.items()}
        while len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        return evidence

    def _read(self, violation: Violation, changed_slots: int) -> Content | None:
        if violation.reasons != Reason.BYTES or not self._budget.has_time():
            return None
        with self._budget.spending():
            return read_content(self._group, violation, changed_slots)
