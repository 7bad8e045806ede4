"""Tokens a second in SGLang: unguarded, with KVCANARY=heal, and with its own --kv-canary."""

import contextlib
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.report import Row
from benchmarks.throughput import CASES, NEW_TOKENS, compare, model_folder, switch, take_turns

# These need none of SGLang's compiled operators.
OPTIONS: dict[str, Any] = {
    "attention_backend": "triton",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "cuda_graph_max_bs_decode": 64,
    "disable_prefill_cuda_graph": True,
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "page_size": 16,
    "context_length": 2048,
    "max_running_requests": 64,
    "max_total_tokens": 76_800,
    "mem_fraction_static": 0.95,
}
ITS_OWN_CANARY = {"kv_canary": "log", "kv_canary_real_data": "all"}


def _run_engine(
    pipe: Connection, variables: dict[str, str], options: dict[str, Any], new_tokens: int
) -> None:
    """A process has room for one Engine."""
    os.environ.update(variables)
    import sglang

    engine = sglang.Engine(**options)
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    try:
        pipe.send("ready")
        while prompts := pipe.recv():
            start = time.perf_counter()
            outputs = engine.generate(input_ids=prompts, sampling_params=sampling)
            elapsed = time.perf_counter() - start
            if any(len(output["output_ids"]) != new_tokens for output in outputs):
                raise RuntimeError("a request failed")
            pipe.send(elapsed * 1e6)
    finally:
        engine.shutdown()


def _serve(pipe: Connection, prompts: list[list[int]]) -> float:
    pipe.send(prompts)
    return pipe.recv()


@contextlib.contextmanager
def _engine(model: str, mode: str, **options: Any) -> Iterator[Connection]:
    with tempfile.TemporaryDirectory() as folder, switch(mode) as variables:
        # torch's default rendezvous, a TCP store, listens on every interface.
        variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        options = OPTIONS | options | {"model_path": model}
        process = context.Process(target=_run_engine, args=(theirs, variables, options, NEW_TOKENS))
        process.start()
        theirs.close()
        try:
            ours.recv()
            yield ours
        finally:
            with contextlib.suppress(OSError):
                ours.send(None)
            process.join()


def rows() -> Iterator[Row]:
    for name, (shape, _, shares) in CASES.items():
        found = []
        # Three engines of the 8B shape do not fit on one GPU, so the baselines come one after the other.
        with model_folder(shape) as model, _engine(model, "heal") as guarded:
            for against, options in {"unguarded": {}, "with --kv-canary": ITS_OWN_CANARY}.items():
                with _engine(model, "off", **options) as baseline:
                    engines = [functools.partial(_serve, pipe) for pipe in (guarded, baseline)]
                    for requests, share in shares.items():
                        case = f"{name}, {requests} at once, a generated token, against SGLang {against}"
                        ours, theirs = take_turns(engines, requests)
                        found.append(compare(case, ours, theirs, 1.0 if options else share, against))
        yield from found  # only now is it known that the guard has stayed on
