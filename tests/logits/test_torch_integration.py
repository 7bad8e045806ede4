import pytest
import torch

from kvcanary.logits import softcap, softcap_, token_logprobs, token_scores


def pipeline(shards, targets, temperature):
    shards = softcap_(shards * 2, 50.0)
    logits = softcap(shards, 30.0, scale=0.5, vocab_size=shards.shape[0] * shards.shape[2] - 3)
    wide = softcap(logits, None, out=torch.empty_like(logits, dtype=torch.float32))
    softcap_(wide[:, :50], 5.0)
    return (
        wide,
        token_logprobs(wide, targets, cap=9.0),
        token_logprobs(logits, targets, temperature=temperature),
        token_scores(logits, targets, cap=9.0).top_ids,
        *token_scores(wide, targets, 3, keep_top_k=40, top_p=temperature / 2, min_p=0.01),
    )


def inputs(device, rows):
    shards = (torch.randn(2, rows, 111) * 30).to(device, torch.bfloat16)
    return shards, torch.randint(200, (rows, 2), device=device), torch.rand(rows, device=device) + 0.5


@pytest.mark.large
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiles_as_one_graph_with_changing_shapes(device):
    # On the CPU, Inductor's first C++ build would take longer than all the other tests together.
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(pipeline, fullgraph=True, dynamic=True, backend=backend)
    for rows in (3, 5):
        arguments = inputs(device, rows)
        torch.testing.assert_close(compiled(*arguments), pipeline(*arguments), rtol=0, atol=0)


@pytest.mark.large
def test_opcheck(device):
    shards, targets, temperature = inputs(device, 3)
    ops = torch.ops.kvcanary
    torch.library.opcheck(ops.softcap_, (shards, 30.0))
    torch.library.opcheck(ops.softcap, (shards, torch.empty(3, 200, device=device), 30.0, 0.5, 200))
    torch.library.opcheck(ops.token_logprobs, (shards[0], targets % 111, 30.0, None, temperature))
    truncation = (40, None, None, temperature / 2, 0.01, None)
    torch.library.opcheck(ops.token_scores, (shards[0], targets % 111, 3, 30.0, 0.7, None, *truncation))


def test_inputs_may_require_grad_and_results_never_do(device):
    logits = torch.randn(2, 9, device=device, requires_grad=True)
    assert not softcap(logits, 30.0).requires_grad
    assert not token_logprobs(logits, torch.arange(2, device=device)).requires_grad
    assert not any(each.requires_grad for each in token_scores(logits, torch.arange(2, device=device)))


@pytest.mark.cuda
def test_a_graph_replays_on_new_values():
    arguments = inputs("cuda", 4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = pipeline(*arguments)
    for _ in range(2):
        for argument, new in zip(arguments, inputs("cuda", 4), strict=True):
            argument.copy_(new)
        graph.replay()
        torch.testing.assert_close(results, pipeline(*arguments), rtol=0, atol=0)


def test_the_thread_count_changes_no_result():
    logits, targets = torch.randn(9, 50257) * 20, torch.randint(50257, (9, 700))
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            scores = token_scores(logits, targets, top_p=0.9)
            results.append((softcap(logits[:, 1:], 30.0), token_logprobs(logits, targets, cap=30.0), *scores))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)
