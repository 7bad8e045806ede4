import math

import pytest
import torch

from kvcanary.logits import non_finite_rows


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [1, 67, 5003])
def test_only_rows_that_cannot_be_sampled_are_named(device, dtype, width):
    values = [math.nan, math.inf, -math.inf, torch.finfo(dtype).max]
    cases = [(column, value) for column in (0, width // 2, width - 1, slice(None)) for value in values]
    logits = torch.zeros(len(cases), width + 1, dtype=dtype, device=device)[:, 1:]
    for row, (column, value) in enumerate(cases):
        logits[row, column] = value
    assert non_finite_rows(logits).tolist() == logits.double().softmax(1).isnan().any(1).tolist()
    assert non_finite_rows(logits[:0]).tolist() == []


def test_any_layout_and_float64(device):
    logits = torch.randn(3, 2050, device=device)
    logits[1, 8] = math.nan
    views = [logits.t().contiguous().t(), logits[:, ::2], logits.double(), logits._neg_view()]
    for view in [*views, logits.clone().requires_grad_()]:
        assert non_finite_rows(view).tolist() == [False, True, False]
    assert non_finite_rows(logits[1].expand(2, -1)).tolist() == [True, True]


@pytest.mark.parametrize(
    ("logits", "error"),
    [
        ([0.0], TypeError),
        (torch.zeros(3), ValueError),
        (torch.zeros(3, 0), ValueError),
        (torch.eye(2).int(), TypeError),
    ],
)
def test_bad_logits(logits, error):
    with pytest.raises(error, match="logits: expected"):
        non_finite_rows(logits)
