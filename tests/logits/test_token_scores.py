import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kvcanary.logits import token_logprobs, token_scores

# How far, in probability, rounding may move the edge of top_p. For min_p it is relative.
EDGE = 1e-5


def for_row(setting, row):
    return setting[row].item() if isinstance(setting, torch.Tensor) else setting


def counts_kept(ranked, scaled, keep_top_k, top_p, min_p):
    """The fewest and the most tokens that truncation may keep of a row that is sorted, likeliest first."""
    kept = len(ranked) if keep_top_k is None else int((ranked >= ranked[:keep_top_k][-1]).sum())
    p, counts = scaled[:kept].softmax(0), []
    for slack in (-EDGE, EDGE):
        count = kept
        if top_p is not None and top_p < 1:
            count = min(int((p.cumsum(0) < top_p + slack).sum()) + 1, kept)
        if min_p:
            count = min(count, int((p >= p[0] * min(min_p * (1 - 10 * slack), 1)).sum()))
        counts.append(count)
    return counts


def close(got, want):
    assert got.dtype == torch.float32
    # Past 1024, fp32's own spacing is more than 1e-4.
    good = ((got - want).abs() < (want.abs() * 2**-23).clamp(1e-4, 1e38)) | (got == want.float())
    good |= got.isnan() & want.isnan()
    assert good.all(), (got[~good][:5], want[~good][:5])


def check(logits, targets, top_k, cap=None, **options):
    """Against a full sort and a softmax in fp64."""
    scores = token_scores(logits, targets, top_k, cap=cap, **options)
    rows, vocab = logits.shape
    assert [each.shape for each in scores] == [targets.shape, (rows, top_k), (rows, top_k), (rows,), (rows,)]
    assert all(each.device == logits.device for each in scores)
    got = scores._make(each.cpu() for each in scores)
    for row, raw in enumerate(logits.cpu().double()):
        option = {name: for_row(value, row) for name, value in options.items()}.get
        ranked, ids = raw.sort(descending=True, stable=True)
        scaled = (ranked if cap is None else cap * torch.tanh(ranked / cap)) / option("temperature", 1)
        kept, most = counts_kept(ranked, scaled, option("keep_top_k"), option("top_p"), option("min_p"))
        if kept < most:
            # The edge is in doubt, so see where the kernel put it.
            alone = {name: option(name) for name in options}
            doubtful = token_scores(
                logits[row, None], ids[None, kept:most].to(logits.device), 0, cap=cap, **alone
            )
            kept += int(doubtful.logprobs.isfinite().sum())
        scaled[kept:] = -math.inf
        want = scaled.log_softmax(0)

        columns = targets[row].cpu().long().reshape(-1)
        inside = (columns >= 0) & (columns < vocab)
        by_id = torch.empty_like(want).scatter_(0, ids, want)
        close(got.logprobs[row].reshape(-1), by_id[columns * inside].where(inside, math.nan))
        assert torch.equal(got.top_ids[row], ids[:top_k])
        close(got.top[row], want[:top_k])
        close(got.entropy[row], torch.special.entr(want.exp()).sum())
        assert got.ranks[row] == ((raw >= raw[columns[0]]).sum() if inside[:1].any() else 0)
    return scores


def rows_of_every_shape(vocab):
    normal = torch.randn(vocab)
    return torch.stack(
        [
            normal * 3,
            normal * 20 - 100,
            (normal * 3).sort().values,
            (normal * 3).sort(descending=True).values,
            torch.full((vocab,), -2.5),
            normal.round() * normal.sign().roll(1),  # few values, and both zeros
            normal.where(torch.arange(vocab) % 1500 == vocab // 2 % 1500, -math.inf),
            normal - 2 * torch.arange(1, vocab + 1).log(),  # as in a real model, low ids are likelier
        ]
    )


def some_targets(logits, count=40):
    anywhere = torch.randint(logits.shape[1], (len(logits), count), device=logits.device)
    return torch.cat([anywhere, logits.argmax(1, keepdim=True)], 1)


@pytest.mark.parametrize(("vocab", "top_k"), [(1, 1), (111, 111), (2048, 32), (9001, 5), (50257, 20)])
@pytest.mark.parametrize(("cap", "temperature"), [(None, 1.0), (30.0, 0.15)])
@pytest.mark.every_isa
def test_against_fp64(device, dtype, vocab, top_k, cap, temperature):
    logits = rows_of_every_shape(vocab).to(device, dtype)
    check(logits, some_targets(logits), top_k, cap, temperature=temperature)


@pytest.mark.parametrize(
    "truncation",
    [
        {"keep_top_k": 1},
        {"keep_top_k": 50, "cap": 30.0},
        {"top_p": 0.9},
        {"top_p": 1e-60, "cap": 5.0},
        {"top_p": 0.9999999, "temperature": 0.5},
        {"min_p": 0.05, "cap": 30.0, "temperature": 1.3},
        {"min_p": 1.0},
        {"keep_top_k": 4, "top_p": 0.7},
        {"keep_top_k": 3000, "top_p": 0.95, "min_p": 0.001, "cap": 50.0, "temperature": 0.8},
    ],
    ids=str,
)
@pytest.mark.every_isa
def test_truncation_against_fp64(device, dtype, truncation):
    logits = rows_of_every_shape(5003).to(device, dtype)
    check(logits, torch.arange(5003, device=device).expand(len(logits), -1), 7, **truncation)


@pytest.mark.parametrize(("vocab", "rows"), [(262144, [0, 2, 4, 7]), (2**20 + 1025, [7])])
def test_the_widest_rows(device, vocab, rows):
    logits = rows_of_every_shape(vocab)[rows].to(device, torch.bfloat16)
    check(logits, some_targets(logits), 5, top_p=0.95, keep_top_k=200_000)


@pytest.mark.parametrize("top_k", [0, 33, 256, 257, 1024, 1025, 3001])
def test_any_top_k(device, top_k):
    logits = rows_of_every_shape(3001).to(device, torch.float16)
    check(logits, some_targets(logits)[:, 0], top_k)


@pytest.mark.parametrize(("top_k", "keep_top_k"), [(1, None), (5, None), (32, None), (5, 40), (128, 128)])
def test_ties_across_segments_and_their_runs(device, dtype, top_k, keep_top_k):
    logits = torch.randn(4, 40 * 1024 + 33).clamp(max=2)
    logits[0, 1023::1024] = logits[1, 31::32] = logits[2, -35:] = 3
    logits[3, torch.randperm(logits.shape[1])[:200]] = torch.randint(3, 9, (200,)).float()
    logits = logits.to(device, dtype)
    check(logits, some_targets(logits), top_k, keep_top_k=keep_top_k)


@pytest.mark.parametrize(("cap", "temperature"), [(1.0, 0.012), (30.0, 0.34), (30.0, 1.0), (128.0, 1.5)])
def test_logits_that_reach_the_cap(device, dtype, cap, temperature):
    logits = (torch.rand(4, 4096) * 2 - 1) * cap
    logits[1] *= 1.01
    logits[2] = logits[2] / 10 - 0.9 * cap
    logits[3] = logits[2].where(torch.arange(4096) != 77, 0.93 * cap)
    logits = logits.to(device, dtype)
    scores = check(logits, some_targets(logits), 5, cap, temperature=temperature)
    assert (scores.top <= 0).all()


def test_worked_example(device):
    logits = torch.tensor([[1.0, 4, 2, 0, 2, 1]], device=device).log()

    def probabilities(**truncation):
        scores = token_scores(logits, torch.arange(6, device=device)[None], **truncation)
        assert (scores.top_ids.tolist(), scores.ranks.tolist()) == ([[1, 2, 4, 0, 5]], [5])
        return pytest.approx(scores.logprobs[0].exp().tolist(), abs=1e-6)

    assert probabilities() == [0.1, 0.4, 0.2, 0, 0.2, 0.1]
    assert probabilities(keep_top_k=2) == probabilities(min_p=0.3).expected == [0, 0.5, 0.25, 0, 0.25, 0]
    assert probabilities(top_p=0.5) == [0, 2 / 3, 1 / 3, 0, 0, 0]
    # top_p sees what keep_top_k renormalised, and not what min_p did.
    assert probabilities(keep_top_k=3, top_p=0.45) == [0, 1, 0, 0, 0, 0]
    assert probabilities(min_p=0.3, top_p=0.45) == [0, 2 / 3, 1 / 3, 0, 0, 0]


@pytest.mark.parametrize(
    ("vocab", "top_p", "kept"), [(10, 0.3, 3), (10, 0.7, 7), (4096, 0.25, 1024), (4100, 0.25, 1025)]
)
def test_top_p_takes_equal_tokens_by_id_and_no_more_than_it_needs(device, vocab, top_p, kept):
    scores = token_scores(
        torch.ones(1, vocab, device=device), torch.arange(vocab, device=device)[None], top_p=top_p
    )
    assert scores.logprobs[0].isfinite().tolist() == [True] * kept + [False] * (vocab - kept)


def test_it_keeps_what_transformers_samples_from(device):
    transformers = pytest.importorskip("transformers")
    logits = torch.randn(5, 3000) * 2
    want = transformers.TemperatureLogitsWarper(0.8)(None, logits.double())
    want = transformers.TopKLogitsWarper(60)(None, want)
    want = transformers.TopPLogitsWarper(0.9)(None, want)
    want = transformers.MinPLogitsWarper(0.03)(None, want)
    everything = torch.arange(3000, device=device).expand(5, -1)
    got = token_scores(logits.to(device), everything, temperature=0.8, keep_top_k=60, top_p=0.9, min_p=0.03)
    close(got.logprobs.cpu(), want.log_softmax(1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_has_its_place_in_the_order(device, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    logits = values[values < math.inf][None].to(device)
    check(logits, some_targets(logits), logits.shape[1], temperature=1000.0)


@pytest.mark.parametrize("truncation", [{}, {"keep_top_k": 9, "top_p": 0.9, "min_p": 0.1}])
@pytest.mark.every_isa
def test_a_row_that_is_no_distribution_gives_nan_and_real_ids(device, dtype, truncation):
    logits = torch.randn(5, 3000).to(device, dtype)
    logits[0] = -math.inf
    logits[1, 77] = math.inf
    logits[2, 2999] = logits[3, :2048] = logits[4] = math.nan
    got = token_scores(logits, torch.full((5,), 2500, device=device), **truncation)
    assert all(each.isnan().all() for each in (got.logprobs, got.top, got.entropy))
    in_order = logits.where(~logits.isnan(), -math.inf).sort(descending=True, stable=True).indices
    assert torch.equal(got.top_ids, in_order[:, :5])
    assert torch.equal(got.ranks, (logits >= logits[:, 2500, None]).sum(1))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("temperature", [0.5, 2.0], [0.0, -1.0, math.inf, math.nan]),
        ("keep_top_k", [1, 40, 3000, 2**62], [0, -1, -(2**63)]),
        ("top_p", [0.1, 0.9, 1.0], [0.0, -0.5, 1.5, math.nan]),
        ("min_p", [0.0, 0.1, 1.0], [-0.1, 1.5, math.nan]),
    ],
)
def test_a_setting_for_each_row(device, name, good, bad):
    setting = torch.tensor(good + bad, device=device)
    logits = torch.randn(len(setting), 3000, device=device) * 3
    targets, count = some_targets(logits), len(good)
    got = token_scores(logits, targets, **{name: setting})
    check(logits[:count], targets[:count], 5, **{name: setting[:count]})
    for row, value in enumerate(good):
        for same in (value, setting[row]):
            alone = token_scores(logits[row, None], targets[row, None], **{name: same})
            assert_close(tuple(alone), tuple(each[row, None] for each in got), rtol=0, atol=0)
    assert all(each[count:].isnan().all() for each in (got.logprobs, got.top, got.entropy))
    assert torch.equal(got.top_ids, logits.topk(5).indices)


@pytest.mark.parametrize("options", [{}, {"cap": 30.0, "keep_top_k": 900, "top_p": 0.99}])
def test_a_row_depends_on_neither_its_batch_nor_its_address(device, dtype, options):
    # More rows than a GPU has multiprocessors, which gives each a smaller team than it has alone,
    # and each warp several segments.
    logits = (torch.randn(1200, 9011) * 3).to(device, dtype)
    targets = some_targets(logits, 2)
    together = token_scores(logits, targets, **options)
    for row in range(0, 1200, 149):
        alone = token_scores(logits[row, None].clone(), targets[row, None], **options)
        assert_close(tuple(alone), tuple(each[row, None] for each in together), rtol=0, atol=0)


@pytest.mark.repetitive
def test_more_rows_than_one_grid_holds(device):
    logits = torch.randn(66000, 3, device=device)
    targets = logits.argmin(1)
    got = token_scores(logits, targets, 1)
    assert_close(got.logprobs, token_logprobs(logits, targets))
    assert torch.equal(got.top_ids[:, 0], logits.argmax(1))
    assert (got.ranks == 3).all()


@settings(max_examples=120)
@given(
    data=st.data(),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    index_type=st.sampled_from([torch.int32, torch.int64]),
    vocab=st.sampled_from([1, 2, 31, 989, 1024, 2047, 2049, 8200]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "cap": st.just(30.0),
            "keep_top_k": st.integers(1, 12) | st.integers(1, 9000),
            "top_p": st.floats(0.01, 1),
            "min_p": st.floats(0, 1),
        },
    ),
)
def test_any_view_target_and_truncation(device, data, dtype, index_type, vocab, options):
    rows, k, offset = (data.draw(st.integers(0, most)) for most in (3, 4, 9))
    stride = data.draw(st.sampled_from([0, 1, vocab, vocab + 5]))
    # Reading anything outside the view would poison the result.
    memory = torch.full((offset + rows * stride + vocab + 9,), math.inf, dtype=dtype)
    for row in range(rows):
        memory[offset + row * stride :][:vocab] = (torch.randn(vocab) * 3).round(decimals=row)
    logits = memory.to(device).as_strided((rows, vocab), (stride, 1), offset)
    limits = torch.iinfo(index_type)
    target = st.integers(0, vocab - 1) | st.sampled_from([-1, vocab, limits.min, min(2**32, limits.max)])
    ids = torch.tensor(data.draw(st.lists(target, min_size=12, max_size=12)), dtype=index_type, device=device)
    check(logits, ids.view(4, 3).T[:rows, :k], data.draw(st.integers(0, min(vocab, 12))), **options)


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (TypeError, "logits: expected a torch.Tensor", lambda x: {"logits": None}),
        (ValueError, "logits: expected shape", lambda x: {"logits": x[0]}),
        (TypeError, "targets: expected dtype int64 or int32", lambda x: {"targets": x}),
        (ValueError, "top_k: expected 0 to 6, got 7", lambda x: {"top_k": 7}),
        (ValueError, "top_k: expected 0 to 6, got -1", lambda x: {"top_k": -1}),
        (TypeError, "top_k: expected an integer", lambda x: {"top_k": None}),
        (ValueError, "keep_top_k: expected 1 or more, got 0", lambda x: {"keep_top_k": 0}),
        (TypeError, "keep_top_k: expected an integer", lambda x: {"keep_top_k": 2.0}),
        (TypeError, "keep_top_k: expected dtype int64 or int32", lambda x: {"keep_top_k": x[:, 0]}),
        (ValueError, "top_p: expected more than 0 and at most 1, got 0", lambda x: {"top_p": 0}),
        (ValueError, "top_p: expected more than 0", lambda x: {"top_p": math.nan}),
        (TypeError, "top_p: expected a number", lambda x: {"top_p": [0.5, 0.5]}),
        (ValueError, r"top_p: expected shape \[2\]", lambda x: {"top_p": x[0]}),
        (ValueError, "min_p: expected 0 to 1, got 1.5", lambda x: {"min_p": 1.5}),
        (ValueError, "cap: expected", lambda x: {"cap": 0}),
        (ValueError, "temperature: expected", lambda x: {"temperature": 0}),
    ],
)
def test_bad_arguments_are_named(device, error, message, change):
    logits, targets = torch.ones(2, 6, device=device), torch.arange(2, device=device)
    with pytest.raises(error, match=message):
        token_scores(**{"logits": logits, "targets": targets, **change(logits)})
