"""The pool adapters, on SGLang's own pool classes and endpoints."""

import types
from unittest import mock

import pytest
import torch
from sglang.kernels.ops.kv_canary.consts import RealKvHashMode
from sglang.srt.kv_canary import endpoint as their_endpoint
from sglang.srt.kv_canary.pool_patcher import api
from sglang.srt.kv_canary.pool_patcher.adapters.mha import attach_mha
from sglang.srt.kv_canary.pool_patcher.adapters.swa import attach_swa
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_context

import canary_calls as calls
import oracle
from engines.sglang_in_process import load_plugin
from kvcanary.endpoint import CanaryDeviceState, decode_violations
from kvcanary.integrations.sglang._canary import _non_finite, _pools
from kvcanary.integrations.sglang._canary._retraction import Retraction

SIZE, PAGE, LAYERS = 32, 4, 3
CPU = torch.device("cpu")
COMMON = {"page_size": PAGE, "device": "cpu", "enable_memory_saver": False}

load_plugin()


def mha(kind=memory_pool.MHATokenToKVPool, dtype=torch.bfloat16, **options):
    return kind(size=SIZE, dtype=dtype, head_num=2, head_dim=16, layer_num=LAYERS, **COMMON, **options)


def mla(kind=memory_pool.MLATokenToKVPool):
    return kind(
        size=SIZE, dtype=torch.bfloat16, kv_lora_rank=24, qk_rope_head_dim=8, layer_num=LAYERS, **COMMON
    )


def with_mapping(pool):
    pool.register_mapping(torch.arange(SIZE + PAGE))
    return pool


def swa(full_layers=(1,), **options):
    layers = {"swa_attention_layer_ids": [0, 2], "full_attention_layer_ids": list(full_layers)}
    shape = {"size": SIZE, "size_swa": SIZE // 2, "head_num": 2, "head_dim": 16, "dtype": torch.bfloat16}
    return with_mapping(SWAKVPool(**shape, **layers, **COMMON, **options))


def swa_of_mla():
    shape = {"kv_lora_rank": 24, "qk_rope_head_dim": 8, **COMMON}
    kind = memory_pool.MLATokenToKVPool
    return swa(token_to_kv_pool_class=kind, full_kv_pool_kwargs=shape, swa_kv_pool_kwargs=shape)


def deepseek_v4(layout="v4"):
    sizes = dict.fromkeys(("c4_size", "c128_size", "c4_state_pool_size", "c128_state_pool_size"), 8)
    pool = DeepSeekV4TokenToKVPool(
        max_num_reqs=2,
        swa_size=SIZE,
        swa_page_size=PAGE,
        dtype=torch.float8_e4m3fn,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        indexer_head_dim=128,
        layer_num=LAYERS,
        compression_ratios=[0] * LAYERS,
        kv_layout=layout,
        **sizes,
        **COMMON,
    )
    return with_mapping(pool)


def attach(pool, mode=RealKvHashMode.ALL):
    config = types.SimpleNamespace(real_kv_hash_mode=mode, enable_verify_token_assert=True)
    return api.attach_canary_buffers(pool=pool, config=config, device=CPU, kv_token_id_vs_position_offset=0)


def bytes_of_slot(pool, slot):
    """Views of all that a slot holds, found without the adapters. Each ends in a contiguous axis of bytes."""
    if hasattr(pool, "kv_layout"):
        layout, (page, offset) = pool.kv_layout, divmod(slot, PAGE)
        data_stride, scale_base, scale_stride = layout.row_addressing(PAGE)
        spans = (
            (offset * data_stride, layout.data_bytes),
            (scale_base + offset * scale_stride, layout.scale_bytes),
        )
        return [buffer[page, start : start + length] for buffer in pool.kv_buffer for start, length in spans]
    names = ("k_buffer", "v_buffer", "kv_buffer", "k_scale_buffer", "v_scale_buffer", "kv_scale_buffer")
    buffers = [buffer.view(torch.uint8) for name in names for buffer in getattr(pool, name, None) or ()]
    if getattr(pool, "use_hnd", False):
        return [buffer[slot // PAGE, :, slot % PAGE] for buffer in buffers]
    return [buffer[slot] for buffer in buffers]


class Rig:
    def __init__(self, group, mode=RealKvHashMode.ALL):
        state = CanaryDeviceState.allocate(device=CPU)
        self.common = {"violation_log": state.violation_log, "real_kv_hash_mode": mode}
        self.endpoints = their_endpoint.build_endpoints_from_group(group=group, device_state=state)

    def _found(self):
        log = self.common["violation_log"]
        found = [(violation.slot, violation.reasons) for violation in decode_violations(log).violations]
        log.violation_write_index.zero_()
        return found

    def forward(self, *, read=(), written=()):
        write = calls.write_arguments([calls.sequence(written)], CPU)
        for endpoint in self.endpoints:
            if not their_endpoint.is_sweep_tag(endpoint.kernel_kind):
                endpoint.launch_per_forward(
                    verify_plan=calls.verify_plan(calls.entries_of(read), CPU),
                    write_plan=write["plan"],
                    **{name: write[name] for name in ("input_ids", "positions", "out_cache_loc")},
                    enable_write_input_assert=False,
                    enable_verify_token_assert=True,
                    expected_inputs=None,
                    **self.common,
                )
        return self._found()

    def sweep(self, slots):
        for endpoint in self.endpoints:
            if their_endpoint.is_sweep_tag(endpoint.kernel_kind):
                endpoint.launch_sweep(
                    verify_plan=calls.verify_plan(calls.entries_of(slots), CPU), **self.common
                )
        return self._found()


POOLS = {
    "mha": mha,
    "mha fp8 with a narrow v": lambda: mha(dtype=torch.float8_e4m3fn, v_head_dim=6),
    "mha hnd": lambda: mha(kv_cache_layout="hnd"),
    "mha fp4": lambda: mha(memory_pool.MHATokenToKVPoolFP4),
    "mla": mla,
    "mla fp4": lambda: mla(memory_pool.MLATokenToKVPoolFP4),
    "swa": swa,
    "swa of mla": swa_of_mla,
    "deepseek v4": deepseek_v4,
    "deepseek v41": lambda: deepseek_v4("v41"),
    "deepseek v41 interleaved": lambda: deepseek_v4("v41_new"),
}


@pytest.mark.parametrize("name", POOLS)
def test_each_byte_of_each_layer_belongs_to_its_own_slot(name):
    pool = POOLS[name]()
    groups = attach(pool)
    assert [group.kind.name for group in groups] == {"swa": ["FULL", "SWA"], "dee": ["SWA"]}.get(
        name[:3], ["FULL"]
    )
    for group in groups:
        part = getattr(pool, f"{group.kind.name.lower()}_kv_pool", pool)
        slots = list(range(PAGE, part.size + PAGE))
        rig = Rig(group)
        assert rig.forward(written=slots) == rig.sweep(slots) == []
        for slot in (PAGE + 1, slots[-1]):
            views = bytes_of_slot(part, slot)
            assert len(views) >= part.layer_num > 0
            for view in views:
                for corner in ((0,) * view.ndim, (-1,) * view.ndim):
                    view[corner] ^= 16
                    assert rig.sweep(slots) == [(slot, oracle.KV)]
                    view[corner] ^= 16
        hashed = sum(source.read_bytes for source in (*group.real_kv_sources_k, *group.real_kv_sources_v))
        assert hashed == sum(view.numel() for view in views)


def test_deepseek_v4_has_584_bytes_a_layer():
    (group,) = attach(deepseek_v4())
    assert [source.read_bytes for source in group.real_kv_sources_k] == [576, 8] * LAYERS


def test_a_model_with_only_window_layers():
    full, window = attach(swa(full_layers=()))
    assert (len(full.real_kv_sources_k), len(window.real_kv_sources_k)) == (0, 2)
    assert Rig(full).forward(written=[SIZE + PAGE - 1]) == []


def test_the_scrub_hashes_each_slot_once_in_its_period_and_a_sweep_always():
    pool, slots = mha(), list(range(PAGE, SIZE + PAGE))
    rig = Rig(*attach(pool))
    rig.forward(written=slots)
    pool.v_buffer[2] += 1
    everything = [(slot, oracle.KV) for slot in slots]
    for _ in range(2):
        assert sorted(found for _ in range(4) for found in rig.forward(read=slots)) == everything
        assert rig.sweep(slots) == everything


def test_partial_mode_reads_the_start_of_each_layer_at_every_step():
    pool = mla()
    rig = Rig(*attach(pool, RealKvHashMode.PARTIAL), RealKvHashMode.PARTIAL)
    rig.forward(written=[5, 6])
    pool.kv_buffer[2][5, 0, 7] = pool.kv_buffer[2][6, 0, 8] = 1
    assert rig.forward(read=[5, 6]) == rig.forward(read=[5, 6]) == [(5, oracle.KV)]


def test_mode_none_has_no_sources():
    (group,) = attach(mha(), RealKvHashMode.NONE)
    assert group.real_kv_sources_k == group.real_kv_sources_v == ()


@pytest.mark.parametrize(
    ("make", "stock", "methods"),
    [
        (mha, attach_mha, ["get_contiguous_buf_infos"]),
        (swa, attach_swa, ["get_contiguous_buf_infos", "get_state_buf_infos"]),
    ],
)
def test_a_transfer_carries_the_records_as_with_sglangs_adapter(make, stock, methods):
    ours, theirs = make(), make()
    groups = attach(ours)
    stock(pool=theirs, device=CPU, read_bytes=0, kv_token_id_vs_position_offset=0)
    for method, group in zip(methods, groups, strict=True):
        addresses, *sizes = getattr(ours, method)()
        assert sizes == list(getattr(theirs, method)()[1:])
        assert (addresses[0], addresses[-1]) == (group.k_head.data_ptr(), group.v_tail.data_ptr())


@pytest.mark.parametrize(
    ("make", "method"), [(mla, "get_contiguous_buf_infos"), (deepseek_v4, "get_state_buf_infos")]
)
def test_a_transfer_carries_the_records_of_a_pool_without_v(make, method):
    pool = make()
    (group,) = attach(pool)
    addresses, _, page_bytes = getattr(pool, method)()
    assert (addresses[0], addresses[-1]) == (group.k_head.data_ptr(), group.k_tail.data_ptr())
    assert (len(addresses), page_bytes[0], page_bytes[-1]) == (LAYERS + 2, 32 * PAGE, 32 * PAGE)


def test_stock_sources_leave_deepseek_v4_unhashed_but_cover_its_last_page():
    attachers = _pools.attachers(stock_sources=True)
    assert not {memory_pool.MHATokenToKVPool, SWAKVPool} & set(attachers)
    (group,) = attachers[DeepSeekV4TokenToKVPool](
        pool=deepseek_v4(), device=CPU, read_bytes=16, kv_token_id_vs_position_offset=0
    )
    assert (group.real_kv_sources_k, Rig(group).forward(written=[SIZE + PAGE - 1])) == ((), [])


def test_a_layout_that_is_not_understood_is_refused():
    pool = mha()
    pool.kv_cache_layout = "vectorized_5d"
    with pytest.raises(ValueError, match="layout nhd or hnd, got 'vectorized_5d'"):
        attach(pool)
    pool = mha()
    pool.v_buffer[1] = pool.v_buffer[1][::PAGE]
    with pytest.raises(ValueError, match=r"v_buffer\[1\]: expected a row for each of 36 slots"):
        attach(pool)


def test_a_worker_stops_if_its_injected_fault_is_not_seen(monkeypatch):
    monkeypatch.setattr("kvcanary._native.canary_verify", lambda *_: None)
    with pytest.raises(RuntimeError, match=r"stopped SGLang 1\.0\.1 while injecting faults on cpu"):
        attach(mha())


@pytest.mark.parametrize("make", [mha, mla, swa])
def test_records_go_with_a_retracted_request_to_its_new_slots(make):
    pool, retraction, old, new = make(), Retraction(), [5, 6, 7], [13, 9, 10]
    retraction.groups += attach(pool)
    rigs, table = [Rig(group) for group in retraction.groups], torch.tensor([old])
    tree = types.SimpleNamespace(req_to_token_pool=types.SimpleNamespace(req_to_token=table))
    request = mock.Mock(seqlen=len(old) + 1, kv=types.SimpleNamespace(req_pool_idx=0))
    for rig in rigs:
        rig.forward(written=old)
    retraction.keep(True, request, tree)
    table[0] = torch.tensor(new)
    assert all(rig.forward(read=new) for rig in rigs)
    retraction.restore(None, request, tree)
    assert not any(rig.forward(read=new) for rig in rigs)


@pytest.mark.parametrize(
    ("make", "options", "name"),
    [
        (mla, {"dcp_size": 2, "tp_size": 2}, "MLA with --dcp-size over 1"),
        (swa_of_mla, {"pp_size": 2, "disaggregation_mode": "prefill"}, "MLA under pipeline parallelism"),
        (mha, {"enable_hierarchical_cache": True}, "HiCache"),
        (mha, {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 2}, "a tree of drafts"),
    ],
)
def test_what_records_cannot_follow_is_refused_by_name(make, options, name):
    pool = make()
    with get_context().override_server_args(device="cpu", **options), pytest.raises(RuntimeError, match=name):
        attach(pool)


@pytest.mark.parametrize("name", POOLS)
def test_nan_is_looked_for_only_where_bytes_are_plain_numbers(name):
    plain = {"mha": 2, "mha fp8 with a narrow v": 2, "mla": 1, "swa": 4, "swa of mla": 2}
    assert len(_non_finite.last_layers(POOLS[name]())) == plain.get(name, 0)
