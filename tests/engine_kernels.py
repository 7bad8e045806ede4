"""What the tests of KVCANARY_KERNELS share."""

import contextlib
import math
import os
from unittest import mock

import pytest
import torch

from kvcanary.integrations import _call_sites

TOLERANCE = 1e-4
# Triton's interpreter, which runs the engines' GPU kernels on a CPU, has no bf16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.cuda)]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def switched_on():
    """With the counts at 0. Afterwards the engine has its own functions again."""
    _call_sites.answered.clear()
    _call_sites.handed_back.clear()
    try:
        with mock.patch.dict(os.environ, KVCANARY_KERNELS="1"):
            yield
    finally:
        _call_sites.restore()


def hard_logits(dtype):
    """Random, masked, tied, sorted, constant and far from 0, in rows that are further apart than they are long."""
    x = torch.randn(6, 5008, generator=torch.Generator().manual_seed(0)) * 3
    x[1, 3:] = -math.inf
    x[2] = x[2].round()
    x[3] = x[3].sort().values
    x[4] = 0
    x[5] += 3000
    return x.to(DEVICE, dtype)[:, :5003]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE, equal_nan=True)


def assert_same_top(ours, theirs):
    """Lists of (token, logprob), likeliest first. Tied tokens may swap, also with one that is not listed."""
    assert_close([value for _, value in ours], [value for _, value in theirs])
    assert len(dict(ours)) == len(ours)
    for token, value in ours:
        assert_close(value, dict(theirs).get(token, theirs[-1][1]))
