from dataclasses import replace

import pytest
import torch

import canary_calls as calls
import oracle
from kvcanary import endpoint, ops
from kvcanary.endpoint import PoolKind

Tag = ops.CanaryLaunchTag
SLOTS = [3, 1, 4]


class Rig:
    def __init__(self, device, kind=PoolKind.FULL, v_half=True, table=None):
        def records():
            return torch.zeros(8, 32, dtype=torch.uint8, device=device)

        self.device = device
        self.k, self.v = (calls.random_bytes(8, 24, device=device, seed=seed) for seed in (1, 2))
        v = {"v_head": records(), "v_tail": records(), "real_kv_sources_v": (calls.source(self.v),)}
        self.group = endpoint.CanaryBufferGroup(
            kind=kind,
            k_head=records(),
            k_tail=records(),
            real_kv_sources_k=(calls.source(self.k),),
            swa_index_lut=table and calls.longs(table, device),
            **(v if v_half else {}),
        )
        self.state = endpoint.CanaryDeviceState.allocate(ring_capacity=16, device=device)
        built = endpoint.build_endpoints_from_group(group=self.group, device_state=self.state)
        self.endpoints = {each.kernel_kind: each for each in built}
        self.common = {"violation_log": self.state.violation_log, "real_kv_hash_mode": ops.RealKvHashMode.ALL}

    def forward_arguments(self, entries=(), requests=()):
        write = calls.write_arguments(requests, self.device, assert_inputs=True)
        return {
            "verify_plan": calls.verify_plan(entries, self.device),
            "write_plan": write["plan"],
            **{name: write[name] for name in ("input_ids", "positions", "out_cache_loc")},
            "expected_inputs": endpoint.ExpectedInputs(
                tokens=write["expected_input_tokens"], positions=write["expected_input_positions"]
            ),
            **self.common,
        }

    def launch(self, arguments, **options):
        for tag, each in self.endpoints.items():
            if "SWEEP" not in tag.name:
                each.launch_per_forward(**arguments, **options)

    def forward(self, entries=(), requests=(), **options):
        self.launch(self.forward_arguments(entries, requests), **options)

    def sweep(self, entries, **options):
        for tag, each in self.endpoints.items():
            if "SWEEP" in tag.name:
                each.launch_sweep(
                    verify_plan=calls.verify_plan(entries, self.device), **self.common, **options
                )

    def found(self):
        report = endpoint.decode_violations(self.state.violation_log)
        return [(violation.tag, violation.slot, violation.reasons) for violation in report.violations]


@pytest.mark.parametrize(
    ("kind", "v_half", "tags"),
    [
        (PoolKind.FULL, True, [0, 1, 2, 3, 4, 5]),
        (PoolKind.FULL, False, [0, 2, 4]),
        (PoolKind.SWA, True, [6, 7, 8, 9, 10, 11]),
        (PoolKind.SWA, False, [6, 8, 10]),
    ],
)
def test_each_tag_counts_into_its_own_counters(device, kind, v_half, tags):
    rig = Rig(device, kind, v_half, table=list(range(8)))
    assert list(rig.endpoints) == tags
    rig.forward(requests=[calls.sequence(SLOTS)])
    rig.forward(calls.entries_of(SLOTS[:2]))
    rig.sweep(calls.entries_of(SLOTS))
    assert rig.found() == []
    sweeps = [tag for tag in tags if tag % 6 >= 4]
    assert rig.state.kernel_run_counters.tolist() == [
        1 if t in sweeps else 4 * (t in tags) for t in range(12)
    ]
    assert rig.state.slot_run_counters.tolist() == [3 if t in sweeps else 5 * (t in tags) for t in range(12)]


def test_head_buffers_hold_no_bytes_and_tail_buffers_their_own_half(device):
    rig = Rig(device)
    rig.forward(requests=[calls.sequence([5])])

    def kv(tensor):
        return oracle.fold([oracle.digest(oracle.logical_bytes(tensor[5].cpu()))])

    for name, expected in {"k_head": 0, "v_head": 0, "k_tail": kv(rig.k), "v_tail": kv(rig.v)}.items():
        record = getattr(rig.group, name).view(torch.int64)[5].tolist()
        assert record == [100, 0, oracle.signed(oracle.anchor()), oracle.signed(expected)]


@pytest.mark.parametrize(("half", "tags"), [("k", [2, 4]), ("v", [3, 5])])
def test_a_flipped_bit_is_reported_by_its_half(device, half, tags):
    rig = Rig(device)
    rig.forward(requests=[calls.sequence(SLOTS)])
    getattr(rig, half)[4, 23] ^= 1
    rig.forward(calls.entries_of(SLOTS))
    rig.sweep(calls.entries_of(SLOTS))
    assert rig.found() == [(tag, 4, oracle.KV) for tag in tags]


def test_verify_runs_before_write(device):
    rig = Rig(device, v_half=False)
    rig.forward(calls.entries_of([3]), [calls.sequence([3])])
    assert [tag for tag, _, _ in rig.found()] == [Tag.HEAD_K_FULL, Tag.TAIL_K_FULL]


def test_tokens_are_compared_only_when_asked(device):
    rig = Rig(device, v_half=False)
    wrong_input, wrong_entry = [(-1, [(3, 100, 0, 7, 0)])], [(3, 7, 0, -1)]
    rig.forward(requests=wrong_input)
    rig.forward(wrong_entry)
    rig.sweep(wrong_entry)
    assert rig.found() == []
    rig.forward(requests=wrong_input, enable_write_input_assert=True)
    rig.forward(wrong_entry, enable_verify_token_assert=True)
    rig.sweep(wrong_entry, check_tokens=True)
    assert [reasons for _, _, reasons in rig.found()] == [oracle.WRITE_TOKEN] * 2 + [oracle.TOKEN] * 3


def test_a_window_endpoint_maps_slots_and_skips_negative_ones(device):
    # Indexing the table with -1 would give 7.
    rig = Rig(device, PoolKind.SWA, v_half=False, table=[0, 6, 2, 7])
    rig.forward(requests=[(-1, [(1, 100, 0, 100, 0), (-1, 9, 9, 9, 9), (2, 101, 1, 101, 1)])])
    rig.sweep(calls.entries_of([6, 2]))
    assert rig.found() == []
    assert rig.group.k_tail.any(1).nonzero().flatten().tolist() == [2, 6]
    rig.forward(requests=[calls.sequence([4])])
    assert [reasons for _, _, reasons in rig.found()] == [oracle.OUT_OF_RANGE] * 2


def test_a_full_endpoint_ignores_the_table(device):
    rig = Rig(device, table=[0, 6])
    rig.forward(requests=[calls.sequence([1])])
    assert rig.group.k_tail.any(1).nonzero().flatten().tolist() == [1]


@pytest.mark.cuda
def test_a_captured_forward_sees_a_later_fault():
    rig = Rig("cuda", PoolKind.SWA, table=list(range(8)))
    rig.forward(requests=[calls.sequence(SLOTS)])
    arguments = rig.forward_arguments(calls.entries_of(SLOTS), [calls.sequence([5], start=3, seed=4)])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rig.launch(arguments)
    graph.replay()
    assert rig.found() == []
    rig.v[1, 0] ^= 1
    graph.replay()
    assert rig.found() == [(Tag.TAIL_V_SWA, 1, oracle.KV)]


def test_the_wrong_kind_of_launch_is_refused():
    rig = Rig("cpu")
    arguments = rig.forward_arguments()
    with pytest.raises(NotImplementedError, match="SWEEP_K_FULL"):
        rig.endpoints[Tag.SWEEP_K_FULL].launch_per_forward(**arguments)
    with pytest.raises(NotImplementedError, match="TAIL_V_FULL"):
        rig.endpoints[Tag.TAIL_V_FULL].launch_sweep(verify_plan=arguments["verify_plan"], **rig.common)
    with pytest.raises(ValueError, match="expected_inputs"):
        rig.launch({**arguments, "expected_inputs": None}, enable_write_input_assert=True)
    assert not rig.state.kernel_run_counters.any()


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"kind": 2}, "kind"),
        ({"v_tail": None}, "v_tail"),
        ({"v_head": None, "v_tail": None}, "real_kv_sources_v"),
    ],
)
def test_a_malformed_group_is_refused(changes, name):
    with pytest.raises(ValueError, match=f"{name}: expected"):
        replace(Rig("cpu").group, **changes)
