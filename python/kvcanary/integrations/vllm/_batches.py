"""A step's Batches, as views of the runner's own buffers. A decode step launches nothing to make them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor

from kvcanary.engine._upload import upload
from kvcanary.guard._batch import Batch
from kvcanary.integrations.vllm._caches import Caches
from kvcanary.integrations.vllm._wire import Arrival

_PLAIN = Arrival(identity=0, content=None)


class Batches:
    def __init__(self, runner: Any, caches: Caches) -> None:
        self._states, self._buffers = runner.req_states, runner.input_buffers
        self._device = runner.device
        rows = self._states.max_num_reqs
        self._identities = torch.zeros(rows, dtype=torch.int64, device=self._device)
        self._identity_of_row = [0] * rows
        self._history = self._states.all_token_ids.gpu
        # vLLM's history has the same placeholder for every image, so such models get a history of our own.
        self._own_history = runner.supports_mm_inputs
        if self._own_history:
            shape = self._history.shape
            self._memory = StagedWriteTensor(shape, torch.int32, self._device, uva_instead_of_gpu=True)
            self._history = self._memory.gpu
        self.nbytes = self._identities.nbytes + self._history.nbytes * self._own_history
        self._slots = [runner.block_tables.slot_mappings[index] for index in caches.numbers]
        self._tables = [runner.block_tables.block_tables[index].gpu for index in caches.numbers]
        self._split: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        """A table of blocks, ours of the kernels' pages, and each page's place in its block."""
        for nth, group in enumerate(caches.groups):
            if (count := group.pages_per_block) > 1:
                blocks = self._tables[nth]
                pages = blocks.new_zeros(*blocks.shape, count)
                self._split.append(
                    (blocks, pages, torch.arange(count, dtype=pages.dtype, device=self._device))
                )
                self._tables[nth] = pages.flatten(1)
        self.compressed = {
            nth: (group.tokens_per_row, next(iter(group.sources)))
            for nth, group in enumerate(caches.groups)
            if group.tokens_per_row > 1
        }
        """For each such group, its ratio, and a layer whose metadata has the rows that the kernels write."""
        self._of_size = functools.lru_cache(maxsize=2048)(self._slice)

    def admit(
        self, new_requests: Sequence[Any], arrivals: Mapping[str, Arrival], request_ids: Sequence[str]
    ) -> torch.Tensor | None:
        """Takes in the requests that start or resume. Returns which of `request_ids` have found a prefix cached."""
        changed: list[tuple[int, int]] = []
        for request in new_requests:
            row = self._states.req_id_to_index[request.req_id]
            identity, content = arrivals.get(request.req_id, _PLAIN)
            if self._identity_of_row[row] != identity:
                self._identity_of_row[row] = identity
                changed.append((row, identity))
            if self._own_history:
                (known,) = upload([content or request.prefill_token_ids], self._device)
                self._history[row, : len(known)] = known
                self._history[row, len(known) :].fill_(-1)
        if changed:
            self._identities.index_copy_(0, *upload(list(zip(*changed, strict=True)), self._device))
        hits = {request.req_id for request in new_requests if request.num_computed_tokens}
        return upload([[name in hits for name in request_ids]], self._device)[0].bool() if hits else None

    def describe(self, inputs: Any, metadata: Any) -> list[Batch]:
        """Between the runner's preparation of `inputs`, and its update of the requests' lengths.

        Only compressed groups need `metadata`, which is by layer.
        """
        rows, count = inputs.idx_mapping, inputs.num_reqs
        batches = self._of_size(count, inputs.num_tokens)
        for batch in batches:
            batch.rows = rows
        if inputs.num_tokens != count:
            lengths = self._states.num_computed_tokens.gpu.index_select(0, rows)
            for batch in batches:
                batch.prefix_lens = lengths
        for blocks, pages, places in self._split:
            pages[rows] = torch.add(places, blocks[rows].unsqueeze(2), alpha=len(places))
        if self._own_history and inputs.has_prefill:
            tokens = self._with_content(inputs)
            batches = [dataclasses.replace(batch, tokens=tokens) for batch in batches]
        if self.compressed:
            batches = batches.copy()
            for nth, (ratio, layer) in self.compressed.items():
                slots = metadata[layer].slot_mapping[: inputs.num_tokens]
                batches[nth] = batches[nth].subsample(ratio, slots=slots)
        return batches

    def written(self, inputs: Any) -> list[torch.Tensor]:
        return [slots[: inputs.num_tokens] for slots in self._slots]

    def _slice(self, requests: int, tokens: int) -> list[Batch]:
        positions = self._buffers.positions[:tokens]
        return [
            Batch(
                block_table=table,
                prefix_lens=positions,  # right where each request has one new token
                query_starts=self._buffers.query_start_loc[: requests + 1],
                tokens=self._buffers.input_ids[:tokens],
                positions=positions,
                slots=slots[:tokens],
                history=self._history,
                identities=self._identities,
            )
            for table, slots in zip(self._tables, self._slots, strict=True)
        ]

    def _with_content(self, inputs: Any) -> torch.Tensor:
        count, ends = inputs.num_tokens, inputs.query_start_loc[1 : inputs.num_reqs]
        owners = torch.bucketize(torch.arange(count, dtype=ends.dtype, device=self._device), ends, right=True)
        positions = inputs.positions[:count].clamp(0, self._history.shape[1] - 1)
        known = self._history[inputs.idx_mapping[owners], positions]
        return torch.where(known < -1, known, inputs.input_ids[:count])
