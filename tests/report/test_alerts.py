"""The alert rules and the dashboard's queries, under promtool and in a Prometheus that scrapes toy servers."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pytest
import torch
from prometheus_client import REGISTRY, CollectorRegistry, Gauge, start_http_server

from kvcanary import Guard
from kvcanary.engine._metrics import Metrics
from kvcanary.monitor import PrometheusCollector
from report.server import Server

EXAMPLES = Path(__file__).parents[2] / "examples/monitoring"


def needs(program):
    """ci/engines has fetched the programs, so there a missing one is a failure."""
    is_missing = not shutil.which(program) and not os.environ.get("KVCANARY_ALERT_TESTS")
    return pytest.mark.skipif(is_missing, reason=f"needs {program} on PATH")


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs("promtool")
def test_promtool_accepts_every_rule():
    count = (rules := EXAMPLES / "alerts.yml").read_text().count("alert:")
    assert f"{count} rules found" in promtool("check", "rules", "--lint-fatal", rules)


@needs("promtool")
def test_alerts_that_wait_fire_in_time_and_damage_clears(tmp_path):
    series = {
        'vllm:num_requests_running{instance="unguarded"}': "0x30",
        'kvcanary_steps_total{instance="blind"}': "0+2000x30",
        'kvcanary_slots_checked_total{instance="blind"}': "0x30",
        'kvcanary_findings_total{instance="hit"}': "0 1x30",
    }
    firing = {"3m": ["Damage"], "8m": ["Damage", "NotChecking"], "20m": ["NotChecking", "Missing"]}
    questions = [
        {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": moment,
            "exp_samples": [{"labels": f'{{alertname="Kvcanary{name}"}}', "value": 1} for name in names],
        }
        for moment, names in firing.items()
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": questions}
    (path := tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": [str(EXAMPLES / "alerts.yml")], "tests": [test]})
    )
    assert "SUCCESS" in promtool("test", "rules", path)


def one_bit(server, request):
    server.flip((1, "k"), request.pages[0], 0, 0)
    server.decode(request)


def wrong_token(server, request):
    request.tokens[0] = 7
    server.decode(request)


def count(**increments):
    return lambda server, _: server.supervisor.findings.count(increments)


STORIES = {
    "healthy": ("heal", count(steps=2000, slots_checked=1), set()),
    "healed": ("heal", wrong_token, {"Damage"}),
    "flipped": ("heal", one_bit, {"Damage", "Hardware"}),
    "failed": ("fail", wrong_token, {"Damage", "RequestsFailed"}),
    "logged": ("log", wrong_token, {"Damage", "DamageServed"}),
    "off": ("heal", count(faults=1), {"GuardOff"}),
    "blind": ("heal", count(steps=2000), {"NotChecking"}),
}
"""By server: its mode, what happens to it, and the alerts that follow."""


def page_of(model):
    class OneServer:
        def collect(self):
            for family in REGISTRY.collect():
                family.samples = [each for each in family.samples if each.labels.get("model_name") == model]
                yield family

    registry = CollectorRegistry()
    registry.register(OneServer())
    return registry


def eventually(ask, holds):
    deadline, answer = time.monotonic() + 60, None
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.HTTPError):
            if holds(answer := ask()):
                break
        time.sleep(0.2)
    return answer


@contextlib.contextmanager
def prometheus(folder, pages):
    """Yields a function that gives a query's series."""
    with contextlib.ExitStack() as stack:
        targets = []
        for name, registry in pages.items():
            http, _ = start_http_server(0, "127.0.0.1", registry)
            stack.callback(http.shutdown)
            targets.append({"targets": [f"127.0.0.1:{http.server_port}"], "labels": {"instance": name}})
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(EXAMPLES / "alerts.yml")],
            "scrape_configs": [{"job_name": "llm", "static_configs": targets}],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        command = ["prometheus", "--config.file=prometheus.yml", f"--web.listen-address={address}"]
        stack.callback(stack.enter_context(subprocess.Popen(command, cwd=folder)).kill)
        client = stack.enter_context(httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False))
        yield (
            lambda text: (
                client.get("/query", params={"query": text}).raise_for_status().json()["data"]["result"]
            )
        )


@needs("prometheus")
def test_each_alert_fires_for_its_server_alone_and_each_panel_has_data(tmp_path):
    servers = {name: Server(tmp_path / name, mode) for name, (mode, _, _) in STORIES.items()}
    metrics, pages = {name: Metrics(name, 0) for name in servers}, {name: page_of(name) for name in servers}
    pages |= {"unguarded": CollectorRegistry(), "two ranks": CollectorRegistry(auto_describe=True)}
    for name in ("healthy", "unguarded"):
        Gauge("vllm:num_requests_running", "", registry=pages[name])
    for rank in range(2):
        pages["two ranks"].register(PrometheusCollector(Guard({"k": torch.ones(2, 4, 8)}), rank=rank))
    for name, server in servers.items():
        metrics[name].update(server.totals())
    with prometheus(tmp_path, pages) as query:
        assert len(eventually(lambda: query("up == 1"), lambda up: len(up) == len(pages))) == len(pages)
        assert len(query('kvcanary_steps_total{instance="two ranks"}')) == 2
        for name, (_, happen, _) in STORIES.items():
            happen(servers[name], servers[name].start("a"))
            metrics[name].update(servers[name].totals())

        def alerts():
            return {(each["metric"]["instance"], each["metric"]["alertname"]) for each in query("ALERTS")}

        expected = {
            (name, f"Kvcanary{alert}") for name, (_, _, follow) in STORIES.items() for alert in follow
        }
        expected.add(("unguarded", "KvcanaryMissing"))
        assert eventually(alerts, expected.__le__) == expected
        assert {alert for _, alert in expected} == set(
            re.findall(r"alert: (\w+)", (EXAMPLES / "alerts.yml").read_text())
        )
        for panel in json.loads((EXAMPLES / "grafana.json").read_text())["panels"]:
            for target in panel["targets"]:
                assert query(re.sub(r"\$__\w+", "5m", target["expr"]).replace("$instance", ".*")), panel[
                    "title"
                ]
