"""Flips one KV bit on request, as a faulty kernel or memory cell would.

Write {"buffer": "v_buffer", "layer": 17, "position": 3} to the file that FLIP_BIT_FILE names. After the next
forward, that position of the batch's first request is damaged, and the file holds {"slot": ...}.
"""

import json
import os
from pathlib import Path

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def _after_forward(_result, runner, forward_batch, *_, **__):
    path = Path(os.environ["FLIP_BIT_FILE"])
    order = json.loads(path.read_text()) if path.exists() else {}
    if "layer" not in order:
        return
    slot = int(runner.req_to_token_pool.req_to_token[forward_batch.req_pool_indices[0], order["position"]])
    pool = runner.token_to_kv_pool
    if hasattr(pool, "swa_kv_pool"):
        pool, slot = pool.swa_kv_pool, int(pool.full_to_swa_index_mapping[slot])
    getattr(pool, order["buffer"])[order["layer"]][slot].view(torch.uint8).view(-1)[-2] ^= 1
    path.write_text(json.dumps({"slot": slot}))


def register():
    target = "sglang.srt.model_executor.model_runner.ModelRunner.forward"
    HookRegistry.register(target, _after_forward, HookType.AFTER)
