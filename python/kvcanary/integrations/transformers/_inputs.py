"""A step's new tokens, from the tensors that the model receives."""

from collections.abc import Sequence
from typing import Any

import torch

from kvcanary.engine._upload import upload
from kvcanary.guard._batch import Batch
from kvcanary.integrations.transformers._layout import Group


def _flash_write_index(inputs: dict[str, Any], index: int, count: int, page_size: int) -> torch.Tensor:
    """Flash decoding gets no `write_index`: it appends one token to each row of a block table."""
    key_starts = inputs["cu_seq_lens_k"]
    if isinstance(key_starts, dict):
        key_starts = key_starts["full_attention"]
    table = inputs["block_table"][index, :count]
    positions = key_starts[: count + 1].diff().long() - 1
    columns = (positions // page_size).clamp_(0, table.shape[1] - 1)
    return torch.add(positions % page_size, table.gather(1, columns[:, None])[:, 0], alpha=page_size)


def _repeated_writes(scheduled: Sequence[Any], group: Group) -> list[int]:
    """The indices of tokens that an earlier request of this step stores too, in the same slot.

    When a whole prompt is cached, 5.17 computes its last token again, into the shared page. Requests that do so
    together write the same token, which is no collision.
    """
    seen, repeated, index = set(), [], 0
    for entry in scheduled:
        state = entry.state
        length = state.position_offset
        if entry.query_length == 1 and length == len(state.initial_tokens) and length % group.page_size == 0:
            write = (*group.table(state.request_id)[: length // group.page_size], state.initial_tokens[-1])
            if write in seen:
                repeated.append(index)
            seen.add(write)
        index += entry.query_length
    return repeated


def add_new_tokens(
    batches: Sequence[Batch],
    groups: Sequence[Group],
    scheduled: Sequence[Any],
    inputs: dict[str, Any],
    has_hits: bool,
) -> None:
    """After the forward, which with async batching fills in the tokens that the step before has sampled."""
    query_starts = inputs["cu_seq_lens_q"][: len(scheduled) + 1]
    for index, (batch, group) in enumerate(zip(batches, groups, strict=True)):
        if inputs["block_table"] is None:
            slots = group.slots(inputs["write_index"][index])
        else:
            slots = group.slots(_flash_write_index(inputs, index, len(scheduled), group.page_size))
        if has_hits and (repeated := _repeated_writes(scheduled, group)):
            slots = slots.index_fill(0, upload([repeated], slots.device)[0], -1)
        count = slots.shape[0]
        batch.query_starts = query_starts
        batch.tokens = inputs["input_ids"][0, :count]
        batch.positions = inputs["position_ids"][0, :count]
        batch.slots = slots
