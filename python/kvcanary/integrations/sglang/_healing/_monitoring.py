"""What SGLang's operator sees: events that name the server, and metrics on its own page."""

import threading
import time

from sglang.srt.runtime_context import get_observability, get_parallel, get_serving

from kvcanary.engine._events import Events
from kvcanary.engine._metrics import SECONDS_BETWEEN_UPDATES, Metrics
from kvcanary.engine._results import Findings
from kvcanary.engine._settings import Settings
from kvcanary.integrations.sglang._healing._support import SUPPORT


def make_events(settings: Settings, *, speaks: bool) -> Events:
    model = get_serving().served_model_name
    return Events("SGLang", settings.log_path, version=SUPPORT.version, model=model, speaks=speaks)


def export_metrics(events: Events, findings: Findings) -> None:
    """On one rank, since each has the totals of all. A thread writes them, so that no step does."""
    if not get_observability().enable_metrics:
        return
    metrics = Metrics(get_serving().served_model_name, get_parallel().dp_rank or 0)

    def keep_updating() -> None:
        while True:
            time.sleep(SECONDS_BETWEEN_UPDATES)
            metrics.update(events.tally.totals(findings.stats()))

    metrics.update(events.tally.totals(findings.stats()))
    threading.Thread(target=keep_updating, name="kvcanary-metrics", daemon=True).start()
