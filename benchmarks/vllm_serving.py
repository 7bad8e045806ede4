"""Tokens a second in vLLM with and without KVCANARY=heal, and the pause that one healing causes."""

import contextlib
import functools
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks.report import Row
from benchmarks.throughput import (
    CASES,
    HYBRID_CASES,
    NEW_TOKENS,
    PROMPT_TOKENS,
    compare,
    model_folder,
    prompts,
    switch,
    take_turns,
)

_PAUSES = 5
_NATIVE = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")
# These need none of vLLM's compiled operators.
OPTIONS = {
    "attention_backend": "TRITON_ATTN",
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "custom_ops": ["none"]},
    "kernel_config": {
        "enable_cutedsl_warmup": False,
        "enable_flashinfer_autotune": False,
        "ir_op_priority": {name: ["native"] for name in _NATIVE},
    },
}


@contextlib.contextmanager
def _engine(
    folder: str, variables: dict[str, str], cache_bytes: int, own_process: bool = False
) -> Iterator[Any]:
    """With `own_process`, as in `vllm serve`, the engine does not share its thread with the front end."""
    with mock.patch.dict(os.environ, variables, VLLM_ENABLE_V1_MULTIPROCESSING=str(int(own_process))):
        from vllm import LLM

        llm = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            async_scheduling=True,
            max_model_len=2048,
            max_num_seqs=64,
            kv_cache_memory_bytes=cache_bytes,
            **{"gpu_memory_utilization": 0.4} | OPTIONS,
        )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def _serve(llm: Any, tokens: list[list[int]], new_tokens: int = NEW_TOKENS) -> float:
    """Microseconds from the first request to the last result."""
    from vllm import SamplingParams

    inputs = [{"prompt_token_ids": each} for each in tokens]
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    outputs = llm.generate(inputs, params, use_tqdm=False)
    elapsed = time.perf_counter() - start
    if any(len(output.outputs[0].token_ids) != new_tokens for output in outputs):
        raise RuntimeError("a request failed")
    return elapsed * 1e6


def _stats(llm: Any) -> Any:
    return llm.llm_engine.engine_core.engine_core.scheduler.kvcanary.findings.stats()


def _runner(llm: Any) -> Any:
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.model_runner


def _throughput(name: str, guarded: Any, plain: Any, shares: dict[int, float]) -> Iterator[Row]:
    for requests, share in shares.items():
        ours, theirs = take_turns([functools.partial(_serve, llm) for llm in (guarded, plain)], requests)
        yield compare(f"{name}, {requests} at once, a generated token", ours, theirs, share)


def _pause(name: str, llm: Any) -> Row:
    """A hit whose every page is bad, against the same hit with none."""
    times = []
    for seed in range(_PAUSES):
        _serve(llm, prompts(1, seed), 1)
        healthy = _serve(llm, prompts(1, seed), 1)
        with torch.inference_mode():  # not by a remote call, after which the weights would be sealed anew
            _runner(llm).kv_caches[0].add_(1)
        times.append(_serve(llm, prompts(1, seed), 1) - healthy)
    if (healed := _stats(llm).requests_healed) != _PAUSES:
        raise RuntimeError(f"expected {_PAUSES} requests to be healed, got {healed}")
    return Row(f"{name}, the pause of healing {PROMPT_TOKENS} cached tokens", statistics.median(times))


def _in_one_process(name: str, folder: str, cache_bytes: int, shares: dict[int, float]) -> Iterator[Row]:
    # The guarded engine starts first, because a process loads its plugins once.
    with (
        _engine(folder, {"KVCANARY": "heal"}, cache_bytes) as guarded,
        _engine(folder, {"KVCANARY": "off"}, cache_bytes) as plain,
    ):
        if (name in HYBRID_CASES) != (_runner(guarded).kvcanary.rank.states is not None):
            raise RuntimeError("expected the recurrent state to be guarded")
        found = list(_throughput(name, guarded, plain, shares))
        if (stats := _stats(guarded)).violations_found or stats.faults or not stats.exits_audited:
            raise RuntimeError(f"expected the requests to be audited and clean, got {stats}")
        yield from found
        if name in CASES:
            yield _pause(name, guarded)


def _as_served(name: str, folder: str, cache_bytes: int, shares: dict[int, float]) -> list[Row]:
    with (
        switch("heal") as variables,
        _engine(folder, variables, cache_bytes, own_process=True) as guarded,
        _engine(folder, {"KVCANARY": "off"}, cache_bytes, own_process=True) as plain,
    ):
        return list(_throughput(f"{name} in its own process", guarded, plain, shares))


def rows() -> Iterator[Row]:
    for name, (shape, cache_bytes, shares) in (CASES | HYBRID_CASES).items():
        with model_folder(shape) as folder:
            yield from _in_one_process(name, folder, cache_bytes, shares)
            if name != "8B":  # where the host does not set the pace either way
                yield from _as_served(name, folder, cache_bytes, shares)
