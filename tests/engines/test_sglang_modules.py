"""kvcanary beside, and inside, SGLang's modules, without a server."""

import inspect
import random
import types
from array import array

import pytest
import torch
from sglang.kernels.ops.activation import softcap
from sglang.kernels.ops.kv_canary import consts, plan, scatter_req_token_ids, verify, write
from sglang.srt.kv_canary import sweep_plan_builder
from sglang.srt.layers import logits_processor
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot
from sglang.srt.mem_cache.radix_cache import RadixCache, RadixKey
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.utils import phase_checker

import canary_calls as calls
from engines.sglang_in_process import load_plugin
from kvcanary import _native
from kvcanary.sweep import SweepScheduler, build_verify_plan_radix_sweep
from peer.random_steps import compare

load_plugin()


@pytest.mark.parametrize("faulty", [False, True])
def test_the_same_bytes_as_sglangs_cpu_launchers(faulty):
    modules = (consts, plan, scatter_req_token_ids, verify, write)
    names = {name: value for module in modules for name, value in vars(module).items()}
    stock = {
        name: inspect.unwrap(value) if name.startswith("launch_") else value for name, value in names.items()
    }
    assert stock["launch_canary_verify_kernel"].__code__.co_filename == verify.__file__
    compare(types.SimpleNamespace(**stock), "cpu", faulty=faulty, seeds=10, steps=12)


@pytest.fixture
def native_calls(monkeypatch):
    made = []
    for name in ("softcap", "softcap_"):
        function = getattr(_native, name)
        monkeypatch.setattr(_native, name, lambda *args, function=function: made.append(function(*args)))
    return made


def assert_capped(got, logits, cap):
    expected = logits.double() if cap is None else cap * torch.tanh(logits.double() / cap)
    torch.testing.assert_close(got, expected.to(got.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape", [lambda x: x[0, 0], lambda x: x[0], lambda x: x[0, :, :100], lambda x: x[0, :0], lambda x: x]
)
def test_softcap_calls_run_on_our_kernels(native_calls, dtype, shape):
    logits = shape((torch.randn(2, 3, 111, generator=torch.Generator().manual_seed(0)) * 40).to(dtype))
    out = torch.empty(logits.shape)
    assert softcap.softcap_to_float32_logits(logits, 30.0, out) is out
    assert_capped(out, logits, 30.0)
    assert softcap.cast_to_float32_logits(logits=logits, output=out) is out
    assert_capped(out, logits, None)
    before = logits.clone()
    assert logits_processor.fused_softcap(logits, 30.0) is logits
    assert_capped(logits, before, 30.0)
    assert len(native_calls) == 3


@pytest.mark.parametrize("cap", [30.0, None])
@pytest.mark.parametrize(("rows", "vocab"), [(5, 111), (2, 100)])
def test_gathered_shards_are_cropped_to_the_output(native_calls, cap, rows, vocab):
    gathered = (torch.randn(3, 5, 37, generator=torch.Generator().manual_seed(0)) * 40).bfloat16()
    out = torch.empty(rows, 120)[:, :vocab]
    assert logits_processor.gathered_softcap_logits(gathered, cap, out) is out
    assert_capped(out, torch.cat(gathered.unbind(), dim=1)[:rows, :vocab], cap)
    assert len(native_calls) == 1


def filled_tree(kind, **options):
    """Returns it with the token in each slot."""
    common = {"device": "cpu", "enable_memory_saver": False}
    pool = memory_pool.MHATokenToKVPool(
        2048, 1, torch.bfloat16, head_num=1, head_dim=8, layer_num=1, **common
    )
    allocator = TokenToKVPoolAllocator(2048, torch.bfloat16, "cpu", pool, need_sort=False)
    requests = memory_pool.ReqToTokenPool(2, 64, **common)
    tree = kind(
        CacheInitParams(
            disable=False,
            req_to_token_pool=requests,
            token_to_kv_pool_allocator=allocator,
            page_size=1,
            **options,
        )
    )
    rng, token_at = random.Random(0), {}
    for _ in range(60):
        tokens = array("q", rng.choices(range(5, 8), k=rng.randint(1, 20)))
        slots = allocator.alloc(len(tokens))
        token_at.update(zip(slots.tolist(), tokens, strict=True))
        tree.insert(InsertParams(key=RadixKey(tokens), value=slots))
    tree.inc_lock_ref(tree.match_prefix(MatchPrefixParams(key=RadixKey(tokens))).last_device_node)
    return tree, token_at


@pytest.mark.parametrize("backend", ["rust", "python"])
@pytest.mark.parametrize("unlocked_only", [False, True])
@pytest.mark.parametrize("window", [0, 8])
def test_the_same_sweep_plan_as_sglangs_for_its_tree_cores(backend, unlocked_only, window):
    slots = (TreeSlot(component="FULL", family=TREE_TOKEN),)
    tree, _ = filled_tree(UnifiedRadixCache, tree_slots=slots, tree_core_backend=backend)
    assert ("rust" in type(tree.tree_core).__module__) == (backend == "rust")
    options = {
        "swa_window_size": window,
        "full_to_swa_index_mapping": torch.arange(2049) // 2,
        "unlocked_only": unlocked_only,
    }
    theirs = sweep_plan_builder.build_verify_plan_radix_sweep(radix_cache=tree, **options)
    theirs.verify_expected_tokens.fill_(-1)  # SGLang leaves them uninitialised
    expected = sorted(calls.entries_in(theirs))
    assert len(expected) > 300
    assert sorted(calls.entries_in(build_verify_plan_radix_sweep(radix_cache=tree, **options))) == expected
    sliced = []
    scheduler = SweepScheduler(
        tree, lambda plan: sliced.extend(calls.entries_in(plan)), interval=1, slots_per_step=64, **options
    )
    while not scheduler.sweeps:
        scheduler.step()
    assert sorted(sliced) == expected


def test_sglangs_python_nodes_give_their_tokens():
    tree, token_at = filled_tree(RadixCache)
    entries = calls.entries_in(build_verify_plan_radix_sweep(radix_cache=tree, check_tokens=True))
    assert len(entries) == tree.total_size()
    assert [token for _, token, _, _ in entries] == [token_at[slot] for slot, *_ in entries]
    unlocked = build_verify_plan_radix_sweep(radix_cache=tree, unlocked_only=True)
    assert unlocked.verify_num_valid.item() == tree.evictable_size() < len(entries)


def test_the_phase_checker_still_refuses_calls_out_of_order(monkeypatch):
    load_plugin()
    monkeypatch.setattr(phase_checker, "_phase_check_kernel", None)
    checker = phase_checker.SimplePhaseChecker(initial_phase=0, device=torch.device("cpu"))
    checker.update(expect_phase=5, next_phase=1)
    checker.enable_assert()
    checker.update(expect_phase=0, next_phase=1)
    with pytest.raises(RuntimeError, match="late expected phase 0"):
        checker.update(expect_phase=0, next_phase=1, caller_name="late")
