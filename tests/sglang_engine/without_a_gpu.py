"""What lets SGLang's code for a GPU run on a CPU, where its compiled operators are missing."""

import contextlib
from unittest import mock

import torch

from sglang_engine import cpu_attention, cpu_mamba
from sglang_engine.environment import ON_GPU

_OPS, _SERVER = "sglang.kernels.ops", "sglang.srt"

# SGLang looks these up as it imports its models, which it tries once in a process. None is called.
for _name in () if ON_GPU else (
    "sigmoid_gating_delta_rule_update", "gdn_gating", "sigmoid_mul", "qk_gemma_rmsnorm",
    "qk_gemma_rmsnorm_with_gate", "qkvzba_split_reshape_cat_contiguous",
):  # fmt: skip
    setattr(torch.ops.sgl_kernel, f"fused_{_name}_cpu", None)


def _triton():
    """SGLang has Triton kernels for all of speculation, which Triton's interpreter runs."""
    on_cpu = [f"{_OPS}.speculative.{name}" for name in ("eagle", "cache_locs", "spec_tree")]
    on_cpu += [f"{_OPS}.kvcache.cache_move", f"{_SERVER}.mem_cache.allocation"]
    on_cpu += [f"{_SERVER}.speculative.{name}" for name in ("eagle_utils", "ngram_worker")]
    return {
        **{f"{module}._is_cpu": False for module in on_cpu},
        **{
            f"{_OPS}.speculative.{name}._is_xpu": True
            for name in ("cache_locs", "spec_tree", "reconstruct_tree")
        },
        f"{_OPS}.attention.decode_attention.decode_attention_fwd": cpu_attention.decode,
        f"{_OPS}.attention.extend_attention.extend_attention_fwd": cpu_attention.extend,
    }


def _recurrent_layers(speculates):
    """The copy of a checkpoint in a decode step is SGLang's own kernel, in Triton's interpreter."""
    mamba, linear = f"{_SERVER}.layers.attention.mamba.mamba", f"{_SERVER}.layers.attention.linear"
    qwen = f"{_SERVER}.models.qwen3_5"
    values = {}
    for module, suffix in [(mamba, "_triton"), (f"{linear}.gdn_backend", ""), (f"{_SERVER}.models.lfm2", "")]:
        values[f"{module}.causal_conv1d_fn{suffix}"] = cpu_mamba.convolve
        values[f"{module}.causal_conv1d_update{suffix}"] = cpu_mamba.convolve_one
    if speculates:
        values[f"{mamba}.causal_conv1d_update_triton"] = cpu_mamba.convolve_drafts
        backend = f"{_SERVER}.layers.attention.hybrid_linear_attn_backend"
        values[f"{backend}.scatter_mamba_states_after_mtp_verify"] = cpu_mamba.keep_accepted
    return values | {
        f"{_SERVER}.arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer": lambda: True,
        f"{mamba}.mamba_chunk_scan_combined": cpu_mamba.scan,
        f"{mamba}.selective_state_update": cpu_mamba.scan_drafts if speculates else cpu_mamba.scan_one,
        f"{linear}.gdn_backend.fused_gdn_gating": cpu_mamba.gates,
        f"{linear}.kernels.gdn_triton.chunk_gated_delta_rule": cpu_mamba.delta_rule,
        f"{linear}.kernels.gdn_triton.fused_sigmoid_gating_delta_rule_update": cpu_mamba.delta_rule_one,
        f"{qwen}._is_cpu": False,
        f"{qwen}._GDN_FUSED_QKVZBA_RATIOS": (),
        f"{qwen}.fused_sigmoid_mul": lambda x, gate, **_: x * gate.reshape(x.shape).sigmoid(),
    }


class _Done:
    """A stream or an event on which all has happened."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, _):
        return lambda *_, **__: 1


def _copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


# HiCache's copies are made at once. All that decides on them is SGLang's own.
_HOST_TRANSFERS = {
    f"{_SERVER}.mem_cache.pool_host.base.HostKVCache.pin_memory": property(lambda _: False, lambda *_: None),
    **{
        f"{_SERVER}.mem_cache.pool_host.{kind}.transfer_kv_direct": _copy_rows
        for kind in ("mha", "mla", "dsa")
    },
    "torch.cpu.Event": _Done,
    "torch.cpu.Stream": _Done,
}


class _Unpinned(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(
            *args, **{name: each for name, each in (kwargs or {}).items() if name != "pin_memory"}
        )


@contextlib.contextmanager
def stand_ins(options):
    """Only those that these ServerArgs need."""
    options, values = {} if ON_GPU else options, {}
    if options.get("attention_backend") == "triton":
        values |= _triton()
    if "max_mamba_cache_size" in options:
        values |= _recurrent_layers("speculative_algorithm" in options)
    if options.get("enable_hierarchical_cache"):
        values |= _HOST_TRANSFERS
    if "kv_cache_dtype" in options:  # SGLang refuses fp8 on a CPU, although its attention there converts it
        values[f"{_SERVER}.mem_cache.kv_cache_dtype.current_platform"] = mock.Mock(is_cpu=bool)
    if options.get("kv_cache_dtype") == "fp4_mx_block16":
        values[f"{_SERVER}.mem_cache.kv_cache_configurator.is_float4_e2m1fn_x2"] = lambda _: True
        values[f"{_SERVER}.arg_groups.kv_cache_hook.handle_kv4_compatibility"] = lambda _: None
    with contextlib.ExitStack() as stack:
        for target, value in values.items():
            stack.enter_context(mock.patch(target, value, create=True))
        if options.keys() & {"lora_backend", "max_mamba_cache_size", "speculative_algorithm"}:
            stack.enter_context(_Unpinned())
        yield
