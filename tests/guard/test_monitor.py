import gc
import io
import json
import weakref

import pytest
import torch
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import guard_calls as calls
from kvcanary import Guard, _native
from kvcanary.guard import _memory, _self_test
from kvcanary.monitor import JsonLines, PrometheusCollector

HOSTILE = 'v"}\n\\ {x="1'


def find_one_violation(pool, device, on_violation="log"):
    guard = Guard({HOSTILE: pool["v"]}, on_violation=on_violation)
    guard.record(calls.prefill(device, [2], 16))
    pool["v"][2, 5, 0] ^= 1
    guard.audit(calls.reading(device, ([2], 16), request_ids=[7]))
    return guard, guard.drain()[0]


def test_json_lines_append_to_a_file_or_a_stream(pool, device, tmp_path):
    path, stream = tmp_path / "violations.jsonl", io.StringIO()
    path.write_text("{}\n")
    _, violation = find_one_violation(pool, device, JsonLines(path, rank=3))
    JsonLines(stream, rank=3)(violation)
    earlier, line = path.read_text().splitlines()
    assert earlier == "{}"
    for text in (line, stream.getvalue()):
        fields = json.loads(text)
        assert fields.pop("time") > 0
        assert fields == {
            "format_version": 1,
            "rank": 3,
            "reasons": ["bytes"],
            "request": 7,
            "position": 5,
            "slot": 37,
            "page": 2,
            "sources": [HOSTILE],
            "step": 0,
            "count": 1,
            "expected": violation.expected,
            "found": violation.found,
        }


def test_a_line_torn_by_a_full_disk_does_not_take_the_next_with_it(pool, device, tmp_path):
    violation = find_one_violation(pool, device)[1]

    class FillsUp(io.StringIO):
        def write(self, text):
            if text and not self.getvalue():
                super().write(text[:9])
                raise OSError
            return super().write(text)

    to_stream = JsonLines(stream := FillsUp())
    with pytest.raises(OSError):  # noqa: PT011
        to_stream(violation)
    to_stream(violation)
    (path := tmp_path / "log").write_text('{"format_')
    JsonLines(path)(violation)
    for text in (stream.getvalue(), path.read_text()):
        torn, whole = text.splitlines()
        assert (torn, json.loads(whole)["slot"]) == ('{"format_', 37)


def test_a_bad_path_fails_at_once(tmp_path):
    with pytest.raises(FileNotFoundError):
        JsonLines(tmp_path / "missing" / "violations.jsonl")


def test_metrics_sum_the_guards_and_outlive_them(pool, device):
    guards = [find_one_violation(pool, device)[0] for _ in range(2)]
    registry = CollectorRegistry()
    registry.register(PrometheusCollector(*guards, rank=HOSTILE))
    reference = weakref.ref(guards.pop())
    gc.collect()
    assert reference() is None
    samples = [
        s
        for family in text_string_to_metric_families(generate_latest(registry).decode())
        for s in family.samples
    ]
    assert {sample.labels["rank"] for sample in samples} == {HOSTILE}
    values = {sample.name: sample.value for sample in samples}
    assert (values["kvcanary_violations_found_total"], values["kvcanary_bytes_checked_total"]) == (
        2,
        2 * 16 * 48,
    )


def test_counters_pass_32_bits(device):
    """The counters are first moved up, in the Guard's own memory, to just under 2^32."""
    memory = []

    def allocate(*sizes):
        memory.extend(_memory.allocate(*sizes))
        return tuple(memory)

    guard = _native.Guard({"k": torch.ones(64, 16, 8, device=device)}, [], 0, 0, 0, 1, False, True, allocate)
    guard.record(calls.prefill(device, range(64), 16))
    batch = calls.reading(device, (range(64), 777))
    guard.verify(batch)
    guard.publish_stats()
    counters = memory[0][:4096].view(torch.int64)
    counters[counters == 777] = 2**32 - 1
    guard.verify(batch)
    guard.publish_stats()
    counters.cpu()  # waits
    stats = guard.stats()
    assert (stats["slots_checked"], stats["bytes_skipped"]) == (2**32 + 776, (2**32 + 776) * 32)


def test_the_self_test_stops_a_guard_whose_kernels_do_not_fire(pool, monkeypatch):
    _self_test.self_test.cache_clear()
    monkeypatch.setattr(_native.Guard, "take", lambda *arguments: None)
    with pytest.raises(RuntimeError, match="self-test failed"):
        Guard(pool)


def test_bad_arguments_are_named(pool, tmp_path):
    with pytest.raises(TypeError, match="target: expected"):
        JsonLines(3)
    with pytest.raises(TypeError, match="rank: expected"):
        JsonLines(tmp_path / "log", rank=object())
    with pytest.raises(TypeError, match="guards: expected"):
        PrometheusCollector([Guard(pool)])
