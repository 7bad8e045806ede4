"""Overwrites cached pages just before a request hits them.

The file named by KVCANARY_TEST_FAULT_FILE holds the name of the fault. Without it the server is healthy.
"""

import os
from pathlib import Path

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

LAYER = 17


def _wrong_page(pool, slots, page_size):
    """In every layer, the prefix's last page holds the bytes of its first."""
    for layer in range(pool.layer_num):
        for buffer in (pool.get_key_buffer(layer), pool.get_value_buffer(layer)):
            buffer[slots[-page_size:]] = buffer[slots[:page_size]].clone()


def _lost_layer(pool, slots, page_size):
    """One layer's values are zero throughout the prefix."""
    pool.get_value_buffer(LAYER)[slots] = 0


FAULTS = {"wrong-page": _wrong_page, "lost-layer": _lost_layer}


def _before_forward(runner, forward_batch, *args, **kwargs):
    switch = Path(os.environ["KVCANARY_TEST_FAULT_FILE"])
    if not (switch.exists() and forward_batch.forward_mode.is_extend()):
        return
    rows = runner.req_to_token_pool.req_to_token[forward_batch.req_pool_indices]
    for row, cached in zip(rows, forward_batch.extend_prefix_lens.tolist(), strict=True):
        if cached:
            FAULTS[switch.read_text()](runner.token_to_kv_pool, row[:cached].long(), runner.page_size)


def register():
    target = "sglang.srt.model_executor.model_runner.ModelRunner.forward"
    HookRegistry.register(target, _before_forward, HookType.BEFORE)
