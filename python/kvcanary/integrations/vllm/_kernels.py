"""`KVCANARY_KERNELS=1`: token_scores behind vLLM's logprobs of sampled, drafted and prompt tokens."""

from typing import Any

import torch
import vllm
from torch import Tensor

from kvcanary._arguments import expect_integer
from kvcanary.integrations._call_sites import SWITCH, CallSite, replace
from kvcanary.logits import token_scores

_MOST_TOP_K = 32
"""The end of token_scores' fast path."""


def _scores(
    logits: Tensor, top_k: int, tokens: Tensor, bounds: Any, chosen_ids: int, wants_logits: bool
) -> Any:
    """Column 0 is each row's own token. `bounds` says where each request's rows begin, and is only handed on."""
    from vllm.v1.outputs import LogprobsTensors

    expect_integer(top_k, "num_logprobs", 0, _MOST_TOP_K)
    if chosen_ids:
        raise ValueError("a request has logprob_token_ids")
    if vllm.envs.VLLM_BATCH_INVARIANT:
        # A row's last bits would depend on whether another request sends the batch to vLLM's own kernel.
        raise ValueError("VLLM_BATCH_INVARIANT is set")
    column = tokens[:, None]
    scores = token_scores(logits, column, top_k)
    ids = torch.cat((column, scores.top_ids), 1)
    values = logits.gather(1, ids).float() if wants_logits else torch.cat((scores.logprobs, scores.top), 1)
    field = "cu_num_generated_tokens_tensor" if isinstance(bounds, Tensor) else "cu_num_generated_tokens"
    return LogprobsTensors(ids, values, scores.ranks, **{field: bounds})


def _for_gpu_runner(
    logits: Tensor,
    num_logprobs: int,
    sampled_token_ids: Tensor,
    cu_num_logits: Any = None,
    logprob_token_ids_state: Any = None,
    expanded_idx_mapping: Any = None,
    max_per_req_token_ids: int = 0,
    logits_mode: bool = False,
) -> Any:
    return _scores(logits, num_logprobs, sampled_token_ids, cu_num_logits, max_per_req_token_ids, logits_mode)


def _for_cpu_runner(
    logits: Tensor,
    num_logprobs: int,
    sampled_token_ids: Tensor,
    cu_num_logits: Any = None,
    num_per_req_token_ids: Any = None,
    per_req_token_ids: Any = None,
    expanded_idx_mapping: Any = None,
    max_per_req_token_ids: int = 0,
    logits_mode: bool = False,
) -> Any:
    return _scores(logits, num_logprobs, sampled_token_ids, cu_num_logits, max_per_req_token_ids, logits_mode)


_GPU, _CPU = "vllm.v1.worker.gpu.sample", "vllm.v1.worker.cpu"
_GPU_SITE = CallSite(
    f"{_GPU}.logprob", "compute_topk_scores", _for_gpu_runner, (f"{_GPU}.sampler", f"{_GPU}.prompt_logprob")
)
_CPU_SITE = CallSite(f"{_CPU}.logprob", "compute_topk_scores", _for_cpu_runner, (f"{_CPU}.sampler",))


def install() -> None:
    try:
        from vllm.platforms import current_platform

        # With Triton, a CPU runs the GPU's runner.
        replace([_GPU_SITE, _CPU_SITE] if current_platform.is_cpu() else [_GPU_SITE])
    except (ImportError, LookupError, RuntimeError) as error:
        raise RuntimeError(
            f"kvcanary cannot put its kernels into vLLM {vllm.__version__}: {error}. "
            f"It knows vLLM 0.35. Unset {SWITCH} to run without them."
        ) from error
