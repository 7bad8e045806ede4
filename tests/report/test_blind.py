"""Faults at random places in random caches. The report gets the log and nothing else.

KVCANARY_BLIND_TRIALS=100 pytest -s tests/report/test_blind.py   # prints how often each cause was named
"""

import os
from collections import Counter
from random import Random

import pytest
import torch

from report import more_faults  # noqa: F401 (it adds to FAULTS)
from report.faults import FAULTS
from report.server import Server, incidents_in

TRIALS = int(os.environ.get("KVCANARY_BLIND_TRIALS", "6"))


def trial(inject, seed, log):
    random = Random(f"{inject.__name__} {seed}")
    torch.manual_seed(random.getrandbits(32))
    server = Server(
        log,
        ("heal", "fail", "log")[seed % 3],
        tags=seed % 2 == 1,
        transposed=random.random() < 0.5,
        layers=random.choice([3, 4, 6]),
        channels=random.choice([12, 16, 32]),
        dtype=random.choice([torch.bfloat16, torch.float16, torch.float32]),
    )
    other, request = server.start("other"), server.start("victim")
    assert incidents_in(log) == []
    inject(server, request, other, random)
    server.decode(request)
    return "+".join(sorted({incident["cause"] for incident in incidents_in(log)})) or "nothing"


@pytest.mark.parametrize("name", FAULTS)
def test_the_cause_that_is_named(name, tmp_path):
    cause, says, inject = FAULTS[name]
    named = Counter(trial(inject, seed, tmp_path / str(seed)) for seed in range(TRIALS))
    print(f"\n{name} ({cause}): {dict(named)}", end=" ")
    assert set(named) <= set(says.split(" or "))
