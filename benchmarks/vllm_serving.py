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
    REPEATS,
    compare,
    model_folder,
    prompts,
    take_turns,
)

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
def _engine(folder: str, mode: str, cache_bytes: int) -> Iterator[Any]:
    with mock.patch.dict(os.environ, KVCANARY=mode, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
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


def _guards_states(llm: Any) -> bool:
    worker = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker
    return worker.model_runner.kvcanary.rank.states is not None


def _throughput(name: str, engines: list[Any], requests: int, share: float) -> Row:
    before = _stats(engines[1])
    plain, guarded = take_turns([functools.partial(_serve, llm) for llm in engines], requests)
    after = _stats(engines[1])
    if (
        after.exits_audited - before.exits_audited != (1 + REPEATS) * requests
        or after.violations_found
        or after.faults
    ):
        raise RuntimeError(f"expected every request to be audited and clean, got {after}")
    return compare(f"{name}, {requests} at once, a generated token", guarded, plain, share)


@torch.inference_mode()
def _damage_everything(worker: Any) -> None:
    worker.model_runner.kv_caches[0].add_(1)


def _pause(name: str, llm: Any) -> Row:
    """A hit whose every page is bad, against the same hit with none."""
    times = []
    for seed in range(REPEATS):
        _serve(llm, prompts(1, seed), 1)
        healthy = _serve(llm, prompts(1, seed), 1)
        llm.llm_engine.engine_core.engine_core.collective_rpc(_damage_everything)
        times.append(_serve(llm, prompts(1, seed), 1) - healthy)
    if (healed := _stats(llm).requests_healed) != REPEATS:
        raise RuntimeError(f"expected {REPEATS} requests to be healed, got {healed}")
    return Row(f"{name}, the pause of healing {PROMPT_TOKENS} cached tokens", statistics.median(times))


def rows() -> Iterator[Row]:
    for name, (shape, cache_bytes, shares) in (CASES | HYBRID_CASES).items():
        # The guarded engine starts first, because a process loads its plugins once.
        with (
            model_folder(shape) as folder,
            _engine(folder, "heal", cache_bytes) as guarded,
            _engine(folder, "off", cache_bytes) as plain,
        ):
            if (name in HYBRID_CASES) != _guards_states(guarded):
                raise RuntimeError("expected the recurrent state to be guarded")
            for requests, share in shares.items():
                yield _throughput(name, [plain, guarded], requests, share)
            if name in CASES:
                yield _pause(name, guarded)
