"""Tokens a second in vLLM with logprobs=5, with and without KVCANARY_KERNELS=1."""

import functools
import os
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from benchmarks.report import Row
from benchmarks.throughput import CASES, NEW_TOKENS, compare, model_folder, take_turns
from benchmarks.vllm_serving import _engine
from kvcanary.integrations import _call_sites
from kvcanary.integrations.vllm import register

TOP = 5


def _serve(llm: Any, ours: bool, prompts: list[list[int]]) -> float:
    """Microseconds from the first request to the last result.

    vLLM samples outside its graphs, so one engine serves both sides, and they differ in nothing else.
    """
    from vllm import SamplingParams

    if ours:
        with mock.patch.dict(os.environ, KVCANARY_KERNELS="1"):
            register()
    llm.reset_prefix_cache()  # both sides get the same prompts
    inputs = [{"prompt_token_ids": each} for each in prompts]
    params = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False, logprobs=TOP
    )
    before, start = _call_sites.answered.total(), time.perf_counter()
    outputs = llm.generate(inputs, params, use_tqdm=False)
    elapsed, calls = time.perf_counter() - start, _call_sites.answered.total() - before
    _call_sites.restore()
    if any(len(output.outputs[0].logprobs) != NEW_TOKENS for output in outputs):
        raise RuntimeError("a request failed")
    if calls < NEW_TOKENS if ours else calls:
        raise RuntimeError(f"expected our kernel at {'every' if ours else 'no'} step, got {calls} calls")
    return elapsed * 1e6


def rows() -> Iterator[Row]:
    for name, (shape, cache_bytes, batches) in CASES.items():
        with model_folder(shape) as folder, _engine(folder, {"KVCANARY": "off"}, cache_bytes) as llm:
            _call_sites.restore()  # in case the caller's environment has the switch on
            for requests in batches:
                ours, theirs = take_turns(
                    [functools.partial(_serve, llm, on) for on in (True, False)], requests
                )
                case = f"{name}, {requests} at once, a generated token with the top {TOP}"
                yield compare(case, ours, theirs, 1.0, "with vLLM's kernels")
