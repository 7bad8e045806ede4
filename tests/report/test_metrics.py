"""The metrics of the toy server, and that the examples and the manual name those that exist."""

import re
from pathlib import Path

import torch
from prometheus_client import REGISTRY, CollectorRegistry

from kvcanary import Guard
from kvcanary.engine._metrics import HELP, Metrics
from kvcanary.monitor import PrometheusCollector
from report.server import Server

ROOT = Path(__file__).parents[2]


def test_series_start_at_zero_and_count_each_page_once(tmp_path):
    server, metrics = Server(tmp_path / "log", "log"), Metrics(model := 'a"}\n\\', 1)

    def update():
        metrics.update(server.totals())
        series = [
            ("findings_total", {"reason": "bytes"}),
            ("findings_total", {"reason": "token"}),
            ("layer_findings_total", {"layer": "2"}),
            ("layer_findings_total", {"layer": "3"}),
            ("flipped_bits_total", {}),
            ("guard_on", {"mode": "log"}),
        ]
        server_labels = {"model_name": model, "engine": "1"}
        return [
            REGISTRY.get_sample_value(f"kvcanary_{name}", server_labels | labels) for name, labels in series
        ]

    request = server.start("a")
    assert update() == [0, 0, 0, 0, 0, 1]
    server.flip((2, "v"), request.pages[0], 1, 3)
    request.tokens[20] = 7
    for _ in range(3):
        server.decode(request)
        assert update() == [1, 1, 1, 0, 1, 1]
    server.supervisor.findings.count({"faults": 1})
    assert update()[-1] == 0


def test_a_counter_never_falls():
    metrics, seen = Metrics("falls", 0), []
    for total in (2, 1, 2, 3):
        metrics.update([("violations_found", None, total)])
        seen.append(
            REGISTRY.get_sample_value(
                "kvcanary_violations_found_total", {"model_name": "falls", "engine": "0"}
            )
        )
    assert seen == [2, 2, 2, 3]


def test_two_collectors_share_a_registry():
    registry, guards = (
        CollectorRegistry(auto_describe=True),
        [Guard({"k": torch.ones(2, 4, 8)}) for _ in "ab"],
    )
    for rank, guard in enumerate(guards):
        registry.register(PrometheusCollector(guard, rank=rank))
    assert [registry.get_sample_value("kvcanary_steps_total", {"rank": rank}) for rank in "01"] == [0, 0]


def test_the_examples_and_the_manual_agree_with_the_code(tmp_path):
    exported = {name for name, _, _ in Server(tmp_path / "log").totals()}
    assert exported == set(HELP)
    names = {f"kvcanary_{name}{'' if name == 'guard_on' else '_total'}" for name in exported}
    texts = {
        name: (ROOT / "examples/monitoring" / name).read_text() for name in ("alerts.yml", "grafana.json")
    }
    for text in texts.values():
        assert set() < set(re.findall(r"kvcanary_\w+", text)) <= names
    alerts = set(re.findall(r"alert: (\w+)", texts["alerts.yml"]))
    assert set(re.findall(r"Kvcanary\w+", (ROOT / "docs/runbook.md").read_text())) == alerts
