import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcanary.logits import token_logprobs


def exact(logits, targets, cap=None, temperature=None):
    x, targets = logits.cpu().double(), targets.cpu().long()
    if cap is not None:
        x = cap * torch.tanh(x / cap)
    if temperature is not None:
        x = x / torch.as_tensor(temperature, dtype=torch.float64).cpu().reshape(-1, 1)
    columns = targets if targets.ndim == 2 else targets[:, None]
    inside = (columns >= 0) & (columns < x.shape[1])
    return x.log_softmax(1).gather(1, columns * inside).where(inside, math.nan).view(targets.shape)


def check(logits, targets, **options):
    got = token_logprobs(logits, targets, **options)
    assert (got.dtype, got.device) == (torch.float32, logits.device)
    want = exact(logits, targets, **options)
    # Past 1024, fp32's own spacing is more than 1e-4.
    error = (got.cpu() - want).abs() / torch.where(want.abs() < 1024, 1e-4, want.abs() * 2**-23)
    good = (error < 1) | (got.cpu() == want.float()) | (got.cpu().isnan() & want.isnan())
    assert got.shape == want.shape
    assert good.all(), (got.cpu()[~good][:5], want[~good][:5])
    return got


@pytest.mark.parametrize("vocab", [1, 111, 2048, 50257, 262144])
@pytest.mark.parametrize(("cap", "temperature"), [(None, None), (30.0, None), (None, 0.7), (50.0, 0.1)])
@pytest.mark.every_isa
def test_against_fp64(device, dtype, vocab, cap, temperature):
    logits = (torch.randn(4, vocab) * torch.tensor([[0.01], [3], [20], [200]])).to(device, dtype)
    targets = torch.cat([torch.randint(vocab, (4, 140), device=device), logits.argmax(1, keepdim=True)], 1)
    check(logits, targets, cap=cap, temperature=temperature)
    check(logits, targets[:, -1], cap=cap, temperature=temperature)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cap", [None, 30.0])
def test_every_16_bit_value_against_fp64(device, dtype, cap):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    logits = torch.stack([values, torch.ones_like(values)], 1).to(device)
    check(logits, torch.tensor([0, 1], device=device).expand(2**16, 2), cap=cap)


def test_large_logits_keep_their_precision(device):
    logits = torch.randn(2, 9000, device=device) + torch.tensor([[1e6], [-1e6]], device=device)
    check(logits, torch.tensor([5, 8999], device=device), temperature=0.9)


@pytest.mark.parametrize("cap", [None, 30.0])
@pytest.mark.every_isa
def test_infinities_and_nans_act_as_in_torch(device, dtype, cap):
    logits = torch.randn(6, 9000).to(device, dtype)
    logits[0, :8000] = logits[1] = logits[5, :8000] = -math.inf
    logits[5, 8000:] -= 1000
    logits[2, 77] = math.inf
    logits[3, 8999] = logits[4, :4096] = math.nan
    got = check(logits, torch.tensor([0, 77, 8500], device=device).expand(6, 3), cap=cap)
    assert got[0, 2].isfinite()
    assert got[3:5].isnan().all()


def test_a_temperature_for_each_row(device):
    logits, targets = torch.randn(6, 3000, device=device) * 9, torch.arange(6, device=device)
    temperature = torch.tensor([0.5, 2.0, 0.0, -1.0, math.inf, math.nan], device=device)
    got = token_logprobs(logits, targets, temperature=temperature)
    assert torch.equal(got[:2], check(logits[:2], targets[:2], temperature=temperature[:2].double()))
    assert got[2:].isnan().all()
    check(logits, targets, temperature=temperature[0])


@pytest.mark.parametrize("cap", [None, 30.0])
def test_a_row_depends_on_neither_its_batch_nor_its_address(device, dtype, cap):
    logits = (torch.randn(37, 20011) * 9).to(device, dtype)
    targets = torch.randint(20011, (37, 3), device=device)
    together = token_logprobs(logits, targets, cap=cap)
    for row in range(0, 37, 3):
        alone = token_logprobs(logits[row, None].clone(), targets[row, 1:2], cap=cap)
        assert torch.equal(alone, together[row, 1:2])


@settings(max_examples=120)
@given(
    data=st.data(),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    index_type=st.sampled_from([torch.int32, torch.int64]),
    vocab=st.sampled_from([1, 2, 31, 989, 1024, 2047, 2049, 8200]),
    cap=st.sampled_from([None, 30.0]),
)
def test_hostile_targets_and_strides(device, data, dtype, index_type, vocab, cap):
    rows, k, offset = (data.draw(st.integers(0, most)) for most in (5, 4, 9))
    stride = data.draw(st.sampled_from([0, 1, vocab, vocab + 5]))
    # Reading anything outside the view would poison the result.
    memory = torch.full((offset + rows * stride + vocab + 9,), math.nan, dtype=dtype)
    for row in range(rows):
        memory[offset + row * stride :][:vocab] = torch.randn(vocab) * 9
    logits = memory.to(device).as_strided((rows, vocab), (stride, 1), offset)
    limits = torch.iinfo(index_type)
    edges = [-1, -100, vocab, limits.min, limits.max, min(2**32, limits.max)]
    ids = data.draw(st.lists(st.integers(0, vocab - 1) | st.sampled_from(edges), min_size=40, max_size=40))
    strides = data.draw(st.tuples(st.integers(0, 5), st.integers(0, 5)))
    check(logits, torch.tensor(ids, dtype=index_type, device=device).as_strided((rows, k), strides), cap=cap)


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (TypeError, "logits: expected a torch.Tensor", lambda x, t: {"logits": None}),
        (TypeError, "targets: expected a torch.Tensor", lambda x, t: {"targets": [0, 1]}),
        (TypeError, "logits: expected dtype", lambda x, t: {"logits": x.double()}),
        (TypeError, "targets: expected dtype int64 or int32", lambda x, t: {"targets": t.float()}),
        (ValueError, "logits: expected shape", lambda x, t: {"logits": x[0]}),
        (ValueError, "logits: expected shape", lambda x, t: {"logits": x[:, :0]}),
        (ValueError, "logits: expected stride 1", lambda x, t: {"logits": x[:, ::2]}),
        (ValueError, r"targets: expected shape \[2\] or", lambda x, t: {"targets": t[:1]}),
        (ValueError, "cap: expected", lambda x, t: {"cap": 0}),
        (ValueError, "cap: expected", lambda x, t: {"cap": -math.inf}),
        (ValueError, "temperature: expected", lambda x, t: {"temperature": 0}),
        (ValueError, r"temperature: expected shape \[2\]", lambda x, t: {"temperature": x[0]}),
    ],
)
def test_bad_arguments_are_named(device, error, message, change):
    logits, targets = torch.ones(2, 6, device=device), torch.arange(2, device=device)
    with pytest.raises(error, match=message):
        token_logprobs(**{"logits": logits, "targets": targets, **change(logits, targets)})


@pytest.mark.cuda
@pytest.mark.large
def test_past_2_to_the_31_elements_with_little_memory():
    logits = torch.empty(8200, 262144, dtype=torch.bfloat16, device="cuda").normal_(std=9)
    targets = torch.randint(262144, (8200,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    got = token_logprobs(logits, targets, cap=30.0)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < logits.nbytes / 200
    assert torch.equal(got[-12:], check(logits[-12:], targets[-12:], cap=30.0))

    one_row = logits.view(1, -1)
    total = torch.stack([rows.float().logsumexp(1) for rows in logits.split(1025)]).double().logsumexp((0, 1))
    last = token_logprobs(one_row, torch.tensor([one_row.numel() - 1], device="cuda"))
    assert abs(last - (logits[-1, -1].double() - total)) < 1e-4
