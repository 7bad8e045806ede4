"""token_scores on the CPU beside torch's own ops, and prompt logprobs beside the head's product alone."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.report import Row
from benchmarks.scores import logits_and_targets, prompt_calls
from kvcanary.logits import token_scores

ROWS, PROMPT, HIDDEN = 32, 256, 1024


def _torch_scores(x: Tensor, targets: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """The target's and the top 5's logprobs, with no rank and no entropy."""
    if top_p < 1:
        ranked, order = x.sort(descending=True, stable=True)
        mass = ranked.softmax(1, dtype=torch.float32).cumsum_(1)
        ranked[:, 1:].masked_fill_(mass[:, :-1] >= top_p, -math.inf)
        x = torch.empty_like(x).scatter_(1, order, ranked)
    logprobs = x.log_softmax(1, dtype=torch.float32)
    return logprobs.gather(1, targets), logprobs.topk(5).values


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    time, note = partial(timing.host_time, calls=1, repeats=7), f"threads: {torch.get_num_threads()}"
    for kind, top_p in [("random", 1), ("sorted", 1), ("constant", 1), ("random", 0.9)]:
        x, targets = logits_and_targets(kind, ROWS, "cpu")
        ours, theirs = (
            partial(token_scores, x, targets, top_p=top_p),
            partial(_torch_scores, x, targets, top_p),
        )
        torch.testing.assert_close(ours().top, theirs()[1], rtol=0, atol=1e-3)
        case = f"top 5{f', top_p {top_p}' if top_p < 1 else ''}, {ROWS} {kind} rows"
        yield Row(case, time(ours), time(theirs), 1, note=note)

    calls = prompt_calls(PROMPT, HIDDEN, torch.bfloat16, "cpu")
    product = time(calls.pop("product"))
    for name, call in calls.items():
        yield Row(f"prompt of {PROMPT}, hidden {HIDDEN}, {name}", time(call), product, note=note)
