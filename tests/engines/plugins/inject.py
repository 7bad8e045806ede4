"""Damages what the next cache hit reads, once. Write a key of FAULTS to the file that INJECT_FILE names.

With WEIGHTS in that file, the next forward finds a weight changed.
"""

import os
from pathlib import Path

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

LAYER = 17
WEIGHTS = "weights"
_prompts = []
"""The tokens and slots of each request so far."""


def _overwrite(pool, slots, _):
    for buffer in pool.k_buffer + pool.v_buffer:
        buffer[slots[8:]] = buffer[slots[:1]].clone()


def _lose_layers(pool, slots, _):
    for buffer in pool.v_buffer[LAYER:]:
        buffer[slots] = 0


def _flip_bit(pool, slots, _):
    """The top bit of an exponent, in a value that it leaves finite."""
    row = pool.v_buffer[LAYER][slots[len(slots) // 2]].view(-1)
    element = row[int(((row.abs() < 2**-4) & (row != 0)).nonzero()[0])]
    element[None].view(torch.uint8)[-1] ^= 0x40


def _store_nan(pool, slots, _):
    pool.v_buffer[LAYER][slots[-1]] = torch.nan


def _swap_prefix(_, slots, tokens):
    others = (theirs for known, theirs in _prompts if known[: len(slots)] != tokens[: len(slots)])
    slots.copy_(next(theirs for theirs in others if len(theirs) >= len(slots))[: len(slots)])


FAULTS = {
    "overwritten pages": _overwrite,
    "the last layers' values lost": _lose_layers,
    "one flipped bit": _flip_bit,
    "NaN in one row": _store_nan,
    "another user's prefix": _swap_prefix,
}


@torch.inference_mode()
def _after_preparing(_, batch, *__, **___):
    switch, pool = Path(os.environ["INJECT_FILE"]), batch.token_to_kv_pool_allocator.get_kvcache()
    for request, cached in zip(batch.reqs, batch.prefix_lens, strict=True):
        tokens, row = request.origin_input_ids, batch.req_to_token_pool.req_to_token[request.kv.req_pool_idx]
        _prompts.append((tokens, row[: len(tokens)].clone()))
        if cached > len(tokens) // 2 and switch.exists():
            FAULTS[switch.read_text()](pool, row[:cached], tokens)
            switch.unlink()


@torch.inference_mode()
def _before_forward(runner):
    switch = Path(os.environ["INJECT_FILE"])
    if switch.exists() and switch.read_text() == WEIGHTS:
        runner.model.model.norm.weight.neg_()
        switch.unlink()


def register():
    target = "sglang.srt.managers.tp_worker.TpModelWorker.forward_batch_generation"
    HookRegistry.register(
        target, lambda worker, *_, **__: _before_forward(worker.model_runner), HookType.BEFORE
    )
    target = "sglang.srt.managers.schedule_batch.ScheduleBatch.prepare_for_extend"
    HookRegistry.register(target, _after_preparing, HookType.AFTER)
