"""One rank of a prefill-to-decode hand-over: `hand_over.py RANK STORE_FILE DEVICE`.

Prefill is token-major with pages of 16. Decode has head-major values, transposed keys and pages of 8.
"""

import json
import sys

import torch
import torch.distributed as dist

import guard_calls as calls
from kvcanary import Guard

TOKENS, HEADS, DIM = 37, 2, 16
NAMES = ["layer0.k", "layer0.v", "layer1.k", "layer1.v"]
IDENTITY = {"identities": [77]}


def prefill(device):
    cache = {name: torch.randn(8, 16, HEADS, DIM, device=device).bfloat16() for name in NAMES}
    guard, pages = Guard(cache), [5, 2, 7]
    guard.record(calls.prefill(device, pages, 16, TOKENS, **IDENTITY))
    export = guard.export_pages(pages, TOKENS)
    kv = torch.stack([view[pages].flatten(0, 1)[:TOKENS] for view in cache.values()])
    for message in (torch.tensor([len(export)]), export, kv.cpu()):
        dist.send(message, 1)


def decode(device, export, kv, lost):
    def zeros(*shape):
        return torch.zeros(9, *shape, dtype=torch.bfloat16, device=device)

    cache = {
        name: zeros(HEADS, DIM, 8).permute(0, 3, 1, 2)
        if name.endswith("k")
        else zeros(HEADS, 8, DIM).transpose(1, 2)
        for name in NAMES
    }
    guard, pages = Guard(cache, scrub_period=None), [8, 0, 3, 1, 6]
    for name, layer in zip(NAMES, kv.to(device), strict=True):
        for position in range(0 if name == lost else TOKENS):
            cache[name][pages[position // 8], position % 8] = layer[position]
    guard.restore_pages(pages, export)
    history = [[100 + position for position in range(TOKENS + 1)]]
    step = calls.prefill(device, pages, 8, TOKENS + 1, start=TOKENS, history=history, **IDENTITY)
    guard.audit(step)
    guard.verify(step)
    guard.record(step)
    guard.verify(calls.reading(device, (pages, TOKENS + 1), history=history, **IDENTITY))
    violations = guard.drain()
    return {
        "positions": [v.position for v in violations],
        "sources": list({v.sources for v in violations}),
        "slots_checked": guard.stats().slots_checked,
    }


def received(*shape, dtype):
    tensor = torch.empty(shape, dtype=dtype)
    dist.recv(tensor, 0)
    return tensor


def main(rank, store, device):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
    if rank == "0":
        prefill(device)
    else:
        export = received(received(1, dtype=torch.int64).item(), dtype=torch.uint8)
        kv = received(len(NAMES), TOKENS, HEADS, DIM, dtype=torch.bfloat16)
        print(
            json.dumps(
                {
                    "whole": decode(device, export, kv, None),
                    "layer lost": decode(device, export, kv, "layer1.v"),
                }
            )
        )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
