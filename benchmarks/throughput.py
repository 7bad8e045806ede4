"""The cases on which engines are timed with and without kvcanary, and how."""

import contextlib
import itertools
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers

from benchmarks.report import Row
from benchmarks.serving import LLAMA_3_8B

PROMPT_TOKENS, NEW_TOKENS = 1024, 128
FEWEST_TURNS, MOST_TURNS, SECONDS = 3, 15, 6
LLAMA_1B = LLAMA_3_8B | {
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "intermediate_size": 8192,
    "tie_word_embeddings": True,
}
# The shape, its cache's bytes, and by the number of requests, the least share of the unguarded speed.
CASES = {
    "8B": (LLAMA_3_8B, 12 * 2**30, {1: 0.995, 64: 0.99}),
    "1B": (LLAMA_1B, 4 * 2**30, {1: 0.99, 64: 0.99}),
}
LFM2_2_6B = {
    "model_type": "lfm2",
    "architectures": ["Lfm2ForCausalLM"],
    "vocab_size": 65536,
    "hidden_size": 2048,
    "conv_dim": 2048,
    "block_dim": 2048,
    "block_ff_dim": 10752,
    "block_auto_adjust_ff_dim": False,
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "full_attn_idxs": [2, 5, 9, 13, 17, 21, 24, 27],
}
HYBRID_CASES = {"hybrid 2.6B": (LFM2_2_6B, 4 * 2**30, {1: 0.99, 64: 0.99})}
_seeds = itertools.count(1000)  # so that no prompt is cached
Serve = Callable[[list[list[int]]], float]
"""Answers the prompts with NEW_TOKENS each, and returns the microseconds that this took."""


@contextlib.contextmanager
def model_folder(shape: dict[str, Any]) -> Iterator[str]:
    """It has no weights."""
    with tempfile.TemporaryDirectory() as folder:
        llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
        transformers.AutoConfig.for_model(**llama | shape).save_pretrained(folder)
        yield folder


def prompts(requests: int, seed: int) -> list[list[int]]:
    pick = random.Random(seed).choices
    return [pick(range(LFM2_2_6B["vocab_size"]), k=PROMPT_TOKENS) for _ in range(requests)]


@contextlib.contextmanager
def switch(mode: str) -> Iterator[dict[str, str]]:
    """An engine's variables. Afterwards, its events must show that the guard was on throughout, and silent."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "events.jsonl"
        yield {"KVCANARY": mode, "KVCANARY_LOG": str(log)}
        if mode != "off":
            events = {json.loads(line)["event"] for line in log.read_text().splitlines()}
            if events - {"stopped"} != {"started"}:
                raise RuntimeError(f"expected the guard to be on and silent, got the events {sorted(events)}")


def take_turns(engines: Sequence[Serve], requests: int) -> list[list[float]]:
    """For each engine, the microseconds of a generated token in each turn after a warm-up. The order alternates."""
    for serve in engines:
        serve(prompts(requests, next(_seeds)))
    times, deadline = [[] for _ in engines], time.monotonic() + SECONDS
    for turn in range(MOST_TURNS):
        if turn >= FEWEST_TURNS and time.monotonic() > deadline:
            break
        tokens = prompts(requests, next(_seeds))
        for serve, own in list(zip(engines, times, strict=True))[:: -1 if turn % 2 else 1]:
            own.append(serve(tokens) / (requests * NEW_TOKENS))
    return times


def compare(
    case: str, ours: list[float], baseline: list[float], share: float, against: str = "unguarded"
) -> Row:
    shares = [theirs / mine for theirs, mine in zip(baseline, ours, strict=True)]
    rate = 1e6 / statistics.median(baseline)
    note = f"{rate:,.0f} tokens/s {against}; {len(shares)} turns gave {min(shares):.3f} to {max(shares):.3f}"
    return Row(case, statistics.median(ours), statistics.median(baseline), share, note=note)
