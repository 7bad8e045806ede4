"""A forward's Batches, from SGLang's own tensors. A decode step launches nothing to make them."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvcanary.engine._upload import upload
from kvcanary.guard._batch import Batch
from kvcanary.guard._identity import identity
from kvcanary.integrations.sglang._healing._caches import Cache
from kvcanary.integrations.sglang._healing._support import HISTORY_SHARE

_LEAST_HISTORY = 1024
_identity = functools.lru_cache(maxsize=256, typed=True)(identity)  # it is asked for at every audit


def _parents(first_children: Tensor, next_siblings: Tensor) -> Tensor:
    """Of the nodes of [R, D] draft trees. In all three, -1 is none."""
    count, size = first_children.shape
    nodes = torch.arange(size + 1, device=first_children.device).expand(count, -1)
    # Column `size` takes what is scattered to none.
    parents = torch.full_like(nodes, -1).scatter(1, first_children.long() % (size + 1), nodes[:, :size])
    eldest = nodes.scatter(1, next_siblings.long() % (size + 1), nodes[:, :size])
    for _ in range(size.bit_length()):
        eldest = eldest.gather(1, eldest)
    return parents.gather(1, eldest[:, :size]).flatten()


def _drafters_batch(target: Batch) -> Batch:
    """It fills the same slots, as a chain."""
    assert target.history is not None
    assert target.positions is not None
    lengths, positions = target.prefix_lens, target.positions
    if target.parents is not None:
        drafts = torch.arange(len(positions) // len(lengths), device=lengths.device)
        positions = (lengths[:, None] + drafts).flatten()
    zeros = torch.zeros_like(positions)
    history = zeros[:1].expand_as(target.history)
    return replace(target, tokens=zeros, positions=positions, parents=None, history=history)


class Batches:
    def __init__(self, scheduler: Any, caches: Sequence[Cache]) -> None:
        self._table = scheduler.req_to_token_pool.req_to_token
        self._targets = [cache for cache in caches if not cache.group.is_drafters]
        self.has_drafter = len(self._targets) < len(caches)
        self._has_states = scheduler.is_hybrid_ssm
        self._page_tables = {
            size: torch.zeros_like(self._table[:, ::size])
            for cache in caches
            if (size := cache.page_size) > 1
        }
        self._edits_inputs = scheduler.model_config.is_multimodal
        self._device = device = self._table.device
        rows, longest = self._table.shape
        cache_bytes = sum(view.nbytes for cache in caches for view in cache.group.sources.values())
        dtype = torch.int64 if self._edits_inputs else torch.int32  # an image's placeholders have 62 bits
        width = min(longest, max(int(cache_bytes * HISTORY_SHARE) // (dtype.itemsize * rows), _LEAST_HISTORY))
        self._history = torch.full((rows, width), -1, dtype=dtype, device=device)
        """The start of each prompt. The audit of a hit compares all of it, and records chain the rest."""
        self._identities = torch.zeros(rows, dtype=torch.int64, device=device)
        counting = torch.arange(rows + 1, device=device)
        self._one_each = functools.cache(lambda requests: counting[: requests + 1])
        self.flushes = 0
        """Part of each identity. New weights bring a flush, and nothing from before one may be read."""

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self._history, self._identities, *self._page_tables.values()))

    def identity_of(self, request: Any) -> int:
        """It draws the distinctions that the radix tree draws."""
        salt = (request.extra_key, request.cache_salt or None)
        return _identity(adapter=request.lora_id, salt=salt, weights=self.flushes)

    def admit(self, requests: Sequence[Any]) -> None:
        width = self._history.shape[1]
        rows, identities, *prompts = upload(
            [
                [request.kv.req_pool_idx for request in requests],
                [self.identity_of(request) for request in requests],
                *(request.full_untruncated_fill_ids[:width] for request in requests),
            ],
            self._device,
        )
        self._identities[rows] = identities
        self._history.index_fill_(0, rows, -1)
        for request, prompt in zip(requests, prompts, strict=True):
            self._history[request.kv.req_pool_idx, : len(prompt)] = prompt

    def names(self, batch: Any) -> list[str]:
        """One for each row of the forward. A beam's further rows follow all requests."""
        names = [request.rid for request in batch.reqs]
        for beam in batch.beam_tail.entries if batch.beam_tail else ():
            names += [names[beam.leader_idx]] * (beam.end - beam.start)
            for table in (self._history, self._identities):
                table[beam.group.member_rows] = table[batch.reqs[beam.leader_idx].kv.req_pool_idx].clone()
        return names

    def describe(self, inputs: Any) -> list[Batch]:
        """Of a ForwardBatch, before the model has seen it."""
        tokens, positions, mode, parents = inputs.input_ids, inputs.positions, inputs.forward_mode, None
        starts = self._one_each(inputs.batch_size)
        # Models and backends clamp placeholders and shift positions in place.
        if self._edits_inputs or self.has_drafter or not mode.is_decode():
            tokens, positions = tokens.clone(), positions.clone()
        if mode.is_decode():
            lengths = positions
        elif mode.is_target_verify():
            drafts = inputs.spec_info
            lengths, starts = inputs.seq_lens, starts * drafts.draft_token_num
            if getattr(drafts, "topk", None) != 1:
                parents = _parents(drafts.retrieve_next_token, drafts.retrieve_next_sibling)
        else:
            lengths = inputs.extend_prefix_lens
            starts = torch.nn.functional.pad(inputs.extend_seq_lens.cumsum(0), (1, 0))
        rows, slots = inputs.req_pool_indices, inputs.out_cache_loc
        # These are read after the forward, when a speculative worker has changed its tensors.
        if self.has_drafter or (self._has_states and mode.is_target_verify()):
            rows, lengths, slots = rows.clone(), lengths.clone(), slots.clone()
        for size, pages in self._page_tables.items():
            pages[rows] = self._table[rows, ::size] // size
        batches = [
            Batch(
                block_table=self._page_tables.get(cache.page_size, self._table),
                rows=rows,
                prefix_lens=lengths,
                query_starts=starts,
                tokens=tokens,
                positions=positions,
                slots=slots,
                parents=parents,
                history=self._history,
                identities=self._identities,
                window_map=cache.window_map,
            )
            for cache in self._targets
        ]
        return [*batches, _drafters_batch(batches[0])] if self.has_drafter else batches
