"""How SGLang is started here. The GPU's options need none of SGLang's compiled operators."""

import os
from pathlib import Path

import torch

from engines.servers import SGLANG_ENVIRONMENT

ON_GPU = torch.cuda.is_available()
TWO_RANKS = not ON_GPU or torch.cuda.device_count() > 1
CORES = ["python"] if ON_GPU else ["python", "rust"]

ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    ),
    # SGLang's own checks that no request or slot is lost.
    "SGLANG_ENABLE_RUNNING_REQS_CHECK": "1",
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",
    "SGLANG_MAMBA_CONV_DTYPE": "float32",  # or a recomputed state would be rounded at other tokens
}
OPTIONS = {"sampling_backend": "pytorch", "grammar_backend": "none", "disable_prefill_cuda_graph": True}
HICACHE = {"enable_hierarchical_cache": True, "hicache_ratio": 4}
STATES = {
    "max_mamba_cache_size": 40,
    "mamba_track_interval": 32,
}
"""For models with recurrent layers."""
NO_BUFFER = {"mamba_radix_cache_strategy": "no_buffer", "page_size": 1, "overlap": False}
if ON_GPU:
    ENVIRONMENT |= {
        name: SGLANG_ENVIRONMENT[name] for name in ("DO_NOT_TRACK", "GLOO_SOCKET_IFNAME", "SGLANG_HOST_IP")
    }
    ENVIRONMENT["TRITON_F32_DEFAULT"] = "tf32x3"  # plain TF32 rounds too coarsely to compare answers
    ENVIRONMENT["SGLANG_FORCE_FUSED_OP_BACKEND"] = "torch"
    # max_total_tokens bounds the cache. A small fraction would fail beside other tests' memory.
    OPTIONS |= {"attention_backend": "triton", "cuda_graph_max_bs_decode": 8, "mem_fraction_static": 0.9}
else:
    ENVIRONMENT |= SGLANG_ENVIRONMENT | {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    HICACHE |= {"hicache_io_backend": "direct", "hicache_mem_layout": "layer_first"}
    OPTIONS |= {"device": "cpu", "attention_backend": "torch_native", "disable_decode_cuda_graph": True}


def drafter(model, branches, method="STANDALONE"):
    options = {"algorithm": method, "num_draft_tokens": 2 * branches + 1}
    if method == "NGRAM":
        options |= {"ngram_max_bfs_breadth": branches}
    else:
        options |= {"draft_model_path": model, "num_steps": 2, "eagle_topk": branches}
    return {"attention_backend": "triton"} | {f"speculative_{name}": each for name, each in options.items()}
