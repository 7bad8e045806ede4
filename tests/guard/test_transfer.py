"""Records travel with the data."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import canary_calls
import guard_calls as calls
from kvcanary import Guard, Reason

HERE = Path(__file__).parent


def test_a_copy_reads_all_its_sources_before_it_writes(guard, pool, device):
    for view in pool.values():
        view[[2, 3]] = view[[1, 2]]
    guard.copy_pages([1, 2], canary_calls.longs([2, 3], device))
    guard.audit(calls.reading(device, ([2, 3], 20)))
    assert (guard.drain(), guard.stats().slots_checked) == ([], 20)


def test_a_reserved_page_stays_reserved_and_passes_nothing_on(guard, device):
    guard.copy_pages([1, 0], [0, 2])
    guard.free_pages([0])
    guard.verify(calls.reading(device, ([0], 1), ([2], 1)))
    assert [v.reasons for v in guard.drain()] == [Reason.RESERVED_PAGE, Reason.UNWRITTEN]


def test_wild_pages_in_a_tensor_are_reported_each_time(guard, device):
    for _ in range(2):
        guard.copy_pages(canary_calls.longs([64, 1], device), canary_calls.longs([5, -2], device))
        assert sorted((v.reasons, v.found) for v in guard.drain()) == [(Reason.RANGE, -2), (Reason.RANGE, 64)]


def test_offloaded_pages_are_checked_on_the_host(guard, pool):
    host = {name: view[[1, 2]].cpu() for name, view in pool.items()}
    host_guard = Guard(host)
    host_guard.restore_pages([0, 1], guard.export_pages([1, 2], 20))
    host["k"][1, 4:] = 0
    host_guard.audit_pages([0, 1])
    assert (host_guard.drain(), host_guard.stats().bytes_checked) == ([], 20 * 96)
    host["v"][1, 3, 47] ^= 4
    host_guard.audit_pages([0, 1])
    assert calls.summary(host_guard.drain()) == [(Reason.BYTES, None, 19, 19, ("v",))]


def test_a_page_with_no_records_does_not_pass_an_audit(guard):
    guard.free_pages([1])
    guard.audit_pages([1, 9])
    assert [(v.reasons, v.page) for v in guard.drain()] == [(Reason.FREED, 1), (Reason.UNWRITTEN, 9)]


def test_an_audit_of_so_many_tokens_needs_all_their_records(guard):
    guard.audit_pages([1, 2], 22)
    assert [(v.reasons, v.slot) for v in guard.drain()] == [(Reason.UNWRITTEN, 36), (Reason.UNWRITTEN, 37)]


def test_padding_on_either_side_of_a_slot_copy_changes_nothing(guard):
    before = calls.exported_rows(guard, range(4))
    guard.copy_slots([-1, 17], [19, -1])
    assert (calls.exported_rows(guard, range(4)), guard.drain()) == (before, [])


def test_a_restore_leaves_no_old_record_in_its_last_page(guard, device):
    guard.restore_pages([1], guard.export_pages([1], 5))
    guard.verify(calls.reading(device, ([1], 6)))
    assert calls.summary(guard.drain()) == [(Reason.FREED, 0, 5, 21, ())]


def test_every_truncation_and_every_damaged_byte_is_refused_and_changes_nothing(guard):
    export, before = guard.export_pages([2], 4), calls.exported_rows(guard, range(4))
    for index in range(len(export)):
        with pytest.raises(ValueError, match="truncated"):
            guard.restore_pages([1], export[:index])
        damaged = export.clone()
        damaged[index] ^= 1 << index % 8
        with pytest.raises(ValueError, match=r"damaged|truncated|format version"):
            guard.restore_pages([1], damaged)
    with pytest.raises(ValueError, match="damaged"):
        guard.restore_pages([1], export.repeat(2))
    with pytest.raises(TypeError, match="export: expected a uint8 tensor"):
        guard.restore_pages([1], export.int())
    with pytest.raises(ValueError, match="pages: expected 1 for the export's 4 tokens, got 2"):
        guard.restore_pages([1, 2], export)
    assert calls.exported_rows(guard, range(4)) == before


@pytest.mark.parametrize(
    "other",
    [
        lambda k, v: {"k": k},
        lambda k, v: {"v": v, "k": k},
        lambda k, v: {"k": k, "w": v},
        lambda k, v: {"k": k, "v": v[:, :, :32]},
        lambda k, v: {"k": k, "v": v.view(torch.int8)},
    ],
)
def test_an_export_from_another_kind_of_cache_is_refused(guard, pool, other):
    with pytest.raises(ValueError, match="another kind of cache"):
        Guard(other(pool["k"], pool["v"])).restore_pages([1], guard.export_pages([1]))


def test_a_stored_export_of_format_1_opens(device):
    cache = torch.arange(4 * 2 * 8, device=device).view(4, 2, 8).to(torch.bfloat16)
    export = torch.tensor(list(bytes.fromhex((HERE / "export_v1.hex").read_text())), dtype=torch.uint8)
    guard = Guard({"k": cache, "v": -cache})
    guard.restore_pages([3, 1], export)
    guard.audit(calls.reading(device, ([3, 1], 3), history=[[100, 101, 102]], identities=[5]))
    assert (guard.drain(), guard.stats().bytes_checked) == ([], 3 * 32)


@pytest.mark.large
def test_a_hand_over_between_two_processes_with_different_layouts(device, tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen(
            [sys.executable, HERE / "hand_over.py", str(rank), tmp_path / "store", device.type],
            env=environment,
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert json.loads(outputs[1].splitlines()[-1]) == {
        "whole": {"positions": [], "sources": [], "slots_checked": 3 * 37 + 1},
        "layer lost": {"positions": list(range(37)), "sources": [["layer1.v"]], "slots_checked": 3 * 37 + 1},
    }
