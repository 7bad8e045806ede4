"""How vLLM is started here. The GPU's options need none of vLLM's compiled operators."""

import os
from pathlib import Path

import torch

ON_GPU = torch.cuda.is_available()

ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    ),
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
if ON_GPU:
    ENVIRONMENT["TRITON_F32_DEFAULT"] = "tf32x3"  # plain TF32 rounds too coarsely to compare answers
    _NATIVE = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")
    OPTIONS = {
        "attention_backend": "TRITON_ATTN",
        "gpu_memory_utilization": 0.1,
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "custom_ops": ["none"]},
        "kernel_config": {
            "enable_cutedsl_warmup": False,
            "enable_flashinfer_autotune": False,
            "ir_op_priority": {name: ["native"] for name in _NATIVE},
        },
    }
else:
    ENVIRONMENT |= {
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "TRITON_INTERPRET": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_TARGET_DEVICE": "cpu",
    }
    OPTIONS = {
        "enforce_eager": True,
        "kernel_config": {"enable_jit_warmup": False},
        "gpu_memory_utilization": 0.1,
    }
