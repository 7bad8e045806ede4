"""KVCANARY_KERNELS, on an engine of two modules. The real engines' folders have the rest."""

import importlib
import sys

import pytest
import torch

from engine_kernels import switched_on
from kvcanary.integrations import sglang, vllm
from kvcanary.integrations._call_sites import CallSite, answered, handed_back, replace


def ours(x):
    if isinstance(x, str):
        raise TypeError("x: expected a number")
    return 1 / x


SITE = CallSite("toy_kernel", "score", ours, ("toy_sampler",))


@pytest.fixture
def sampler(tmp_path, monkeypatch):
    (tmp_path / "toy_kernel.py").write_text("def score(x):\n    return 'theirs'\n")
    (tmp_path / "toy_sampler.py").write_text("from toy_kernel import score as alias\n")
    monkeypatch.syspath_prepend(tmp_path)
    with switched_on():
        yield importlib.import_module("toy_sampler")
    del sys.modules["toy_kernel"], sys.modules["toy_sampler"]


def test_a_refusal_goes_to_the_engine_and_another_error_does_not(sampler, caplog):
    replace([SITE])
    assert [sampler.alias(x) for x in (2, "a", 4, "b")] == [0.5, "theirs", 0.25, "theirs"]
    assert answered == handed_back == {"score": 2}
    assert caplog.messages == [
        "KVCANARY_KERNELS: score runs on kvcanary's kernel",
        "KVCANARY_KERNELS: score is left to the engine for calls like this one: x: expected a number",
    ]
    with pytest.raises(ZeroDivisionError):
        sampler.alias(0)


def test_a_caller_compiles_once(sampler):
    replace([SITE])
    graphs = []
    compiled = torch.compile(
        lambda x: sampler.alias(x), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert [compiled(torch.tensor(4.0)).item() for _ in range(3)] == [0.25] * 3
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("moved", "cause"),
    [
        (CallSite("toy_kernel", "gone", ours, ()), "cannot find toy_kernel.gone"),
        (CallSite("toy_gone", "score", ours, ()), "No module named 'toy_gone'"),
        (CallSite("toy_kernel", "score", lambda y: y, ()), r"expected the parameters \['y'\], got \['x'\]"),
        (CallSite("toy_kernel", "score", ours, ("toy_kernel",)), "toy_kernel does not use score"),
        (CallSite("toy_kernel", "score", ours, ("toy_gone",)), "toy_gone does not use score"),
    ],
)
def test_one_site_that_has_moved_leaves_all_as_they_were(sampler, moved, cause):
    with pytest.raises(LookupError, match=cause):
        replace([SITE, moved])
    assert sampler.alias(2) == "theirs"


def test_a_gpu_that_this_build_cannot_use(sampler, monkeypatch):
    monkeypatch.setattr("kvcanary._native.cuda_version", lambda: 0)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    with pytest.raises(RuntimeError, match="CPU-only"):
        replace([SITE])
    monkeypatch.setattr("torch.version.hip", "7.0")
    with pytest.raises(RuntimeError, match="ROCm"):
        replace([SITE])


@pytest.mark.parametrize(("plugin", "error"), [(vllm, ValueError), (sglang, SystemExit)])
def test_the_values_of_the_switch(monkeypatch, plugin, error):
    before = set(sys.modules)
    for value in ("", "0"):
        monkeypatch.setenv("KVCANARY_KERNELS", value)
        plugin.register()
    assert set(sys.modules) == before
    monkeypatch.setenv("KVCANARY_KERNELS", "on")
    with pytest.raises(error, match="KVCANARY_KERNELS: expected 0 or 1, got 'on'"):
        plugin.register()
