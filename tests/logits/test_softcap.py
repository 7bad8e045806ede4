import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcanary.logits import softcap, softcap_

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


def exact(x, cap, scale=1.0):
    scaled = x.cpu().double() * scale
    return scaled if cap is None else cap * torch.tanh(scaled / cap)


def assert_rounded(got, want):
    """`got` is what some value within 1e-6 of `want` rounds to."""
    got = got.cpu()
    assert got.shape == want.shape
    ends = [(want * factor).to(got.dtype) for factor in (1 - 1e-6, 1 + 1e-6)]
    good = (torch.minimum(*ends) <= got) & (got <= torch.maximum(*ends)) | (got.isnan() & want.isnan())
    assert good.all(), (got[~good][:5], want[~good][:5])


def every_value(dtype):
    """All of a 16-bit type, or a million fp32 values spread over every exponent."""
    if dtype == torch.float32:
        return torch.arange(-(2**31), 2**31, 4099).int().view(dtype)
    return torch.arange(-(2**15), 2**15).short().view(dtype)


@pytest.mark.parametrize("cap", [30.0, 50.0, 0.37, 1e4])
@pytest.mark.every_isa
def test_every_value_against_fp64(device, dtype, cap):
    x = every_value(dtype).to(device)
    wide = softcap(x, cap, out=torch.empty_like(x, dtype=torch.float32))
    assert_rounded(wide, exact(x, cap))
    assert wide.nan_to_num().abs().max() == cap
    torch.testing.assert_close(softcap_(x, cap), wide.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.every_isa
def test_fp32_error_where_tanh_bends(device):
    x = torch.linspace(-400, 400, 2_000_003, device=device)
    assert_rounded(softcap(x, 30.0, scale=0.77), exact(x, 30.0, 0.77))


@pytest.mark.parametrize("source", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.every_isa
def test_casts_round_as_torch_does(device, source, dtype):
    x = every_value(source)
    if source == torch.float32 and dtype != source:
        steps = every_value(dtype).double().sort().values
        x = torch.cat([x, ((steps[1:] + steps[:-1]) / 2).float(), torch.tensor([65519.99, 65520.0])])
    got = softcap(x.to(device), None, out=torch.empty_like(x, dtype=dtype, device=device))
    torch.testing.assert_close(got.cpu(), x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_special_values(device):
    x = torch.tensor([2000, math.inf, -math.inf, 1e-30, 1e-44, -0.0, math.nan])
    got = softcap(x.to(device), 30).cpu()
    assert got[:3].tolist() == [30, 30, -30]
    assert torch.equal(got[3:6].view(torch.int32), x[3:6].view(torch.int32))
    assert got[6].isnan()


@pytest.mark.cuda
def test_cpu_and_cuda_give_the_same_values(dtype):
    x = torch.cat([every_value(dtype), (torch.randn(10**6) * 50).to(dtype)])
    on_cpu, on_gpu = (
        softcap(x, 30.0, scale=0.9, out=torch.empty_like(x, dtype=torch.float32)) for x in (x, x.cuda())
    )
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=120)
@given(data=st.data(), source=DTYPES, target=DTYPES, cap=st.sampled_from([30.0, None]))
def test_any_layout_writes_its_output_and_nothing_else(device, data, source, target, cap):
    world, rows = data.draw(st.integers(1, 3)), data.draw(st.integers(0, 4))
    shard = data.draw(st.sampled_from([0, 1, 7, 111, 989, 2048, 4099, 30011]))
    vocab = world * shard - data.draw(st.integers(0, world * shard))
    # The input's rows and shards may overlap or repeat: it is only read.
    strides = [data.draw(st.sampled_from([0, 1, n, n + 3, 2 * n])) for n in (rows * shard, shard)]
    x_offset, offset, gap = (data.draw(st.integers(0, 9)) for _ in range(3))
    memory = (torch.randn(x_offset + world * strides[0] + rows * strides[1] + shard) * 40).to(device, source)
    x = memory.as_strided((world, rows, shard), (*strides, 1), x_offset)
    room = torch.full((offset + rows * (vocab + gap) + 9,), 777.0, dtype=target, device=device)
    out = room.as_strided((rows, vocab), (vocab + gap, 1), offset)

    assert softcap(x, cap, out=out, scale=-0.6, vocab_size=vocab) is out

    assert_rounded(out, exact(torch.cat(list(x), dim=1)[:, :vocab], cap, -0.6))
    out.fill_(777.0)
    assert (room == 777.0).all()


@settings(max_examples=120)
@given(
    axes=st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 1, 1, 2, 4, 5, 16, 21, 90])), max_size=4)
)
def test_in_place_caps_each_element_once_or_refuses(device, axes):
    shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
    memory = torch.randn(1200, device=device) * 40
    before = memory.cpu().clone()
    cells = torch.arange(1200).as_strided(shape, strides, 3).flatten()
    want = before.double()
    try:
        softcap_(memory.as_strided(shape, strides, 3), 30.0)
    except ValueError:
        spread = sorted((stride, size) for size, stride in axes if size > 1)
        nested = all(
            outer >= inner * size for (inner, size), (outer, _) in itertools.pairwise([(1, 1), *spread])
        )
        assert not nested or (shape[-1] > 1 and strides[-1] != 1)
    else:
        assert len(cells.unique()) == len(cells)
        want[cells] = exact(before[cells], 30.0)
    assert_rounded(memory, want)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[..., 1:-2],
        lambda x: x[:, -2:],
        lambda x: x[::2, :1],
        lambda x: x.transpose(0, 1),
    ],
)
def test_in_place_on_views(device, dtype, view):
    x = (torch.randn(3, 5, 4099) * 40).to(device, dtype)
    want = x.cpu().double()
    view(want).copy_(exact(view(x), 30.0))
    target = view(x)
    assert softcap_(target, 30.0) is target
    assert_rounded(x, want)


def test_the_result_has_the_cropped_shape_and_the_inputs_dtype(device, dtype):
    x = torch.randn(2, 3, 5).to(device, dtype)
    assert softcap(x, 30.0).shape == (3, 10)
    assert softcap(x, 30.0, vocab_size=7).shape == (3, 7)
    assert softcap(x[0], 30.0, vocab_size=4).shape == (3, 4)
    assert softcap(x[0, 0], 30.0).shape == (5,)
    assert softcap(x, 30.0).dtype == dtype


def test_out_may_be_the_input_or_other_columns_of_its_matrix(device):
    x = torch.randn(4, 20, device=device) * 40
    want = exact(x[:, :10], 30.0)
    assert_rounded(softcap(x[:, :10], 30.0, out=x[:, 10:]), want)
    assert_rounded(softcap(x, 30.0, out=x[:, :10], vocab_size=10), want)


def test_more_rows_and_shards_than_a_grid_side(device):
    x = torch.randn(70_000, 1, 3, device=device) * 40
    assert_rounded(softcap(x[:, 0, :2], 30.0), exact(x[:, 0, :2], 30.0))
    assert_rounded(softcap(x, 30.0), exact(x.view(1, -1), 30.0))


@pytest.mark.parametrize("cap", [0, -1.0, math.inf, math.nan, 1e-60, 1e60, 10**400])
def test_a_bad_cap_is_refused(device, cap):
    for x in (torch.ones(3, device=device), torch.ones(0, device=device)):
        for function in (softcap, softcap_):
            with pytest.raises(ValueError, match=r"cap: expected .* positive and finite"):
                function(x, cap)
        assert (x == 1).all()


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "x: expected a torch.Tensor", lambda x: softcap([1.0], 30)),
        (TypeError, "x: expected dtype", lambda x: softcap(x.double(), 30)),
        (TypeError, "out: expected dtype", lambda x: softcap(x, 30, out=x.int())),
        (TypeError, "cap: expected a number", lambda x: softcap(x, "30")),
        (TypeError, "cap: expected a number", lambda x: softcap_(x, None)),
        (TypeError, "vocab_size: expected an integer", lambda x: softcap(x, 30, vocab_size=2.0)),
        (ValueError, "vocab_size: expected 0 to 6", lambda x: softcap(x, 30, vocab_size=2**50)),
        (ValueError, "vocab_size: expected 0 to 6", lambda x: softcap(x, 30, vocab_size=-1)),
        (ValueError, "scale: expected", lambda x: softcap(x, 30, scale=math.nan)),
        (ValueError, "x: expected shape", lambda x: softcap(x[None, None], 30)),
        (ValueError, "x: expected stride 1", lambda x: softcap(x.T, 30)),
        (ValueError, r"out: expected shape \[4, 6\]", lambda x: softcap(x, 30, out=x[:, :5].clone())),
        (ValueError, "overlaps the input", lambda x: softcap(x[:3], 30, out=x[1:])),
        (ValueError, "overlaps the input", lambda x: softcap(x[:, :4], 30, out=x[:, 2:])),
        (ValueError, "overlaps the input", lambda x: softcap(x.view(2, 2, 6), 30, out=x.view(2, 12))),
        (ValueError, "overlaps the input", lambda x: softcap(x.view(torch.half)[:, :6], 30, out=x)),
        (ValueError, "rows that do not overlap", lambda x: softcap_(x.as_strided((2, 6), (3, 1)), 30)),
        (ValueError, "requires grad", lambda x: softcap_(x.requires_grad_(), 30)),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(device, error, message, call):
    x = torch.full((4, 6), 99.0, device=device)
    with pytest.raises(error, match=message):
        call(x)
    assert (x == 99).all()


@pytest.mark.cuda
@pytest.mark.large
@pytest.mark.parametrize("crop", [0, 1], ids=["packed", "strided"])
def test_past_2_to_the_31_elements(crop):
    x = torch.empty(8200, 262144, dtype=torch.bfloat16, device="cuda").normal_(std=40)[:, crop:]
    want = x.clone()
    for rows in want.split(1025):
        softcap_(rows, 30.0)
    assert_rounded(want[-1], exact(x[-1], 30.0))
    shards = softcap(x.unflatten(0, (2, 4100)), 30.0)
    assert torch.equal(shards[:, x.shape[1] :], want[4100:])
    assert torch.equal(softcap_(x, 30.0), want)


@pytest.mark.parametrize("write", [lambda x: softcap_(x, 1.0), lambda x: softcap(x + 1, 1.0, out=x)])
def test_autograd_notices_the_write(device, write):
    weight, x = torch.ones(4, device=device, requires_grad=True), torch.full((4,), 9.0, device=device)
    loss = (weight * x).sum()
    write(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
