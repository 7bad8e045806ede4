"""Checks that are no step of the engine: from the scheduler's lists to a Guard's batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn.utils.rnn import pad_sequence

from kvcanary.engine._groups import LayerGroup
from kvcanary.engine._upload import upload
from kvcanary.guard._batch import Batch
from kvcanary.ops._types import VerifyPlan


class Prefix(NamedTuple):
    """The positions of a request that are in the cache, as the scheduler sees them."""

    request_id: str
    tables: Sequence[Sequence[int] | torch.Tensor]
    """For each guarded group, a list of its blocks or a tensor of its pages."""
    length: int
    identity: int = 0
    looks_back: bool = False
    """In a ring, audit the window that its last token has read, not the one that the next will."""
    tokens: Sequence[int] = ()
    """What an audit is to compare, if no step has."""


class Load(NamedTuple):
    """A prefix whose positions from `start` on came from outside, with no records."""

    prefix: Prefix
    start: int
    tokens: Sequence[int]


def _table(group: LayerGroup, index: int, prefixes: Sequence[Prefix]) -> np.ndarray:
    given = [prefix.tables[index] for prefix in prefixes]
    rows = [row.tolist() if isinstance(row, torch.Tensor) else group.pages_of(row) for row in given]
    table = np.full((len(rows), max(1, *map(len, rows))), -1)
    for number, row in enumerate(rows):
        table[number, : len(row)] = row
    return table


def slots_of(group: LayerGroup, index: int, prefix: Prefix, positions: np.ndarray) -> np.ndarray:
    """In a compressed pool, as if each token had one."""
    size = group.first_view.shape[1] * group.tokens_per_row
    slots: np.ndarray = _table(group, index, [prefix])[0, positions // size] * size + positions % size
    return slots


def _by_row(group: LayerGroup, batch: Batch) -> Batch:
    return batch if group.tokens_per_row == 1 else batch.subsample(group.tokens_per_row)


def audit_batches(
    groups: Sequence[LayerGroup], prefixes: Sequence[Prefix], device: torch.device
) -> list[Batch]:
    """For each group, a batch that reads the prefixes and writes nothing."""
    count, longest = len(prefixes), max(prefix.length for prefix in prefixes)
    known = np.full((count, longest) if any(prefix.tokens for prefix in prefixes) else (1, 1), -1)
    for row, prefix in zip(known, prefixes, strict=False):
        row[: len(prefix.tokens)] = prefix.tokens
    parts: list[ArrayLike] = [[prefix.identity for prefix in prefixes], np.zeros(count + 1), known]
    on_device = isinstance(prefixes[0].tables[0], torch.Tensor)
    for index, group in enumerate(groups):
        ends = [prefix.length - (prefix.looks_back and group.ring_size is not None) for prefix in prefixes]
        parts += [[] if on_device else _table(group, index, prefixes), ends, group.ring_starts(ends)]
    identities, starts, history, *by_group = upload(parts, device)
    tables = by_group[::3]
    if on_device:
        rows: Any = zip(*(prefix.tables for prefix in prefixes), strict=True)
        tables = [pad_sequence(list(each), batch_first=True, padding_value=-1) for each in rows]
    history, nothing = history.view(known.shape).expand(count, longest), starts[:0]
    batches = [
        Batch(
            block_table=table.view(count, -1),
            prefix_lens=lengths,
            identities=identities,
            history=starts[:1].expand_as(history) if group.is_drafters else history,
            ring_starts=ring_starts if len(ring_starts) else None,
            query_starts=starts,
            tokens=nothing,
            positions=nothing,
            slots=nothing,
        )
        for group, table, lengths, ring_starts in zip(
            groups, tables, by_group[1::3], by_group[2::3], strict=True
        )
    ]
    return list(map(_by_row, groups, batches))


def adoption_batch(group: LayerGroup, index: int, load: Load, device: torch.device) -> Batch:
    """A batch that writes the loaded positions."""
    # A window's older pages are gone, so its chain is computed from the first token.
    prefix, first = load.prefix, 0 if group.window else load.start
    table, positions = _table(group, index, [prefix])[0], np.arange(first, prefix.length)
    slots = np.where(positions < load.start, -1, slots_of(group, index, prefix, positions))
    parts = [table, [first], [prefix.identity], [0, len(positions)], load.tokens, positions, slots]
    table_, lengths, identities, starts, tokens, positions_, slots_ = upload(parts, device)
    batch = Batch(
        block_table=table_[None],
        prefix_lens=lengths,
        identities=identities,
        history=tokens[None],
        query_starts=starts,
        tokens=tokens[first : prefix.length],
        positions=positions_,
        slots=slots_,
    )
    return _by_row(group, batch)


def sweep_plan(
    stretches: Sequence[torch.Tensor], positions: Sequence[range], device: torch.device
) -> VerifyPlan:
    slots = torch.cat(list(stretches))
    firsts = np.cumsum([0, *map(len, positions[:-1])])
    expected, firsts_ = upload([np.concatenate([np.array(each) for each in positions]), firsts], device)
    plan = VerifyPlan.allocate(verify_capacity=len(slots), device=device)
    plan.verify_slot_indices.copy_(slots)
    plan.verify_expected_positions.copy_(expected)
    plan.verify_prev_slot_indices.copy_(slots.roll(1)).index_fill_(0, firsts_, -1)
    plan.verify_num_valid.fill_(len(slots))
    return plan
