"""Against SGLang's GPU kernels, which `python -m benchmarks.peer` fetches."""

import random
from pathlib import Path

import pytest
import torch

from peer.random_steps import compare

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.large,
    pytest.mark.skipif(not (ROOT / ".peer/sglang").exists(), reason="run `python -m benchmarks.peer` first"),
]


def test_the_same_plans_records_counters_and_rings(monkeypatch):
    # One test, so that one process compiles SGLang's kernels.
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.canary_case import sglang_ops

    for faulty in (False, True):
        compare(sglang_ops(), "cuda", faulty=faulty, seeds=20, steps=20)


def test_the_same_ring_plans(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import peer
    from benchmarks.ring_case import RingCase

    rng = random.Random(0)
    rings = [(4, 8, False), (4, 16, False), (4, 8, True), (4, 16, True), (128, 128, False), (128, 256, False)]
    # SGLang plans short requests of one length in a way of their own.
    shapes = [(1, 65536, 65536), (7, 1, 3000), (300, 1, 40), (1024, 1, 9), (1024, 4, 4), (33, 2, 2)]
    for ring in rings:
        for requests, shortest, longest in shapes:
            extend = torch.tensor([rng.randint(shortest, longest) for _ in range(requests)])
            prefix = torch.tensor([rng.choice([0, rng.randrange(1000)]) for _ in range(requests)])
            RingCase(peer.ring_planner(), extend, prefix + extend, *ring).compare()
