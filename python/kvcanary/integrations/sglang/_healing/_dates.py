"""When damage came. A Guard dates a page by its newest sample, and most of ours here have only one slot."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch

from kvcanary.engine._report import Report
from kvcanary.engine._results import EngineViolation
from kvcanary.guard._results import Reason
from kvcanary.integrations.sglang._healing._checks import Holding

Slot = tuple[int, int]
"""A pool, and one of our pages in it."""


def _by_stretch(found: Mapping[Slot, EngineViolation]) -> dict[Slot, int]:
    """Neighbouring slots that are damaged in the same sources are one event, which came after each was last intact."""
    joint: dict[Slot, int] = {}
    for _, pairs in itertools.groupby(
        enumerate(sorted(found)), lambda each: (each[1][0], each[1][1] - each[0], found[each[1]].sources)
    ):
        slots = [slot for _, slot in pairs]
        joint |= dict.fromkeys(slots, max(found[slot].last_good_step or 0 for slot in slots))
    return joint


def refine(reports: Sequence[Report], holdings: Iterable[Holding]) -> None:
    """Makes the dates of one rank's verdicts as late as its violations allow. `holdings` have all been audited."""
    if any(report.counts["violations_dropped"] for report in reports):
        return
    sampled: dict[Slot, EngineViolation] = {}
    certain: dict[Slot, int] = {}
    """All but bytes is checked at every step, so it was right until it was first found wrong."""
    slots_of: dict[str | None, set[Slot]] = defaultdict(set)
    dates_of: dict[str | None, list[int]] = defaultdict(list)
    for _, block, found in itertools.chain.from_iterable(report.violations for report in reports):
        if block is None or found.page is None:
            dates_of[found.request_id].append(found.step - 1)
            continue
        slots_of[found.request_id].add(slot := (block.pool, found.page))
        if Reason.BYTES in found.reasons:
            sampled.setdefault(slot, found)
        else:
            certain.setdefault(slot, found.step - 1)
    dates = certain | {
        slot: min(date, certain.get(slot, date)) for slot, date in _by_stretch(sampled).items()
    }
    damaged = {name for report in reports for name in report.requests}
    for prefix in (holding.prefix for holding in holdings if holding.prefix.request_id in damaged):
        for pool, table in enumerate(prefix.tables):
            slots_of[prefix.request_id] |= dates.keys() & zip(
                itertools.repeat(pool), torch.as_tensor(table).tolist()
            )
    for report in reports:
        for name, damage in report.requests.items():
            earliest = min([*dates_of[name], *(dates[slot] for slot in slots_of[name])], default=0)
            report.requests[name] = damage._replace(last_good_step=max(damage.last_good_step, earliest))
