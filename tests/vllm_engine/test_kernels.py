"""KVCANARY_KERNELS=1 gives vLLM's own logprobs, from our kernel."""

import importlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from engine_kernels import DEVICE, DTYPES, assert_close, assert_same_top, hard_logits, switched_on
from kvcanary.integrations._call_sites import answered, handed_back
from kvcanary.integrations.vllm import register
from promises import prompt
from vllm_engine.environment import ON_GPU
from vllm_engine.harness import Engine

NAME, NEW = "compute_topk_scores", 4
PROMPTS = [prompt(21, 0), prompt(6, 1)]
REQUESTS = {
    "greedy": {"temperature": 0, "logprobs": 5, "prompt_logprobs": 5},
    "sampled": {"temperature": 1.5, "seed": 3, "logprobs": 20, "prompt_logprobs": 0},
    "past the fast path": {"temperature": 0, "logprobs": 33},
    "chosen tokens": {"temperature": 0, "logprob_token_ids": [7, 4000]},
}


def ask(engine, request):
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=NEW, ignore_eos=True, detokenize=False, **request)
    before = answered[NAME], handed_back[NAME]
    outputs = engine.llm.generate([{"prompt_token_ids": each} for each in PROMPTS], params, use_tqdm=False)
    return SimpleNamespace(
        tokens=[[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in outputs],
        scores=[[*(each.prompt_logprobs or [None])[1:], *each.outputs[0].logprobs] for each in outputs],
        calls=(answered[NAME] - before[0], handed_back[NAME] - before[1]),
    )


@pytest.fixture(scope="module")
def replies(models):
    """With and without. vLLM samples outside its graphs, so one engine gives both."""
    with switched_on(), mock.patch("vllm.plugins.plugins_loaded", False):
        engine = Engine(models["capped"], "off", max_logprobs=40, enable_prefix_caching=False)
        ours = {name: ask(engine, request) for name, request in REQUESTS.items()}
    with engine:
        return {name: (ours[name], ask(engine, request)) for name, request in REQUESTS.items()}


@pytest.mark.parametrize("name", REQUESTS)
def test_the_engine_gives_the_same_tokens_logprobs_and_ranks(replies, name):
    ours, theirs = replies[name]
    assert ours.tokens == theirs.tokens
    for tokens, our_scores, their_scores in zip(ours.tokens, ours.scores, theirs.scores, strict=True):
        scored = tokens[1:] if "prompt_logprobs" in REQUESTS[name] else tokens[-NEW:]
        for token, mine, other in zip(scored, our_scores, their_scores, strict=True):
            assert_close(mine[token].logprob, other[token].logprob)
            assert mine[token].rank == other[token].rank
            assert_same_top(*map(by_rank, (mine, other)))


def by_rank(scores):
    return [(token, each.logprob) for token, each in sorted(scores.items(), key=lambda pair: pair[1].rank)]


def test_the_counts_show_whose_kernel_ran(replies):
    for name, (ours, theirs) in replies.items():
        taken, left = ours.calls
        if "prompt_logprobs" in REQUESTS[name]:
            assert (taken > NEW, left) == (True, 0), name  # at each step, and for the prompts
        else:
            assert (taken, left >= NEW) == (0, True), name
        assert theirs.calls == (0, 0)


@pytest.fixture(params=["gpu.sample"] + ["cpu"] * (not ON_GPU))
def module(request):
    """Each runner's. On a CPU, Triton interprets the GPU runner's kernels."""
    return importlib.import_module(f"vllm.v1.worker.{request.param}.logprob")


def both(module, *args, **kwargs):
    theirs = module.compute_topk_scores(*args, **kwargs)
    with switched_on():
        register()
        register()  # vLLM may load a plugin twice
        return module.compute_topk_scores(*args, **kwargs), theirs


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("top_k", "logits_mode"), [(0, False), (5, False), (32, False), (5, True)])
def test_hard_rows(module, dtype, top_k, logits_mode):
    logits = hard_logits(dtype)
    if module.__name__.endswith("cpu.logprob"):
        logits = logits[:-1]  # far from 0, its own error is more than ours
    tokens = torch.arange(len(logits), device=DEVICE) * 999
    ours, theirs = both(module, logits, top_k, tokens, logits_mode=logits_mode)
    assert (answered, handed_back) == ({NAME: 1}, {})
    assert_close(ours.logprobs, theirs.logprobs)
    # For a token that is masked, vLLM's GPU kernel also counts the padding after the row.
    assert_close(ours.selected_token_ranks, theirs.selected_token_ranks.clamp(max=logits.shape[1]))
    assert_close(ours.logprob_token_ids[:, 0], theirs.logprob_token_ids[:, 0])
    assert_close(*(logits.gather(1, each.logprob_token_ids) for each in (ours, theirs)))
    assert all(len(set(row)) == top_k for row in ours.logprob_token_ids[:, 1:].tolist())


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_speculation_keeps_the_bounds_of_its_requests(module, kind):
    tokens = torch.zeros(6, dtype=torch.int32, device=DEVICE)
    ours, theirs = both(module, hard_logits(torch.float32), 2, tokens, kind([0, 4, 6]))
    assert answered == {NAME: 1}
    assert ours.tolists().cu_num_generated_tokens == [0, 4, 6]
    assert_close(ours[2:], theirs[2:])


@pytest.mark.parametrize(
    ("dtype", "variables", "reason"),
    [(torch.float64, {}, "float64"), (torch.float32, {"VLLM_BATCH_INVARIANT": "1"}, "VLLM_BATCH_INVARIANT")],
)
def test_what_we_cannot_do_exactly_is_left_to_vllm(module, caplog, dtype, variables, reason):
    from vllm import envs

    envs.disable_envs_cache()
    logits, tokens = hard_logits(dtype)[:1], torch.zeros(1, dtype=torch.int64, device=DEVICE)
    with mock.patch.dict(os.environ, variables):
        ours, theirs = both(module, logits, 2, tokens, logits_mode=True)
    assert (answered, handed_back) == ({}, {NAME: 1})
    assert reason in caplog.text
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_call_site_that_has_moved_is_named(module, monkeypatch):
    monkeypatch.setattr(module, NAME, lambda logits, novelty: None)
    with switched_on():
        with pytest.raises(
            RuntimeError, match=rf"vLLM 0\.35.*{NAME}: expected.*novelty.*Unset KVCANARY_KERNELS"
        ):
            register()
        monkeypatch.delattr(module, NAME)
        with pytest.raises(RuntimeError, match=f"cannot find {module.__name__}.{NAME}"):
            register()
