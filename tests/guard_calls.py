"""Builds Guard batches from lists, and reads records back through the documented export format."""

import struct

import torch

import kvcanary


def exported_rows(guard, pages, num_tokens=None):
    """Each slot's [token, position, prev, kv, identity, digests...]."""
    data = guard.export_pages(pages, num_tokens).numpy().tobytes()
    (num_sources,) = struct.unpack_from("<I", data, 12)
    return [list(row) for row in struct.iter_unpack(f"<{5 + num_sources}q", data[40:-16])]


def batch(device, dtype=torch.int64, **fields):
    return kvcanary.Batch(
        **{name: torch.tensor(value, dtype=dtype, device=device) for name, value in fields.items()}
    )


def prefill(device, pages, page_size, length=None, start=0, **fields):
    """One request that writes positions [start, length). Its token at position p is 100 + p."""
    positions = list(range(start, len(pages) * page_size if length is None else length))
    return batch(
        device,
        block_table=[list(pages)],
        prefix_lens=[start],
        query_starts=[0, len(positions)],
        tokens=[100 + p for p in positions],
        positions=positions,
        slots=[pages[p // page_size] * page_size + p % page_size for p in positions],
        **fields,
    )


def reading(device, *requests, **fields):
    """Each request is (pages, length)."""
    width = max(len(pages) for pages, _ in requests)
    table = [list(pages) + [-1] * (width - len(pages)) for pages, _ in requests]
    return batch(device, block_table=table, prefix_lens=[length for _, length in requests], **fields)


def summary(violations):
    return [(v.reasons, v.request, v.position, v.slot, v.sources) for v in violations]


def without_new_tokens(batch):
    """`batch`, made fit for a step that only reads."""
    nothing = batch.prefix_lens[:0]
    batch.tokens = batch.positions = batch.slots = nothing
    batch.query_starts = nothing.new_zeros(len(batch.prefix_lens) + 1)
    return batch


def verdict(guard, batch, forward=lambda: None, audit=None):
    if batch.tokens is None:
        without_new_tokens(batch)
    if audit is not None:
        audit = torch.tensor(audit, device=batch.prefix_lens.device)
    with guard.step(batch, audit=audit) as step:
        forward()
    step.done()
    return step.verdict()
