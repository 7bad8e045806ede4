"""The frozen known answers, through the oracle and through the kernels."""

import json
from pathlib import Path

import pytest
import torch

import canary_calls as calls
import kvcanary
import oracle
from guard_calls import exported_rows
from kvcanary import ops

VECTORS = json.loads((Path(__file__).parents[1] / "vectors.json").read_text())


def words(name):
    return [oracle.signed(int(word, 16)) for word in VECTORS[name]]


def example_sources(device):
    values = [[[(31 * s + 7 * n + i) % 256 for i in range(32)] for n in range(6)] for s in range(2)]
    return torch.tensor(values, dtype=torch.uint8, device=device)


def test_the_oracle_gives_the_known_answers():
    assert {key: f"{oracle.mix(int(key, 16)):016x}" for key in VECTORS["mix"]} == VECTORS["mix"]
    assert f"{oracle.digest(bytes(range(1, 21))):016x}" == VECTORS["digest_of_bytes_1_to_20"]
    assert oracle.signed(oracle.anchor(5)) == words("prev_with_identity_5")[0]
    assert oracle.signed(oracle.link(101, 0, oracle.anchor())) == words("prev")[1]


@pytest.mark.parametrize(
    ("mode", "kv"), [("ALL", words("kv_all")), ("PARTIAL", words("kv_partial")), ("NONE", [0] * 5)]
)
def test_write_gives_the_known_records(device, mode, kv):
    context = calls.make_context(
        device, 6, map(calls.source, example_sources(device)), mode=ops.RealKvHashMode[mode]
    )
    calls.write(context, [(-1, [(p + 1, token, p, 0, 0) for p, token in enumerate(VECTORS["tokens"])])])
    assert calls.records(context)[1:] == [
        list(record) for record in zip(VECTORS["tokens"], range(5), words("prev"), kv, strict=True)
    ]


@pytest.mark.parametrize(("identity", "prev"), [(0, "prev"), (5, "prev_with_identity_5")])
def test_the_guard_gives_the_known_records(device, identity, prev):
    guard = kvcanary.Guard({f"s{s}": view[:, None] for s, view in enumerate(example_sources(device))})
    fields = {
        "block_table": [[1, 2, 3, 4, 5]],
        "prefix_lens": [0],
        "query_starts": [0, 5],
        "tokens": VECTORS["tokens"],
        "positions": [0, 1, 2, 3, 4],
        "slots": [1, 2, 3, 4, 5],
        "identities": [identity],
    }
    guard.record(kvcanary.Batch(**{name: calls.longs(value, device) for name, value in fields.items()}))
    expected = zip(VECTORS["tokens"], range(5), words(prev), words("kv_all"), [identity] * 5, strict=True)
    assert [tuple(row[:5]) for row in exported_rows(guard, [1, 2, 3, 4, 5])] == list(expected)


def test_a_digest_pads_to_16_bytes(device):
    data = torch.arange(1, 21, dtype=torch.uint8, device=device).expand(2, 20)
    context = calls.make_context(device, 2, [calls.source(data)])
    calls.write(context, [calls.sequence([1])])
    assert calls.records(context)[1][3] == oracle.signed(
        oracle.mix(int(VECTORS["digest_of_bytes_1_to_20"], 16))
    )
