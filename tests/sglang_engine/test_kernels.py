"""KVCANARY_KERNELS=1 gives SGLang's own logprobs and plans, from our kernels."""

import contextlib
import math
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from compress.ring_oracle import COMPRESS, DECODE, UNUSED, WRITE, Case, rows_of
from engine_kernels import DEVICE, DTYPES, assert_close, assert_same_top, hard_logits, switched_on
from kvcanary.integrations._call_sites import answered, handed_back
from kvcanary.integrations.sglang import register
from promises import prompt
from sglang_engine.environment import ON_GPU
from sglang_engine.harness import Engine
from sglang_engine.without_a_gpu import _Unpinned

NEW = 4
PROMPTS = {"a": prompt(21, 0), "b": prompt(6, 1)}
# Each request's top k. SGLang fuses up to 8, and our fast path ends at 32.
BATCHES = [(5, 2), (20, 0), (33, 1), (0, 0)]
FIELDS = [
    f"{side}_{kind}_logprobs_{column}"
    for side in ("input", "output")
    for kind in ("token", "top")
    for column in ("idx", "val")
]


class Recording(Engine):
    def _take(self, answer, output, index, turn):
        super()._take(answer, output, index, turn)
        fields = vars(answer).setdefault("fields", defaultdict(list))
        for field in FIELDS:
            fields[field] += list((getattr(output, field) or {index: []})[index] or [])


def serve(model):
    """Each batch's answers, and the calls that we took during it. Before them, those of the start."""
    with Recording(model, "off", dtype="bfloat16", disable_radix_cache=True) as engine:
        served = {"start": SimpleNamespace(calls=answered.copy())}
        for batch in BATCHES:
            extras = {
                name: {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": top_k}
                for name, top_k in zip(PROMPTS, batch, strict=True)
            }
            before = answered.copy()
            answers = engine.generate(PROMPTS, NEW, extras=extras)
            served[batch] = SimpleNamespace(answers=answers, calls=answered - before)
    return served


@pytest.fixture(scope="module")
def served(models):
    """With and without. The softcap is inside SGLang's graphs, so each needs an engine."""
    with switched_on(), mock.patch("sglang.srt.plugins._plugins_loaded", False):
        ours = serve(models["capped"])
    answered.clear()
    return ours, serve(models["capped"])


@pytest.mark.parametrize("batch", BATCHES, ids=str)
def test_the_engine_gives_the_same_tokens_and_logprobs(served, batch):
    for name, top_k in zip(PROMPTS, batch, strict=True):
        ours, theirs = (each[batch].answers[name].fields for each in served)
        # A prompt's first token has no logprob.
        for side, first, count in [("input", 1, len(PROMPTS[name]) - 1), ("output", 0, NEW)]:
            assert ours[f"{side}_token_logprobs_idx"] == theirs[f"{side}_token_logprobs_idx"]
            values = [each[f"{side}_token_logprobs_val"][first:] for each in (ours, theirs)]
            assert len(values[0]) == count
            assert_close(*values)
            our_top, their_top = (top_lists(each, side, first) for each in (ours, theirs))
            assert [len(each) for each in our_top] == ([top_k] * count if top_k else [])
            for pair in zip(our_top, their_top, strict=True):
                assert_same_top(*pair)


def top_lists(fields, side, first):
    rows = zip(*(fields[f"{side}_top_logprobs_{column}"][first:] for column in ("idx", "val")), strict=True)
    return [list(zip(*row, strict=True)) for row in rows if row[0]]


def test_the_counts_show_whose_kernels_ran(served):
    ours, theirs = served
    assert not any(each.calls for each in theirs.values())
    for batch in BATCHES:
        calls, top_k = ours[batch].calls, max(batch)
        fused = ON_GPU and 0 < top_k <= 8
        assert calls["row_logsumexp_topk" if fused else "compute_row_log_normalizer"] >= 1
        assert calls["get_top_logprobs"] >= NEW if 0 < top_k <= 32 else calls["get_top_logprobs"] == 0
    # On a CPU, SGLang's softcap is torch's. On a GPU, decode graphs capture ours at the start.
    assert [bool(each.calls["softcap_to_float32_logits"]) for each in ours.values()] == [ON_GPU] * len(ours)


def both(call):
    theirs = call()
    with switched_on():
        register()
        return call(), theirs


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_hard_rows_and_no_rows(dtype):
    """On a CPU, Triton interprets SGLang's kernel."""
    from sglang.srt.layers import logprob_processor, logsumexp

    logits = hard_logits(dtype)
    logits = torch.cat([logits, logits[:1].index_fill(1, torch.tensor([9], device=DEVICE), math.inf)])
    for x in (logits, logits[:0]):
        ours, theirs = both(
            lambda x=x: (logsumexp.row_logsumexp_topk(x, 5), logprob_processor.compute_row_log_normalizer(x))
        )
        assert (answered, handed_back) == ({"row_logsumexp_topk": 1, "compute_row_log_normalizer": 1}, {})
        assert_close(ours, theirs)
        torch.testing.assert_close(ours[0][:2], ours[1], rtol=0, atol=0)


@pytest.mark.parametrize("on_device", [True, False])
def test_the_top_of_logprobs_that_sglang_has_clamped(on_device):
    from sglang.srt.layers import logprob_processor

    x = hard_logits(torch.float32).log_softmax(1).clamp(min=torch.finfo().min)
    counts = [1, 6, 32, 0, 3, 2]
    (values, ids), theirs = both(lambda: logprob_processor.get_top_logprobs(x, counts, on_device))
    assert answered == {"get_top_logprobs": 1}
    torch.testing.assert_close(values, theirs[0], rtol=0, atol=0)
    torch.testing.assert_close(
        [x[row, each].tolist() for row, each in enumerate(ids)],
        [torch.as_tensor(each).tolist() for each in values],
    )
    assert all(isinstance(each, torch.Tensor) == on_device for each in ids)


def test_the_softcaps_at_their_callers():
    from sglang.srt.distributed.device_communicators import vocab_exchange
    from sglang.srt.layers import logits_processor

    x = (hard_logits(torch.float32)[:, :5000] * 9).bfloat16()
    capped, shards = 30 * (x.float() / 30).tanh(), torch.stack(x.chunk(2, 1))

    def room():
        return torch.empty_like(capped)

    with switched_on():
        register()
        assert_close(logits_processor.fused_softcap(x.float(), 30.0), capped)
        assert_close(logits_processor.softcap_to_float32_logits(x, 30.0, room()), capped)
        assert_close(logits_processor.cast_to_float32_logits(x, room()), x.float())
        assert_close(
            vocab_exchange.gathered_softcap_logits(shards, 30.0, room()[:4, :4990]), capped[:4, :4990]
        )
    assert (list(answered.values()), handed_back) == ([1] * 4, {})


# DeepSeek V4 is too large to start, so these call what its attention back end calls, with a pool's few fields.
RINGS = [{"ring": 8}, {"ring": 16}, {"ring": 8, "req_ring": True}, {"ratio": 128, "ring": 256}]
SPARE = 3


def batch_for(ring):
    return Case.random([300, 1, 7, 2], [300, 128, 519, 256], swa_page=256, **ring)


def planner_for(case):
    """Takes the step, and for a prefill where the lengths are. It copies nothing to the device."""
    from sglang.srt.layers.attention.dsv4.compressor_v2 import create_paged_compressor_data

    pool = SimpleNamespace(
        swa_page_size=case.swa_page,
        get_ring_size=lambda compress_ratio: case.ring,
        _unified_kv=case.req_ring,
        full_to_swa_index_mapping=case.states.to(DEVICE),
    )
    lists = {"req_pool_indices": case.rid, "seq_lens": case.seq, "extend_lens": case.extend}
    common = {name: torch.tensor(each, dtype=torch.int32, device=DEVICE) for name, each in lists.items()}
    common |= {"token_to_kv_pool": pool, "req_to_token": case.table.to(DEVICE), "compress_ratio": case.ratio}
    steps = {
        "decode": {},
        "in a graph": {"use_prefill_cuda_graph": True, "num_q_tokens": sum(case.extend) + SPARE},
        "from the host": {"seq_lens_cpu": case.seq, "extend_lens_cpu": case.extend},
    }

    def plan(step):
        with contextlib.nullcontext() if ON_GPU else _Unpinned():
            return create_paged_compressor_data(is_prefill=step != "decode", **common, **steps[step])

    return plan


def rows(plan):
    if plan.is_decode:
        return rows_of(plan.plan_d, DECODE)
    return rows_of(plan.plan_c, COMPRESS), rows_of(plan.plan_w, WRITE)


def padded(case):
    capacity = sum(case.extend) + SPARE
    plans = zip(case.want_prefill(), (COMPRESS, WRITE), strict=True)
    return tuple(used + [UNUSED[layout]] * (capacity - len(used)) for used, layout in plans)


@pytest.mark.parametrize("ring", RINGS, ids=str)
def test_deepseek_v4s_call_site_gets_our_plans(ring):
    case = batch_for(ring)
    plan = planner_for(case)
    with switched_on():
        register()
        assert rows(plan("decode")) == case.want_decode()
        assert rows(plan("in a graph")) == padded(case)
    assert (answered, handed_back) == ({"plan_decode": 1, "plan_prefill": 1}, {})


def test_a_plan_from_the_hosts_lengths_has_no_unused_rows():
    """On a GPU, SGLang compiles its own planner for this."""
    case = batch_for(RINGS[0])
    with switched_on():
        register()
        assert rows(planner_for(case)("from the host")) == case.want_prefill()
    assert (answered["plan_prefill"], handed_back["plan_prefill"]) == ((0, 1) if ON_GPU else (1, 0))


@pytest.mark.cuda
@pytest.mark.parametrize("ring", RINGS, ids=str)
def test_replayed_plans_are_sglangs_own(ring):
    plan, graph = planner_for(batch_for(ring)), torch.cuda.CUDAGraph()
    with switched_on():
        register()
        plan("decode"), plan("in a graph")
        with torch.cuda.graph(graph):
            decode, prefill = plan("decode"), plan("in a graph")
    graph.replay()
    assert (answered, handed_back) == ({"plan_decode": 2, "plan_prefill": 2}, {})
    assert rows(decode) == rows(plan("decode"))
    # SGLang's rows come in no fixed order.
    assert list(map(sorted, rows(prefill))) == list(map(sorted, rows(plan("in a graph"))))


def test_sglangs_planner_is_compiled_only_for_a_call_that_we_hand_back(monkeypatch):
    from sglang.kernels.ops.attention.dsv4 import compress

    stock = mock.Mock()
    stock().plan_decode.return_value = torch.ones(4, 16, dtype=torch.uint8)
    stock.reset_mock()
    monkeypatch.setattr(compress, "_jit_compress_plan_module", lambda: stock())
    with switched_on():
        register()
        planner_for(batch_for({"ring": 8}))("decode")
        stock.assert_not_called()
        assert planner_for(batch_for({"ring": 6}))("decode").plan_d.tolist() == [[1] * 16] * 4
    assert answered == handed_back == {"plan_decode": 1}


def test_a_call_site_that_has_moved_is_named(monkeypatch):
    from sglang.srt.layers import logsumexp

    monkeypatch.setattr(logsumexp, "row_logsumexp_topk", lambda x, k, novelty: None)
    message = r"stopped SGLang 1\.0\.1.*row_logsumexp_topk: expected.*novelty.*Unset KVCANARY_KERNELS"
    with switched_on(), pytest.raises(SystemExit, match=message):
        register()
