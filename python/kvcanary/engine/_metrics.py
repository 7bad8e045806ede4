"""The Prometheus metrics of a guarded server. docs/report.md lists them."""

import functools
from typing import Any

from kvcanary.engine._tally import Totals

SECONDS_BETWEEN_UPDATES = 1.0

HELP = {
    "steps": "Steps, and calls of verify.",
    "slots_recorded": "New tokens recorded.",
    "slots_checked": "Records compared.",
    "slots_skipped": "Slots that had nothing to compare.",
    "slots_without_history": "Slots whose token was not compared.",
    "bytes_checked": "KV bytes hashed and compared.",
    "bytes_skipped": "KV bytes left to another turn of the scrub.",
    "violations_found": "Violations, repeats included.",
    "violations_dropped": "Violations found while the log was full.",
    "hits_audited": "Audits of requests that took over cached pages.",
    "exits_audited": "Audits of requests that finished or were preempted.",
    "requests_healed": "Requests that were recomputed after damage.",
    "requests_failed": "Requests that were ended with an error after damage.",
    "pages_unverified": "Pages that came from outside with no records, and were taken as they came.",
    "faults": "Faults in kvcanary itself. Each has switched a guard off.",
    "findings": "Bad pages, by reason.",
    "layer_findings": "Pages whose bytes were wrong, by layer.",
    "flipped_bits": "Bad pages in which one flipped bit was located.",
    "blocks_worn_out": "Blocks that have gone bad three times.",
    "weights_damaged": "Sealed weights and scales that have changed outside an update.",
    "guard_on": "1 while the KV cache is guarded, 0 once the guard has switched itself off.",
}
_OWN_LABELS = {"findings": ["reason"], "layer_findings": ["layer"], "guard_on": ["mode"]}


@functools.cache
def _metric(name: str) -> Any:
    """The client's own types, not a collector: only they reach a page that another process serves."""
    from prometheus_client import Counter, Gauge

    definition = f"kvcanary_{name}", HELP[name], ["model_name", "engine", *_OWN_LABELS.get(name, ())]
    return Gauge(*definition, multiprocess_mode="mostrecent") if name == "guard_on" else Counter(*definition)


class Metrics:
    """The series of one scheduler. `engine` is its data-parallel rank."""

    def __init__(self, model_name: str, engine: int) -> None:
        self._labels = model_name, str(engine)
        self._shown: dict[tuple[str, str | None], int] = {}

    def update(self, totals: Totals) -> None:
        for name, label, value in totals:
            shown = self._shown.get((name, label))
            if value == shown:
                continue
            series = _metric(name).labels(*self._labels, *([] if label is None else [label]))
            if name == "guard_on":
                series.set(value)
            else:
                # A total steps back when a violation that was counted turns out to be harmless.
                value = max(value, shown or 0)
                series.inc(value - (shown or 0))
            self._shown[name, label] = value
