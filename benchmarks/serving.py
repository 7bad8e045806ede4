"""Tokens a second in transformers' continuous batching, with and without the Guard, on a Llama-3-8B shape."""

import contextlib
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from benchmarks.report import Row
from kvcanary.integrations.transformers import attach

REQUESTS, PROMPT_TOKENS, NEW_TOKENS = 32, 192, 48
REPEATS = 4

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
GRAPHS = {"use_cuda_graph": True, "q_padding_interval_size": REQUESTS, "kv_padding_interval_size": 8192}
MODES = {
    "CUDA graphs": GRAPHS | {"use_async_batching": False},
    "CUDA graphs, async batching": GRAPHS | {"use_async_batching": True},
    "eager": {"use_cuda_graph": False, "use_async_batching": False},
}


def _new_manager(model: Any, options: dict[str, Any]) -> Any:
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    config = transformers.ContinuousBatchingConfig(
        num_blocks=2 * REQUESTS, max_batch_tokens=1024, max_requests_per_batch=REQUESTS, **options
    )
    return model.init_continuous_batching(generation, config)


def _serve(manager: Any, seed: int) -> float:
    """Microseconds for each generated token, from the first request to the last result."""
    pick = random.Random(seed).choices
    prompts = [pick(range(LLAMA_3_8B["vocab_size"]), k=PROMPT_TOKENS) for _ in range(REQUESTS)]
    start = time.perf_counter()
    manager.add_requests(prompts)
    for _ in prompts:
        result = manager.get_result(timeout=60)
        if result is None or result.error:
            raise RuntimeError(f"the engine failed: {result and result.error}")
    elapsed = time.perf_counter() - start
    torch.cuda.synchronize()  # async batching leaves a step in flight
    return elapsed / (REQUESTS * NEW_TOKENS) * 1e6


def _compare(model: Any, mode: str) -> Row:
    managers = [_new_manager(model, MODES[mode]) for _ in range(2)]
    with attach(managers[1], on_violation="heal") as guard, contextlib.ExitStack() as running:
        for manager in managers:
            manager.start()
            running.callback(manager.stop)
            _serve(manager, seed=0)  # captures the graphs
        times = []
        for seed in range(1, 1 + REPEATS):
            order = (-1) ** seed
            times.append([_serve(manager, seed) for manager in managers[::order]][::order])
    stats = guard.stats()
    if stats.exits_audited != (1 + REPEATS) * REQUESTS or stats.violations_found or stats.faults:
        raise RuntimeError(f"the Guard did not find every request healthy: {stats}")
    plain, guarded = zip(*times, strict=True)
    rates = [
        f"{1e6 / statistics.median(t):,.0f} ({1e6 / max(t):,.0f} to {1e6 / min(t):,.0f})"
        for t in (plain, guarded)
    ]
    return Row(
        f"{mode}, a generated token",
        ours_us=statistics.median(guarded),
        baseline_us=statistics.median(plain),
        speedup=0.99,
        note=f"tokens/s: {rates[0]} unguarded, {rates[1]} guarded; transformers {transformers.__version__}",
    )


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and eager steps all differ
    config = transformers.AutoConfig.for_model("llama", **LLAMA_3_8B)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for mode in MODES:
        yield _compare(model, mode)
