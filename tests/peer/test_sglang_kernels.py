"""Against SGLang's GPU kernels, which `python -m benchmarks.peer` fetches."""

from pathlib import Path

import pytest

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
