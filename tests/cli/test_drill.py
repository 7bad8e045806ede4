import contextlib
import json
from unittest import mock

import pytest
from typer.testing import CliRunner

import kvcanary
import kvcanary.logits
from kvcanary._drill.engine import Engine
from kvcanary.cli import app


def drill(*arguments):
    return CliRunner().invoke(app, ["drill", *arguments])


@pytest.mark.parametrize("period", [2, pytest.param(128, marks=pytest.mark.large)])
def test_every_fault_is_caught_in_time_and_healthy_traffic_is_silent(device, period):
    result = drill("--json", "--device", device.type, "--scrub-period", str(period))
    report = json.loads(result.stdout)
    assert [fault for fault in report["faults"] if not fault["caught"]] == []
    assert [scenario for scenario in report["healthy"] if not scenario["silent"]] == []
    assert [fault["number"] for fault in report["faults"]] == list(range(1, 42))
    assert all(
        fault["steps"] <= (period if fault["number"] in (1, 3, 4, 7, 36) else 1) for fault in report["faults"]
    )
    assert result.exit_code == 0


@contextlib.contextmanager
def only_records(guard, batch):
    yield mock.Mock()
    guard.record(batch)


def test_a_guard_that_checks_nothing_fails_the_drill(monkeypatch):
    monkeypatch.setattr(kvcanary.Guard, "step", only_records)
    for call in ("verify", "audit", "sweep", "restore_pages"):
        monkeypatch.setattr(kvcanary.Guard, call, lambda *arguments: None)
    monkeypatch.setattr(kvcanary.Guard, "compare_pages", lambda guard, pages, sources: pages < 0)
    for call in ("check", "audit"):
        monkeypatch.setattr(kvcanary.Seal, call, lambda *arguments: None)
    for call in ("verify", "record", "checkpoint", "audit_slots"):
        monkeypatch.setattr(kvcanary.StateGuard, call, lambda *arguments: None)
    monkeypatch.setattr(kvcanary.logits, "non_finite_rows", lambda logits: logits[:, 0] > 9)
    result = drill("--device", "cpu", "--scrub-period", "2")
    assert result.exit_code == 1
    # Those that are left show as new tokens are recorded.
    assert "5 of 41 faults caught, 0 of" in result.stdout


def test_a_false_alarm_fails_the_drill(monkeypatch):
    def after_a_false_alarm(engine):
        engine.guard.audit_pages([15])
        return engine.guard.drain()

    monkeypatch.setattr(Engine, "drain", after_a_false_alarm)
    result = drill("--device", "cpu", "--scrub-period", "2", "--json")
    assert result.exit_code == 1
    assert not any(scenario["silent"] for scenario in json.loads(result.stdout)["healthy"])


@pytest.mark.parametrize(
    "arguments", [("--device", "cuda:99"), ("--device", "[red]"), ("--scrub-period", "0")]
)
def test_bad_options(arguments):
    assert drill(*arguments).exit_code == 2
