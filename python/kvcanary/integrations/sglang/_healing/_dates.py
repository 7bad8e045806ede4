"""When damage came. A Guard dates a page by its newest sample, and our pages here have only one slot."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import torch

from kvcanary.engine._report import Report
from kvcanary.guard._results import Reason, Violation
from kvcanary.integrations.sglang._healing._checks import Holding

_DATED = Reason.BYTES | Reason.NON_FINITE


def _by_stretch(dates: Mapping[int, int]) -> dict[int, int]:
    """Neighbouring slots that are found damaged together are one event, which came after each was last intact."""
    joint = {}
    for _, pairs in itertools.groupby(enumerate(sorted(dates)), lambda pair: pair[1] - pair[0]):
        slots = [slot for _, slot in pairs]
        joint |= dict.fromkeys(slots, max(dates[slot] for slot in slots))
    return joint


def _is_dated(violation: Violation) -> bool:
    return violation.last_good_step is not None and not violation.reasons & ~_DATED


def refine(reports: Sequence[Report], holdings: Iterable[Holding]) -> None:
    """Makes the dates of one rank's verdicts as late as its violations allow. `holdings` have all been audited."""
    if any(report.counts["violations_dropped"] for report in reports):
        return
    dates: list[dict[int, int]] = [{}, {}]
    undated = set()
    for _, block, found in itertools.chain.from_iterable(report.violations for report in reports):
        if block is None or found.slot is None or not _is_dated(found):
            undated.add(found.request_id)
            if block is not None and found.slot is not None:
                dates[block.pool][found.slot] = dates[block.pool].get(found.slot, 0)
        else:
            dates[block.pool].setdefault(found.slot, found.last_good_step or 0)
    dates = [_by_stretch(of_pool) for of_pool in dates]
    damaged = {name for report in reports for name in report.requests} - undated
    held: dict[str, list[int]] = {}
    for holding in holdings:
        if (name := holding.prefix.request_id) in damaged:
            for table, of_pool in zip(holding.prefix.tables, dates, strict=False):
                bad = of_pool.keys() & torch.as_tensor(table).tolist()
                held.setdefault(name, []).extend(of_pool[slot] for slot in bad)
    for report in reports:
        for name, damage in report.requests.items():
            date = max(damage.last_good_step, min(held.get(name, ()), default=0))
            report.requests[name] = damage._replace(last_good_step=date)
