import math
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kvcanary.logits import (
    Decode,
    FullLogits,
    ItemScoring,
    LogitsProcessor,
    LogprobRequest,
    Prefill,
    token_scores,
)

VOCAB, TOKENS, HIDDEN = 111, 20, 16


@pytest.fixture
def hidden(device):
    # Small whole numbers and eighths: their products are exact in fp32, whatever the order of the sum.
    return torch.randint(-3, 4, (TOKENS, HIDDEN)).float().to(device)


@pytest.fixture
def weight(device):
    return (torch.randint(-8, 9, (128, HIDDEN)) / 8).to(device)


def exact(hidden, weight, bias=0, scale=1, cap=None):
    logits = ((hidden.double() @ weight.double().T + bias) * scale)[:, :VOCAB]
    return logits if cap is None else cap * torch.tanh(logits / cap)


def close(got, want):
    assert got.dtype == torch.float32
    assert_close(got.double().cpu(), want.cpu(), rtol=1e-6, atol=1e-5)


def exact_logprobs(logits, temperature, top_p):
    rows = []
    for row in (logits / temperature).softmax(1).tolist():
        kept, mass = [0.0] * len(row), 0.0
        for token in sorted(range(len(row)), key=lambda token: -row[token]):
            if mass < top_p or top_p == 1:
                kept[token] = row[token]
                mass += row[token]
        rows.append([p / mass for p in kept])
    return torch.tensor(rows, dtype=torch.float64).view(logits.shape).log()


def check_logprobs(got, logits, request):
    want = exact_logprobs(logits[request.start :], request.temperature, request.top_p)
    following = [] if request.next_tokens is None else request.next_tokens
    close(got.next_tokens, want[range(len(following)), following])
    close(got.top, want.topk(request.top_k).values)
    close(got.top, want.gather(1, got.top_ids.cpu()))
    assert all(len(set(ids)) == request.top_k for ids in got.top_ids.tolist())
    close(got.chosen, want[:, list(request.token_ids)])


@pytest.mark.parametrize("chunk_rows", [None, 3])
@pytest.mark.parametrize(("cap", "effective"), [(None, None), (0, None), (-1.0, None), (5.0, 5.0)])
def test_decode_and_full_logits_cover_every_row(hidden, weight, chunk_rows, cap, effective):
    processor = LogitsProcessor(VOCAB, scale=0.3, cap=cap, chunk_rows=chunk_rows)
    want = exact(hidden, weight, weight[:, 0], 0.3, effective)
    decode, full = (processor(hidden, weight, mode, bias=weight[:, 0]) for mode in (Decode(), FullLogits()))
    close(decode.next_token_logits, want)
    close(full.full_logits, want)
    assert decode.full_logits is decode.logprobs is decode.hidden_states is full.next_token_logits is None


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(
    ("lengths", "padded_len", "rows"),
    [([7, 1, 12], None, [6, 7, 19]), ([2, 3], None, [1, 4]), ([6, 1, 4], 6, [5, 6, 15]), ([], None, [])],
)
def test_prefill_takes_each_last_token(hidden, weight, as_tensor, lengths, padded_len, rows):
    lengths = torch.tensor(lengths, dtype=torch.int32, device=hidden.device) if as_tensor else lengths
    got = LogitsProcessor(VOCAB)(hidden, weight, Prefill(lengths, padded_len=padded_len), capture="last")
    close(got.next_token_logits, exact(hidden[rows], weight))
    assert torch.equal(got.hidden_states, hidden[rows])


def test_empty_requests_are_padding(hidden, weight):
    got = LogitsProcessor(VOCAB)(
        hidden, weight, Prefill([0, 5, 0, 15, 0], logprobs=[LogprobRequest(top_k=1)] * 5)
    )
    close(got.next_token_logits[1::2], exact(hidden[[4, 19]], weight))
    assert [len(result.top) for result in got.logprobs] == [0, 5, 0, 15, 0]


def test_the_head_may_be_a_module_or_a_function(hidden, weight):
    processor, linear = LogitsProcessor(VOCAB), nn.Linear(HIDDEN, 128, device=weight.device)
    linear.weight.data, linear.bias.data = weight, weight[:, 1].clone()
    for each in (processor, LogitsProcessor(VOCAB, fp32_product=True)):
        got = each(hidden, linear, bias=weight[:, 0]).next_token_logits
        close(got, exact(hidden, weight, weight[:, 0] + weight[:, 1]))
        assert not got.requires_grad
    close(processor(hidden, nn.Embedding.from_pretrained(weight)).next_token_logits, exact(hidden, weight))
    quantised = (weight * 8).to(torch.int8)
    got = processor(hidden, lambda rows: (quantised.float() @ rows.T / 8).T).next_token_logits
    close(got, exact(hidden, weight))


@pytest.mark.parametrize("hidden_dtype", [torch.bfloat16, torch.float32])
def test_an_fp32_product_keeps_what_bf16_rounds_away(device, hidden_dtype, monkeypatch):
    monkeypatch.setattr("kvcanary.logits._head._UPCAST_ELEMENTS", 50 * HIDDEN)
    hidden, weight = (
        torch.randn(9, HIDDEN).to(device, hidden_dtype),
        torch.randn(128, HIDDEN).to(device).bfloat16(),
    )
    want = exact(hidden, weight)
    close(LogitsProcessor(VOCAB, fp32_product=True)(hidden, weight).next_token_logits, want)
    assert 1e-3 < (LogitsProcessor(VOCAB)(hidden, weight).next_token_logits - want).abs().max() < 0.2


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.float16, torch.float64])
def test_a_bf16_product_has_a_trainers_bits_even_under_autocast(device, weight_dtype):
    hidden = torch.randn(9, HIDDEN, device=device)
    linear = nn.Linear(HIDDEN, VOCAB, bias=False, device=device, dtype=weight_dtype)
    narrow = linear.weight.detach().bfloat16()
    want = hidden.bfloat16() @ narrow.T
    processor, request = LogitsProcessor(VOCAB, bf16_product=True), LogprobRequest(top_k=3)
    for head in (linear, linear.weight, lambda rows: rows @ narrow.T):
        with torch.autocast(device.type, torch.float16):
            assert torch.equal(processor(hidden, head).next_token_logits, want.float())
            [got] = processor(hidden, head, Prefill([9], logprobs=[request])).logprobs
        check_logprobs(got, want.double(), request)
    assert linear.weight.dtype == weight_dtype


@pytest.mark.parametrize("rows", [0, 2, TOKENS])
def test_without_the_gather_logits_are_as_wide_as_the_head(hidden, weight, rows):
    processor = LogitsProcessor(VOCAB, scale=0.5, cap=5.0, chunk_rows=3, skip_all_gather=True)
    want = exact(hidden[:rows], weight, 0, 0.5, 5.0)
    close(processor(hidden[:rows], weight).next_token_logits, want)
    out = hidden.new_empty(TOKENS, 40)
    processor(hidden[:rows], lambda some: some @ weight[40:80].T, FullLogits(), out=out)
    close(out[:rows], want[:, 40:80])


def test_without_the_gather_logprobs_need_the_whole_head(hidden, weight):
    processor, request = LogitsProcessor(VOCAB, skip_all_gather=True), LogprobRequest(top_k=2)
    mode = Prefill([TOKENS], logprobs=[request])
    check_logprobs(processor(hidden, weight, mode).logprobs[0], exact(hidden, weight), request)
    with pytest.raises(ValueError, match="head: expected at least vocab_size = 111 columns in all, got 40"):
        processor(hidden, weight[:40], mode)


def test_multimodal_embeddings_are_handed_on(hidden, weight):
    processor, embeds = LogitsProcessor(VOCAB), hidden + 1
    for mode in (Decode(), Prefill([TOKENS]), FullLogits(), items(None)["mode"]):
        assert processor(hidden, weight, mode, mm_input_embeds=embeds).mm_input_embeds is embeds
    assert processor(hidden, weight).mm_input_embeds is None


def test_logits_go_to_the_first_rows_of_a_callers_buffer(hidden, weight):
    buffer = torch.full((5, 128), 777.0, device=hidden.device)
    got = LogitsProcessor(VOCAB)(hidden, weight, Prefill([3, 4]), out=buffer[:, :VOCAB]).next_token_logits
    close(buffer[:2, :VOCAB], exact(hidden[[2, 6]], weight))
    got.fill_(777.0)
    assert (buffer == 777.0).all()


@pytest.mark.parametrize("padded_len", [None, 8])
def test_prompt_logprobs_are_per_request_and_equal_for_any_chunk(device, weight, padded_len):
    lengths = [8, 2, 5, 3, 7, 6]
    hidden = torch.randint(-3, 4, (48, HIDDEN)).float().to(device)
    requests = [
        LogprobRequest([5, 0, 110, 7, 7, 9, 1], top_k=3),
        None,
        LogprobRequest([4, 4, 2], start=2, token_ids=[110, 0], temperature=0.6),
        LogprobRequest([], start=3, top_k=2),
        LogprobRequest(start=1, top_k=VOCAB, token_ids=range(VOCAB), temperature=1.7, top_p=0.8),
        LogprobRequest(start=5, top_k=2, top_p=1e-9),
    ]
    mode = Prefill(lengths, padded_len=padded_len, logprobs=requests)
    starts = [i * padded_len if padded_len else sum(lengths[:i]) for i in range(6)]
    logits = [exact(hidden[start:][:n], weight, cap=30.0) for start, n in zip(starts, lengths, strict=True)]

    whole, *chunked = (
        LogitsProcessor(VOCAB, cap=30.0, chunk_rows=n)(hidden, weight, mode) for n in (None, 1, 4, 9)
    )

    close(whole.next_token_logits, torch.stack([rows[-1] for rows in logits]))
    assert whole.logprobs[1] is None
    for i in (0, 2, 3, 4, 5):
        check_logprobs(whole.logprobs[i], logits[i], requests[i])
        for other in chunked:
            for field in ("next_tokens", "top", "chosen"):
                assert torch.equal(getattr(other.logprobs[i], field), getattr(whole.logprobs[i], field))


@pytest.mark.parametrize("top_p", [1.0, 0.77])
@pytest.mark.parametrize(
    ("scale", "cap"), [(None, None), (0.3, 5.0), (1.5, None), (-0.5, 5.0), (0.0, None), (0.01, 1e37)]
)
def test_prompt_logprobs_follow_scale_and_cap_and_spare_the_heads_result(
    hidden, weight, dtype, scale, cap, top_p
):
    product = (hidden @ weight.T).to(dtype)
    before = product.clone()
    request = LogprobRequest(range(TOKENS), top_k=4, token_ids=range(VOCAB), temperature=0.7, top_p=top_p)
    processor = LogitsProcessor(VOCAB, scale=scale, cap=cap)
    got = processor(hidden, lambda rows: product[-len(rows) :], Prefill([TOKENS], logprobs=[request]))
    check_logprobs(got.logprobs[0], exact(hidden, weight, 0, 1 if scale is None else scale, cap), request)
    assert torch.equal(product, before)


def test_token_scores_searches_the_product_in_its_own_dtype(hidden, weight, monkeypatch):
    spy = Mock(wraps=token_scores)
    monkeypatch.setattr("kvcanary.logits._chunk.token_scores", spy)
    LogitsProcessor(VOCAB, scale=0.5, cap=5.0)(hidden, weight.bfloat16(), **asking(top_k=2, top_p=0.9))
    assert [call.args[0].dtype for call in spy.call_args_list] == [torch.bfloat16]


def test_the_head_sees_only_needed_rows_and_at_most_a_chunk(hidden, weight):
    seen = []

    def head(rows):
        seen.append(len(rows))
        return rows @ weight.T

    mode = Prefill([12, 8], logprobs=[LogprobRequest(start=2, top_k=1), None])
    LogitsProcessor(VOCAB, chunk_rows=4)(hidden, head, mode)
    assert seen == [2, 4, 4, 2]


def test_item_scoring(hidden, weight):
    input_ids = torch.ones(TOKENS, dtype=torch.int64, device=hidden.device)
    input_ids[[4, 9, 10, 19]] = 99
    request = LogprobRequest(top_k=2, token_ids=[3, 8])
    got = LogitsProcessor(VOCAB, chunk_rows=3)(hidden, weight, ItemScoring(input_ids, 99, request))
    [result] = got.logprobs
    check_logprobs(result, exact(hidden[[3, 8, 9, 18]], weight), request)
    assert got.next_token_logits is None


def test_item_scoring_for_a_batch(hidden, weight):
    input_ids = torch.ones(TOKENS, dtype=torch.int64, device=hidden.device)
    input_ids[[2, 5, 8, 12, 13, 17, 19]] = 99  # the last is past the batch's end
    lengths, rows = torch.tensor([6, 0, 4, 8], device=hidden.device), [[1, 4], [], [7], [11, 12, 16]]
    common = LogprobRequest(token_ids=[3, 8])
    own = [LogprobRequest(top_k=2), common, None, LogprobRequest(token_ids=[5], temperature=0.5)]
    processor = LogitsProcessor(VOCAB, chunk_rows=2)
    for given, requests in [(common, [common] * 4), (own, own)]:
        got = processor(
            hidden, weight, ItemScoring(input_ids, 99, given, extend_lens=lengths), capture="last"
        )
        assert [result is None for result in got.logprobs] == [request is None for request in requests]
        scored = []
        for result, request, places in zip(got.logprobs, requests, rows, strict=True):
            if request:
                check_logprobs(result, exact(hidden[places], weight), request)
                scored += places
        assert torch.equal(got.hidden_states, hidden[scored])


@pytest.mark.parametrize(("capture", "rows"), [("all", slice(None)), ("last", [6, 19])])
def test_which_hidden_states_are_captured(hidden, weight, capture, rows):
    aux, pre_norm = [hidden + 1, hidden[:, :5] + 2], hidden + 3
    for given, want in [
        ({}, hidden),
        ({"aux_hidden_states": aux}, torch.cat(aux, 1)),
        ({"aux_hidden_states": aux, "pre_norm_states": pre_norm}, pre_norm),
    ]:
        got = LogitsProcessor(VOCAB)(hidden, weight, Prefill([7, 13]), capture=capture, **given)
        assert torch.equal(got.hidden_states, want[rows])
        close(got.next_token_logits, exact(hidden[[6, 19]], weight))


def items(extend_lens, logprobs=None):
    """Every odd token is the delimiter."""
    return {"mode": ItemScoring([0, 1] * 10, 1, logprobs or LogprobRequest(), extend_lens=extend_lens)}


def asking(*next_tokens, **request):
    return {"mode": Prefill([TOKENS], logprobs=[LogprobRequest(*next_tokens, **request)])}


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ValueError, "hidden_states: expected shape", {"hidden_states": torch.ones(2, 3, HIDDEN)}),
        (ValueError, r"head: expected shape \[vocab, 16\]", {"head": torch.ones(HIDDEN, VOCAB)}),
        (ValueError, "head: expected at least vocab_size", {"head": torch.ones(110, HIDDEN)}),
        (TypeError, "head: expected a weight", {"head": "lm_head"}),
        (TypeError, "head: expected a floating", {"head": torch.ones(VOCAB, HIDDEN, dtype=torch.int8)}),
        (TypeError, "the head's result: expected a torch.Tensor", {"head": lambda rows: (rows, None)}),
        (TypeError, "the head's result: expected float32", {"head": lambda rows: rows.double()}),
        (ValueError, "bias: expected shape", {"bias": torch.ones(1)}),
        (TypeError, "mode: expected", {"mode": Decode}),
        (ValueError, "out: expected at least 20 rows", {"out": torch.ones(19, VOCAB)}),
        (TypeError, "out: expected dtype float32", {"out": torch.ones(20, VOCAB).half()}),
        (ValueError, "capture: expected", {"capture": "full"}),
        (ValueError, "pre_norm_states: expected", {"capture": "all", "pre_norm_states": torch.ones(2, 2)}),
        (ValueError, "request 1 ending at row 21", {"mode": Prefill([10, 11])}),
        (ValueError, "request 1 ending at row 21", {"mode": Prefill([1, 5], padded_len=16)}),
        (ValueError, r"extend_lens\[0\]: expected 0 to", {"mode": Prefill([-1, 5])}),
        (ValueError, r"extend_lens\[1\]: expected 0 to 4", {"mode": Prefill([1, 5], padded_len=4)}),
        (ValueError, "logprobs: expected an entry for each", {"mode": Prefill([1, 5], logprobs=[None])}),
        (TypeError, "logprobs: expected a list", {"mode": Prefill([1], logprobs=LogprobRequest())}),
        (ValueError, r"logprobs\[0\].start: expected 0 to 20", asking(start=21)),
        (ValueError, "top_k: expected 0 to 111", asking(top_k=112)),
        (ValueError, "token_ids: expected ids from 0 to 110", asking(token_ids=[111])),
        (ValueError, "next_tokens: expected one for each", asking([1] * 18)),
        (ValueError, "temperature: expected", asking(temperature=0)),
        (ValueError, "top_p: expected", asking(top_p=math.nan)),
        (ValueError, "got none", {"mode": ItemScoring([1] * 20, 2, LogprobRequest())}),
        (ValueError, "as the first token", {"mode": ItemScoring([1] * 20, 1, LogprobRequest())}),
        (ValueError, "as the first token in request 1", items([3, 17])),
        (ValueError, "got none in request 1", items([2, 1])),
        (ValueError, "request 1 ending at row 22", items([4, 18])),
        (ValueError, "logprobs: expected an entry for each of 2", items([4, 16], [None])),
        (TypeError, r"logprobs\[1\]: expected a LogprobRequest", items([4, 16], [None, 5])),
        (TypeError, "logprobs: expected a LogprobRequest", items([4, 16], 5)),
        (TypeError, "mm_input_embeds: expected a torch.Tensor", {"mm_input_embeds": [1.0]}),
    ],
)
def test_bad_calls_are_named(error, message, change):
    good = {"hidden_states": torch.ones(TOKENS, HIDDEN), "head": torch.ones(VOCAB, HIDDEN)}
    with pytest.raises(error, match=message):
        LogitsProcessor(VOCAB)(**good | change)


@pytest.mark.parametrize(
    "bad",
    [
        {"vocab_size": 0},
        {"chunk_rows": 0},
        {"cap": math.nan},
        {"scale": math.inf},
        {"data_parallel": True},
        {"bf16_product": True, "fp32_product": True},
    ],
)
def test_bad_settings_are_refused_at_once(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        LogitsProcessor(**{"vocab_size": VOCAB} | bad)


@pytest.mark.large
def test_compiles_as_one_graph(hidden, weight):
    compiled = torch.compile(LogitsProcessor(VOCAB, cap=5.0), fullgraph=True, backend="aot_eager")
    want = exact(hidden, weight, cap=5.0)
    for rows in (TOKENS, 7):
        close(compiled(hidden[:rows], weight).next_token_logits, want[:rows])
    mode = Prefill(torch.tensor([7, 13], device=hidden.device))
    close(compiled(hidden, weight, mode).next_token_logits, want[[6, 19]])


@pytest.mark.cuda
def test_a_graph_follows_lengths_on_the_gpu_and_survives_bad_ones():
    hidden, weight = torch.randn(TOKENS, HIDDEN, device="cuda"), torch.randn(128, HIDDEN, device="cuda")
    processor, lengths = LogitsProcessor(VOCAB, cap=5.0), torch.tensor([1, 1], device="cuda")
    processor(hidden, weight, Prefill(lengths))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = processor(hidden, weight, Prefill(lengths))
    for new, rows in [([7, 13], [6, 19]), ([-5, 2**40], [0, 19])]:
        lengths.copy_(torch.tensor(new))
        graph.replay()
        close(got.next_token_logits, exact(hidden[rows], weight, cap=5.0))


MEMORY_PROBE = """
import resource, sys, torch
from kvcanary.logits import LogitsProcessor, LogprobRequest, Prefill

tokens = int(sys.argv[1])
hidden, weight = torch.randn(tokens, 8), torch.randn(262144, 8)
mode = Prefill([tokens], logprobs=[LogprobRequest(torch.randint(262144, (tokens,)))])
before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
[result] = LogitsProcessor(262144, cap=30.0)(hidden, weight, mode).logprobs
assert result.next_tokens.isfinite().sum() == tokens
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 - before)
"""


@pytest.mark.large
def test_peak_memory_follows_the_chunk_on_the_cpu():
    # Four chunks, each a product of 512 MiB. Two at once, or a copy of one, would be over.
    peak = subprocess.check_output([sys.executable, "-c", MEMORY_PROBE, "2048"])
    assert 0.4 * 2**30 < int(peak) < 0.75 * 2**30


@pytest.mark.cuda
@pytest.mark.large
@pytest.mark.parametrize(("fp32_product", "top_p"), [(False, 1.0), (True, 0.9)])
def test_a_32k_prompt_over_a_262k_vocabulary_takes_under_2_gib(fp32_product, top_p, record_property):
    tokens, vocab = 32768, 262144
    hidden, weight = (torch.randn(n, 2048, dtype=torch.bfloat16, device="cuda") / 3 for n in (tokens, vocab))
    following = torch.randint(vocab, (tokens,), device="cuda")
    mode = Prefill([tokens], logprobs=[LogprobRequest(following, top_k=5, top_p=top_p)])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    [result] = LogitsProcessor(vocab, cap=30.0, fp32_product=fp32_product)(hidden, weight, mode).logprobs

    peak = torch.cuda.max_memory_allocated() - before
    record_property("peak_gib", peak / 2**30)
    assert peak < 2 * 2**30
    want = (30 * torch.tanh(hidden[-4:].double() @ weight.double().T / 30)).log_softmax(1)
    assert_close(result.top[-4:].double(), want.topk(5).values - math.log(top_p), rtol=0, atol=0.1)


def test_the_fp32_product_holds_under_autocast(device):
    hidden, weight = torch.randn(3, 64, device=device), torch.randn(20, 64, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        logits = LogitsProcessor(20, fp32_product=True)(hidden, weight).next_token_logits
    torch.testing.assert_close(logits.double(), hidden.double() @ weight.double().T, rtol=0, atol=1e-4)
