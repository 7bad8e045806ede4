"""The Prometheus page of `kvcanary probe --every`."""

import re
from collections.abc import Callable
from typing import Any

try:
    from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server
except ImportError as error:
    raise ImportError(
        "--metrics needs prometheus_client: install kvcanary with its `metrics` extra"
    ) from error

from kvcanary.consistency import Verdict
from kvcanary.consistency._probe_report import Round

_RESULTS = (*(verdict.value for verdict in Verdict), "error")


def serve(address: str) -> Callable[[Round], None]:
    """Serves until the process ends. Gives the function that records a round."""
    parts = re.fullmatch(r"(?:\[?([^\[\]/]+?)\]?:)?([0-9]{1,5})", address)
    if not parts or not 0 < int(parts[2]) < 65536:
        raise ValueError(f"--metrics: expected PORT or HOST:PORT, got {address!r}")
    registry = CollectorRegistry()
    named: dict[str, Any] = {"namespace": "kvcanary_probe", "registry": registry}
    rounds = Counter("rounds", "Rounds, by how they ended.", ["result"], **named)
    last = Gauge("last_result", "1 for how the last round ended, 0 for the others.", ["result"], **named)
    when = Gauge("last_round_timestamp_seconds", "When the last round began.", **named)
    gap = Gauge(
        "gap_nats", "How far cached answers were from uncached ones in the last round.", ["prompt"], **named
    )
    bound = Gauge("bound_nats", "The greatest gap that passed in the last round.", ["prompt"], **named)
    for name in _RESULTS:
        # A series that first appears at 1 shows no increase, and would raise no alert.
        rounds.labels(name)
        last.labels(name)

    def record(result: Round) -> None:
        ending = "error" if result.failed else result.verdict.value
        for name in _RESULTS:
            last.labels(name).set(name == ending)
        when.set(result.started)
        gap.clear()
        bound.clear()
        for number, outcome in enumerate(result.outcomes, 1):
            if outcome.gap is not None and outcome.bound is not None:
                gap.labels(number).set(outcome.gap)
                bound.labels(number).set(outcome.bound)
        rounds.labels(ending).inc()

    try:
        start_http_server(int(parts[2]), parts[1] or "127.0.0.1", registry)
    except OSError as error:
        raise ValueError(f"--metrics: cannot listen on {address}: {error.strerror}") from None
    return record
