"""Gets a Guard's findings to an operator's tools: JSON lines and Prometheus."""

import dataclasses
import os
import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

from kvcanary._arguments import expect_integer
from kvcanary._lines import LineWriter
from kvcanary.guard._guard import Guard
from kvcanary.guard._results import Stats, Violation, reason_names

if TYPE_CHECKING:
    from prometheus_client.core import CounterMetricFamily

__all__ = ["JsonLines", "PrometheusCollector"]

_FORMAT_VERSION = 1

_METRIC_HELP = {
    "steps": "Steps, and calls of verify.",
    "slots_recorded": "New tokens recorded.",
    "slots_checked": "Records compared.",
    "slots_skipped": "Slots that had nothing to compare.",
    "slots_without_history": "Slots whose token was not compared.",
    "bytes_checked": "KV bytes hashed and compared.",
    "bytes_skipped": "KV bytes left to another turn of the scrub.",
    "violations_found": "Violations, repeats included.",
    "violations_dropped": "Violations found while the log was full.",
}


class JsonLines:
    """An `on_violation` that appends one JSON object a line to a file or a text stream."""

    def __init__(self, target: str | os.PathLike[str] | TextIO, *, rank: int = 0) -> None:
        if not isinstance(target, str | os.PathLike) and not hasattr(target, "write"):
            raise TypeError(f"target: expected a path or a text stream, got {type(target).__name__}")
        expect_integer(rank, "rank", 0)
        self._lines = LineWriter(target)
        self._rank = int(rank)

    def __call__(self, violation: Violation) -> None:
        head = {"format_version": _FORMAT_VERSION, "time": time.time(), "rank": self._rank}
        fields = dataclasses.asdict(violation) | {"reasons": reason_names(violation.reasons)}
        del fields["last_good_step"], fields["key"]  # version 1 has neither
        self._lines.write(head | fields)


class PrometheusCollector:
    """The summed counters of some Guards, labelled `rank`, for `prometheus_client.REGISTRY.register`.

    A scrape touches no device. The collector keeps no Guard, and so no cache, alive.
    """

    def __init__(self, *guards: Guard, rank: int | str = 0) -> None:
        try:
            from prometheus_client.core import CounterMetricFamily
        except ImportError as error:
            raise ImportError(
                "PrometheusCollector needs prometheus_client, which kvcanary's `metrics` extra installs"
            ) from error
        if not guards:
            raise ValueError("guards: expected at least one Guard, got none")
        for guard in guards:
            if not hasattr(guard, "stats"):
                raise TypeError(f"guards: expected each Guard as an argument, got {type(guard).__name__}")
        self._family = CounterMetricFamily
        self._rank = str(rank)
        self._latest: dict[weakref.ref[Guard], Stats] = {
            weakref.ref(guard): guard.stats(wait=False) for guard in guards
        }

    def collect(self) -> Iterator["CounterMetricFamily"]:
        for reference in self._latest:
            if guard := reference():
                self._latest[reference] = guard.stats(wait=False)
        for name, help_text in _METRIC_HELP.items():
            family = self._family(f"kvcanary_{name}", help_text, labels=["rank"])
            family.add_metric([self._rank], sum(getattr(stats, name) for stats in self._latest.values()))
            yield family
