"""DeepSeek's indexer and sparse attention in plain torch, for want of DeepGEMM and FlashMLA.

The pool, and the kernels that store into it, are SGLang's own.
"""

import contextlib
import pkgutil
from unittest import mock

import torch

from sglang_engine.environment import ON_GPU

_LONGEST = 512


def _rows_of_tokens(batch, count):
    rows = batch.req_pool_indices
    if batch.forward_mode.is_extend_without_speculative():
        return rows.repeat_interleave(batch.extend_seq_lens.long())
    return rows[:, None].expand(-1, count // len(rows)).flatten()


def _choose(indexer, x, q_lora, positions, forward_batch, layer_id, **_):
    """The slots that each token attends to, or -1."""
    from sglang.srt.model_executor.forward_context import get_attn_backend

    backend = get_attn_backend()
    pool, width = backend.token_to_kv_pool, indexer.head_dim
    scale = x.float().abs().amax(1, keepdim=True).clamp(min=1e-3) / 64
    key = (x.float() / scale).to(torch.float8_e4m3fn)
    pool.set_index_k_scale_buffer(layer_id, forward_batch.out_cache_loc, key, scale)
    pages, edge = pool.get_index_k_with_scale_buffer(layer_id), pool.page_size * width
    keys = pages[:, :edge].reshape(-1, width).view(torch.float8_e4m3fn).float()
    keys *= pages[:, edge:].reshape(-1, 4).view(torch.float32)
    slots = backend.req_to_token[_rows_of_tokens(forward_batch, len(x)), :_LONGEST].long()
    is_ahead = torch.arange(slots.shape[1], device=x.device) > positions[:, None]
    scores = (x.float() @ keys.T).nan_to_num().gather(1, slots).masked_fill(is_ahead, -torch.inf)
    return slots.masked_fill(is_ahead, -1).gather(1, scores.topk(indexer.index_topk).indices)


def _attend(dense, backend, q, k, v, layer, forward_batch, *args, topk_indices=None, **options):
    if topk_indices is None:
        return dense(backend, q, k, v, layer, forward_batch, *args, **options)
    pool, rank = backend.token_to_kv_pool, layer.v_head_dim
    pool.set_mla_kv_buffer(layer, forward_batch.out_cache_loc, *k.split([rank, k.shape[-1] - rank], -1))
    rows = pool.get_key_buffer(layer.layer_id)[topk_indices.clamp(min=0), 0]
    if pool.dsa_kv_cache_store_fp8:
        scales = rows[..., rank : rank + 16].view(torch.float32).repeat_interleave(128, -1)
        rope = rows[..., rank + 16 :].view(torch.bfloat16)
        rows = torch.cat([rows[..., :rank].float() * scales, rope.float()], -1)
    is_absent, rows = topk_indices < 0, rows.float()
    rows = rows.masked_fill(is_absent[..., None], 0)
    scores = q.float().view(len(rows), -1, rows.shape[-1]) @ rows.mT * layer.scaling
    weights = scores.masked_fill(is_absent[:, None], -torch.inf).softmax(-1)
    return (weights @ rows[..., :rank]).flatten(1).to(q.dtype)


@contextlib.contextmanager
def sparse_attention():
    """For an engine with the Triton backend."""
    from sglang.srt.models.deepseek_common.attention_forward_methods import AttnForwardMethod

    backend = "sglang.srt.layers.attention.triton_backend.TritonAttnBackend"
    indexer = "sglang.srt.layers.attention.dsa.dsa_indexer"
    values = {
        "kvcanary.integrations.sglang._healing._indexer._SPARSE_BACKENDS": ("triton",),
        f"{indexer}.Indexer.__call__": _choose,
        f"{indexer}.Indexer._choose_sampled_prefill_topk": lambda _: None,
        f"{indexer}.resolve_num_sms": lambda: 132,
        "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA.dispatch_attn_forward_method": (
            lambda self, *_: setattr(self, "current_attention_backend", "triton") or AttnForwardMethod.MLA
        ),
    }
    for name in ("forward_extend", "forward_decode"):
        dense = pkgutil.resolve_name(f"{backend}.{name}")
        values[f"{backend}.{name}"] = lambda *args, dense=dense, **options: _attend(dense, *args, **options)
    if not ON_GPU:
        values["sglang.srt.mem_cache.kv_cache_configurator.current_platform.is_cpu"] = bool
        values["torch.cuda.get_device_capability"] = lambda *_: (9, 0)
    with contextlib.ExitStack() as stack:
        for target, value in values.items():
            stack.enter_context(mock.patch(target, value))
        yield
