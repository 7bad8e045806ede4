"""A rank's seal, without an engine."""

import pytest
import torch

from kvcanary.engine._results import Findings
from kvcanary.engine._tally import Tally, is_unfit
from kvcanary.engine._weights import RankWeights, select


@pytest.fixture
def model(device):
    model = torch.nn.Linear(512, 512).requires_grad_(False)
    model.packed = torch.nn.Parameter(torch.empty(0))
    model.workspace = torch.nn.Parameter(torch.zeros(4))
    model.register_buffer("scale", torch.tensor(0.5))
    model.register_buffer("rotary", torch.ones(4))
    return model.to(device)


def sealed(model, period="auto"):
    return RankWeights(lambda: select(model, model.bias.device, ["scale"]).tensors, 3, period)


def forward(weights, has_arrivals=True):
    weights.begin(has_arrivals)
    weights.end()
    torch.zeros(1, device=weights._seal._device).item()  # as the step's verdict waits for this stream


def test_only_what_cannot_change_is_sealed(model):
    tensors, left_out = select(model, model.bias.device, ["scale"])
    assert (list(tensors), left_out) == (["weight", "bias", "scale"], 1)


def test_a_bit_is_found_within_the_period_and_told_once(model):
    weights, news = sealed(model, 8), []
    model.weight.view(torch.int32)[400, 7] ^= 1
    for _ in range(3):
        for _ in range(8):
            forward(weights)
        news.append(weights.news())
    assert (news[0].rank, news[0].sources, news[1:]) == (3, ["weight"], [None, None])
    assert weights.are_damaged


@pytest.mark.parametrize(("name", "most"), [("weight", 1024), ("scale", 16)])
def test_the_delays_hold_in_forwards_that_start_no_request(model, name, most):
    weights = sealed(model)
    getattr(model, name).view(-1)[-1] += 1
    for _ in range(most):
        forward(weights, has_arrivals=False)
    assert weights.news().sources == [name]


def test_weights_that_sleep_has_discarded_may_be_replaced(model):
    weights = sealed(model)
    weights.sleep()
    model.weight.zero_()
    weights.unseal()
    model.weight = torch.nn.Parameter(model.bias.new_ones(4, 4), requires_grad=False)
    forward(weights)
    forward(weights)
    assert weights.news() is None
    model.weight[0, 0] = 2
    forward(weights)
    assert weights.news().sources == ["weight"]


@pytest.mark.parametrize("mode", ["heal", "fail", "log"])
def test_a_server_that_only_logs_stays_fit(mode):
    tally, stats = Tally(), Findings("log").stats()
    tally.started(mode, [0])
    assert not is_unfit(tally.totals(stats))
    tally.weights_damaged(1)
    assert is_unfit(tally.totals(stats)) == (mode != "log")
