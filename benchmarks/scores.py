"""token_scores beside vLLM's and SGLang's kernels, and prompt logprobs beside the head's product alone."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks import peer, real_logits, timing
from benchmarks.report import Row
from kvcanary.logits import LogitsProcessor, LogprobRequest, Prefill, token_scores

VOCAB, PROMPT = 151936, 8192
# What a prompt asks for beside its next tokens, and by hidden size the most times the product that each may take.
REQUESTS = {"next tokens": {}, "top 5": {"top_k": 5}, "top_p 0.9": {"top_p": 0.9}}
PROMPT_LIMITS = {1024: (1.3, 1.5, 2.5), 4096: (1.15, 1.2, 1.5)}
TRUNCATIONS = {"keep_top_k": 50, "top_p": 0.9, "min_p": 0.05}
# By the kind of rows, how many times as fast as the faster peer the top 5 should be.
SPEEDUPS = {"random": 3, "real": 3, "widened real": 3, "sorted": 1, "constant": 1}


def logits_and_targets(kind: str, rows: int, device: str) -> tuple[Tensor, Tensor]:
    """Sorted and constant rows are the hard ones for a search of the top k."""
    if kind.endswith("real"):
        return real_logits.batch(rows, device, None if kind == "real" else VOCAB)
    x = (torch.randn(rows, VOCAB, device=device) * 3).bfloat16()
    x = x.sort().values if kind == "sorted" else x.zero_() if kind == "constant" else x
    return x, torch.randint(VOCAB, (rows, 1), device=device)


def prompt_calls(tokens: int, size: int, dtype: torch.dtype, device: str) -> dict[str, timing.Work]:
    """The head's product alone, and then each of REQUESTS."""
    hidden = torch.randn(tokens, size, dtype=dtype, device=device)
    weight = torch.randn(VOCAB, size, dtype=dtype, device=device) * (3 / size**0.5)
    processor, following = LogitsProcessor(VOCAB), torch.randint(VOCAB, (tokens,), device=device)
    calls: dict[str, timing.Work] = {"product": lambda: hidden @ weight.T}
    for name, asked in REQUESTS.items():
        mode = Prefill([tokens], logprobs=[LogprobRequest(following, **asked)])
        calls[name] = partial(processor, hidden, weight, mode)
    return calls


def top_5_calls(x: Tensor, targets: Tensor) -> tuple[timing.Work, dict[str, timing.Work]]:
    """Ours, and the peers' by name, once they are seen to agree."""
    peer.load()
    from sglang.srt.layers.logsumexp import row_logsumexp_topk

    def sglang() -> tuple[Tensor, ...]:
        peak, log_sum, top, top_ids = row_logsumexp_topk(x, 5)
        total = (peak + log_sum)[:, None]
        return x.gather(1, targets) - total, top - total, top_ids

    vllm = partial(peer.vllm_logprobs().compute_topk_scores, x, 5, targets[:, 0])
    ours = partial(token_scores, x, targets, 5)
    scores, theirs, same = ours(), vllm(), partial(torch.testing.assert_close, rtol=0, atol=1e-4)
    same(scores[:3], sglang())
    same(torch.cat(scores[:2], 1), theirs.logprobs)
    same(scores.ranks, theirs.selected_token_ranks)
    # vLLM's tied tokens come in no fixed order, so its ids are compared by their logits.
    same(x.gather(1, scores.top_ids), x.gather(1, theirs.logprob_token_ids[:, 1:]))
    return ours, {"vLLM": vllm, "SGLang": sglang}


def _top_5(kind: str, count: int) -> Row:
    x, targets = logits_and_targets(kind, count, "cuda")
    ours, peers = top_5_calls(x, targets)
    times = {name: timing.device_time(call) for name, call in peers.items()}
    return Row(
        f"top 5, {count} {kind} rows" + ("" if x.shape[1] == VOCAB else f" of {x.shape[1]:,}"),
        timing.device_time(ours),
        min(times.values()),
        SPEEDUPS[kind],
        bytes_moved=x.nbytes,
        note=", ".join(f"{name} {time:,.1f}" for name, time in times.items()),
    )


def _options(count: int) -> Iterator[Row]:
    x, targets = logits_and_targets("random", count, "cuda")

    def time(**options: float) -> float:
        return timing.device_time(partial(token_scores, x, targets, **options))

    plain = time()
    yield Row(f"top 20, {count} rows", time(top_k=20), limit_us=1.5 * plain)
    for name, value in TRUNCATIONS.items():
        yield Row(f"{name} {value}, {count} rows", time(**{name: value}), limit_us=4 * plain)
    at_2_4_tb = x.nbytes / 2.4e6 if count >= 2048 else None
    yield Row(f"cap 30, {count} rows", time(cap=30.0), limit_us=at_2_4_tb, bytes_moved=x.nbytes)


def _wall_time(work: timing.Work) -> float:
    """A request's targets are copied to the GPU, which a graph cannot capture."""
    return timing.host_time(lambda: (work(), torch.cuda.synchronize()), calls=1, repeats=7)


def _prompts(size: int) -> Iterator[Row]:
    calls = prompt_calls(PROMPT, size, torch.bfloat16, "cuda")
    product = _wall_time(calls.pop("product"))
    for (name, call), most in zip(calls.items(), PROMPT_LIMITS[size], strict=True):
        yield Row(
            f"prompt of {PROMPT}, hidden {size}, {name}", _wall_time(call), product, limit_us=most * product
        )


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    for kind in SPEEDUPS:
        for count in (1, 32, 256, 2048):
            yield _top_5(kind, count)
    for count in (32, 2048):
        yield from _options(count)
    for size in PROMPT_LIMITS:
        yield from _prompts(size)
