"""One rank's part in moving records with a connector's pages. The functions are remote calls."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kvcanary.engine._evidence import Evidence
from kvcanary.engine._host_records import HostRecords
from kvcanary.engine._inspector import place_of
from kvcanary.engine._manifest import count_shards
from kvcanary.engine._prefixes import Load, Prefix
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._run_digests import layout_of
from kvcanary.engine._upload import upload
from kvcanary.integrations.vllm._wire import Move, Moves, Pending

_MOST_HOST_BYTES = 2**31


class RankFacts(NamedTuple):
    layout: bytes
    heads: int
    """The whole model's, of KV."""
    layers: list[tuple[int, ...]]
    """Of each guarded group."""
    place: Evidence
    capacity: int
    """How many offloaded blocks it has room for the records of."""
    nbytes: int


def _split_of(worker: Any) -> tuple[int, int, int]:
    """The model's KV heads, which shard of them this rank holds, and of how many."""
    model, ranks = worker.vllm_config.model_config, worker.vllm_config.parallel_config.tensor_parallel_size
    heads = 1 if model.use_mla else model.get_total_num_kv_heads()
    shards = count_shards(heads, ranks)
    return heads, worker.rank % ranks * shards // ranks, shards


@torch.inference_mode()
def start_carrier(worker: Any, numbers: Sequence[int], places: int) -> RankFacts:
    """`places` is how many blocks the offload tiers hold."""
    guard = worker.model_runner.kvcanary
    rank: RankGuard = guard.rank
    guard.offloaded = offloaded = OffloadedRecords(rank, numbers, places)
    layers = [tuple(group.layers) for group in rank.groups]
    heads, _, shards = _split_of(worker)
    return RankFacts(layout_of(rank, shards), heads, layers, place_of(rank.device, 0), *offloaded.room)


@torch.inference_mode()
def digest(worker: Any, subject: Prefix | Load) -> Pending:
    pending: Pending = worker.model_runner.kvcanary.digest(subject, _split_of(worker)[1])
    return pending


class OffloadedRecords:
    def __init__(self, rank: RankGuard, numbers: Sequence[int], places: int) -> None:
        """`numbers` are vLLM's, of each group."""
        self._rank = rank
        shapes = [
            rank.new_records(index, group.block_slots, "meta") for index, group in enumerate(rank.groups)
        ]
        # A place holds a block of any one of vLLM's groups, so their tables lie over the same memory.
        widths: Counter[int] = Counter()
        columns = []
        for number, shape in zip(numbers, shapes, strict=True):
            columns.append(slice(widths[number], widths[number] + shape.numel()))
            widths[number] += shape.numel()
        widest, dtype = max(widths.values()), shapes[0].dtype
        capacity = min(places, _MOST_HOST_BYTES // (widest * dtype.itemsize))
        memory = torch.empty(capacity, widest, dtype=dtype, device="cpu")
        self.room = capacity, memory.nbytes
        tables = [
            memory[:, own].view(capacity, *each.shape) for own, each in zip(columns, shapes, strict=True)
        ]
        self._records = HostRecords(rank, tables)

    def follow(self, moves: Moves) -> None:
        """Before a step. A block may be stored and then filled by a load, so stores go first."""
        for move in moves.stores:
            self._records.keep(move.group, *self._tensors(move))
        for move in moves.loads:
            places, slots = self._tensors(move)
            rows = self._records.rows(move.group, places)
            self._rank.restore_records(move.group, slots, rows, torch.ones(len(rows), device="cpu"))

    def _tensors(self, move: Move) -> tuple[torch.Tensor, torch.Tensor]:
        size = self._rank.groups[move.group].block_slots
        (slots,) = upload([np.add.outer(np.multiply(move.blocks, size), np.arange(size))], self._rank.device)
        return torch.tensor(move.places, device="cpu"), slots
