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
