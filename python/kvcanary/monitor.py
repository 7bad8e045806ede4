"""Gets a Guard's findings to an operator's tools: JSON lines and Prometheus."""

import dataclasses
import os
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

from kvcanary._arguments import expect_integer
from kvcanary._lines import LineWriter
from kvcanary.engine._metrics import HELP
from kvcanary.guard._guard import Guard
from kvcanary.guard._results import Stats, Violation, reason_names

if TYPE_CHECKING:
    from prometheus_client.core import CounterMetricFamily

__all__ = ["JsonLines", "PrometheusCollector"]

_FORMAT_VERSION = 1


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

    A scrape touches no device. The collector keeps no Guard, and so no cache, alive. Collectors of different
    ranks can share a registry.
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

    def describe(self) -> Iterator["CounterMetricFamily"]:
        """No names, or a registry would refuse a second collector, though its `rank` differs."""
        return iter(())

    def collect(self) -> Iterator["CounterMetricFamily"]:
        for reference in self._latest:
            if guard := reference():
                self._latest[reference] = guard.stats(wait=False)
        totals: Counter[str] = Counter()
        for stats in self._latest.values():
            totals.update(dataclasses.asdict(stats))
        for name, total in totals.items():
            family = self._family(f"kvcanary_{name}", HELP[name], labels=["rank"])
            family.add_metric([self._rank], total)
            yield family
