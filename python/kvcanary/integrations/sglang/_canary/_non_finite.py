"""NaN and Inf in new KV. A hash cannot see them, since they are what was stored."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.kv_canary.config import CanaryMode
from sglang.srt.kv_canary.runner.future_tensor import DelayedDeviceHostHandler
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from torch import Tensor

from kvcanary.guard._alerts import RateLimitedLog


def last_layers(pool: Any) -> list[tuple[Tensor, Tensor | None]]:
    """Buffers with a row for each slot, each with its map of slots. NaN in any layer reaches the last."""
    if type(pool) is SWAKVPool:
        sliding = [(buffer, pool.full_to_swa_index_mapping) for buffer, _ in last_layers(pool.swa_kv_pool)]
        return last_layers(pool.full_kv_pool) + sliding
    if type(pool) is MLATokenToKVPool and not pool.use_dsa:
        buffers = pool.kv_buffer[-1:]
    elif type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd" and not pool.is_quantized_kv_cache:
        buffers = pool.k_buffer[-1:] + pool.v_buffer[-1:]
    else:
        buffers = []
    return [(buffer.view(pool.dtype), None) for buffer in buffers if buffer.numel()]


class NonFinite:
    """As SGLang's own findings are, it is reported a step later, so that nothing waits for the device."""

    def __init__(self, pool: Any, manager: Any) -> None:
        self._buffers, self._raises = last_layers(pool), manager.config.mode is CanaryMode.RAISE
        self._delayed = DelayedDeviceHostHandler(d2h_stream=manager._d2h_stream)
        self._log = RateLimitedLog("%s", "kv_canary: %d more steps stored NaN or Inf")

    def forward(self, original: Callable[..., Any], forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Around `ModelRunner.forward`."""
        output = original(forward_batch, *args, **kwargs)
        slots = forward_batch.out_cache_loc
        if self._buffers and slots is not None and len(slots):
            self._delayed.step(
                compute_on_device=lambda: self._a_bad_slot(slots), postprocess_on_host=self._report
            )
        return output

    def _a_bad_slot(self, slots: Tensor) -> Tensor:
        """Or 0, which is padding and may hold anything."""
        bad = torch.zeros_like(slots, dtype=torch.bool)
        for buffer, mapping in self._buffers:
            rows = slots if mapping is None else mapping[slots]
            bad |= ~buffer[rows].flatten(1).float().isfinite().all(dim=1) & (rows > 0)
        return (slots * bad).max()

    def _report(self, slot: Tensor) -> None:
        line = f"kv_canary violation: launch_tag=NEW_KV fail_reason=non_finite slot_idx={int(slot)}"
        if slot and self._raises:
            raise RuntimeError(line)
        self._log([line] if slot else [], False)
