import pytest
import torch

import guard_calls as calls
from canary_calls import longs, random_bytes
from kvcanary import Guard


@pytest.mark.parametrize("heads", [None, {"1": range(3), "2": range(3)}])
@pytest.mark.parametrize("transposed", [False, True])
def test_only_the_named_sources_of_each_page_count(device, heads, transposed):
    cache = random_bytes(4, 40, 3, 48, 16, device=device).permute(0, 1, 4, 2, 3)
    cache = cache if transposed else cache.contiguous()
    guard, pages = (
        Guard({str(index): view for index, view in enumerate(cache)}, heads=heads),
        range(39, 0, -2),
    )
    guard.record(calls.prefill(device, pages, 16))
    changed = {"0": 39, "1": 21, "2": 7, "3": 1}
    for name, page in changed.items():
        cache[int(name), page, 15, 2, 47] ^= 1
    for names in ("0", "1", "12", "03", "3210", "0123"):
        differs = guard.compare_pages(pages, list(names)).tolist()
        assert differs == [page in map(changed.get, names) for page in pages]
    assert guard.drain() == []


def test_it_sees_a_layer_that_arrives_late_in_a_step_that_passes(guard, pool, device):
    arriving, pool["v"][2] = pool["v"][2].clone(), 0
    with guard.step(calls.prefill(device, [1, 2], 16, 24, start=20), audit=longs([1], device).bool()) as step:
        early = guard.compare_pages([1, 2], ["v"], 20)
        pool["v"][2] = arriving
        in_time = guard.compare_pages([1, 2], ["v"], 20)
    assert (early.tolist(), in_time.tolist(), step.verdict().ok) == ([False, True], [False, False], True)


def test_what_has_no_record_does_not_pass(guard, device):
    assert guard.compare_pages(longs([1, 2, 0, 9, 64, -1], device), ["k"]).tolist() == [False] + [True] * 5
    assert guard.compare_pages([], ["k"]).tolist() == []


@pytest.mark.parametrize(("sources", "error"), [("k", TypeError), ([], ValueError), (["w"], ValueError)])
def test_bad_sources(guard, sources, error):
    with pytest.raises(error, match="sources: expected"):
        guard.compare_pages([1], sources)


@pytest.mark.cuda
def test_it_is_captured_in_a_graph_inside_a_step():
    cache = random_bytes(4, 16, 64, device="cuda")
    guard, graph, pages = Guard({"k": cache}), torch.cuda.CUDAGraph(), longs([1, 2], "cuda")
    guard.record(calls.prefill("cuda", [1, 2], 16))
    batch = calls.without_new_tokens(calls.reading("cuda", ([1, 2], 32)))
    guard.compare_pages(pages, ["k"])
    with torch.cuda.graph(graph):
        with guard.step(batch) as step:
            differs = guard.compare_pages(pages, ["k"])
        step.done()
    cache[2, 0, 0] ^= 1
    graph.replay()
    assert differs.tolist() == [False, True]
