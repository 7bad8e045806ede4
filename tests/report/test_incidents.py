"""From lines to incidents: what belongs together, and what other lines add to a cause."""

import pytest
import torch

import guard_calls as calls
from kvcanary import Guard
from kvcanary.monitor import JsonLines
from report.lines import BIT, START, damage, event, flip, write
from report.server import incidents_in

NAN = {"reasons": ["non_finite"], "content": None}
LOADED = {"origin": "offloaded", "slots": [32, 33]}
WHOLE = LOADED | {"group_layers": 1}
ZEROS = {"content": "zeros"}


@pytest.fixture
def incidents(tmp_path):
    return lambda *lines: incidents_in(write(tmp_path / "log", *lines))


def test_the_reach_of_an_incident_over_ranks_and_hosts(tmp_path):
    first = write(
        tmp_path / "first",
        damage(0, **ZEROS),
        damage(0, rank=1, gpu="GPU-2", layers=[4], **ZEROS),
        event("healed", 1, request_id="a"),
        event("healed", 1, request_id="heir"),
        damage(400, page=9, **ZEROS),
        event("failed", 401, request_id="a", cause="it has been hit 3 times"),
        event("kept_outside", 401, keeper="TheConnector"),
    )
    second = write(
        tmp_path / "second", damage(900, run="r2", host="node2", gpu="GPU-3", request_id="b", **ZEROS)
    )
    (incident,) = incidents_in(second, first, first)
    assert incident.pop("next")[1:] == ["Empty TheConnector, which may still hold damage."]
    assert incident == {
        "cause": "write",
        "meaning": "a stray or late write, or a skipped copy",
        "evidence": ["whole rows hold zeros, in 3 pages"],
        "start": START,
        "end": START + 900,
        "requests": {"healed": ["heir"], "failed": ["a"], "logged": ["b"]},
        "pages": 3,
        "layers": [3, 4],
        "hosts": ["node1", "node2"],
        "gpus": ["GPU-1", "GPU-2", "GPU-3"],
        "ranks": [0, 1],
        "engines": ["vLLM 0.35"],
        "models": ["m"],
        "bits": [],
    }


def test_the_flipped_bit(incidents):
    (incident,) = incidents(flip(), event("worn_out", 1, page=2, retired=True))
    assert incident["bits"] == [BIT]
    assert incident["evidence"][1:] == [
        "bit 6 of byte 9 in slot 37 of 'layers.3.k' went from 0 to 1",
        "1 block went bad three times: 2",
    ]


CASES = {
    "a start alone": ([event("started"), event("of a later release")], []),
    "a long quiet": ([flip(), flip(601)], ["hardware", "hardware"]),
    "two GPUs": ([flip(), flip(1, gpu="GPU-2")], ["hardware", "hardware"]),
    "two models": ([damage(**ZEROS), damage(1, run="r2", model="n", **ZEROS)], ["write", "write"]),
    "two causes at once": ([flip(), damage(1, reasons=["chain"], content=None)], ["hardware", "tables"]),
    "the same damage, read by another": ([damage(), damage(1, step=9, request_id="b")], ["unknown"]),
    "the same address again": ([damage(), damage(1, step=9, last_good_step=8)], ["hardware"]),
    "the same address in another run": ([damage(), damage(1, run="r2", last_good_step=8)], ["unknown"] * 2),
    "a row where a bit has flipped": ([flip(), damage(9000, slots=[90])], ["hardware", "hardware"]),
    "a row on another GPU": ([flip(), damage(9000, gpu="GPU-2")], ["hardware", "unknown"]),
    "unseen bytes in the same step": ([damage(**ZEROS), damage(page=3, content=None)], ["write"]),
    "unseen bytes in another step": ([damage(**ZEROS), damage(step=6, content=None)], ["write", "unknown"]),
    "unseen bytes beside a bit": ([flip(), damage(page=3, content=None)], ["hardware", "unknown"]),
    "one slot after a transfer": ([damage(origin="offloaded")], ["unknown"]),
    "one page after a load, on two ranks": ([damage(**LOADED), damage(rank=1, **LOADED)], ["unknown"]),
    "two pages alike after a load": (
        [damage(**LOADED), damage(page=3, content=None, **LOADED)],
        ["transport"],
    ),
    "two pages unlike after a load": ([damage(**LOADED), damage(page=3, layers=[5], **LOADED)], ["unknown"]),
    "every layer after a load": ([damage(**WHOLE), damage(page=3, **WHOLE)], ["unknown"]),
    "bytes and records": ([damage(reasons=["bytes", "token"], content=None)], ["unknown"]),
    "NaN before the bit that made it": ([damage(**NAN), flip(5, step=90)], ["hardware"]),
    "NaN long before a bit": ([damage(**NAN), flip(5000)], ["model", "hardware"]),
    "NaN beside another's damage": ([damage(**NAN), flip(5, request_id="b")], ["unknown", "hardware"]),
    "NaN that a healing cures": ([damage(**NAN), event("healed", 1, request_id="a")], ["unknown"]),
    "a healing with no finding": ([event("healed", request_id="a")], ["unknown"]),
    "a guard that is off": ([flip(), event("switched_off", 1, cause="ours")], ["hardware", "guard_off"]),
}


@pytest.mark.parametrize("case", CASES)
def test_causes(incidents, case):
    lines, causes = CASES[case]
    assert [incident["cause"] for incident in incidents(*lines)] == causes


@pytest.mark.parametrize(("fault", "cause"), [("zeros", "write"), ("noise", "unknown"), ("token", "tables")])
def test_version_1_lines_of_a_real_guard(tmp_path, fault, cause):
    cache = {f"layer{layer}.k": torch.randn(8, 16, 32) for layer in (6, 7)}
    guard = Guard(cache, on_violation=JsonLines(tmp_path / "log", rank=3))
    guard.record(calls.prefill("cpu", [2, 3], 16))
    batch = calls.reading("cpu", ([2, 3], 32), request_ids=[42])
    if fault == "token":
        batch.history = torch.full((1, 32), 987654321)
    else:
        for view in cache.values():
            view[2:4] = 0 if fault == "zeros" else view[4:6]
    guard.audit(batch)
    guard.drain()
    (incident,) = incidents_in(tmp_path / "log")
    assert (incident["cause"], incident["pages"], incident["ranks"]) == (cause, 2, [3])
    assert (incident["requests"]["logged"], incident["layers"]) == (
        ["42"],
        [] if fault == "token" else [6, 7],
    )
    assert "987654321" not in str(incident)


@pytest.mark.parametrize(("layers", "cause"), [([0, 2], "write"), ([2], "unknown")])
def test_a_recurrent_state(incidents, layers, cause):
    (incident,) = incidents(damage(part="state", layers=layers, group_layers=2, origin=None, content=None))
    assert incident["cause"] == cause
    assert "recurrent state" in incident["evidence"][0]


def test_damaged_weights_and_the_requests_that_they_failed(incidents):
    (incident,) = incidents(
        event("weights_damaged", rank=0, gpu=None, step=9, sources=["norm.weight"]),
        event("failed", 1, request_id="a", cause="the weights that compute it are damaged"),
    )
    assert (incident["cause"], incident["requests"]["failed"]) == ("weights", ["a"])
