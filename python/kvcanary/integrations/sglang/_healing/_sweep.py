"""The idle sweep: all that the tree keeps on the device, a slice at a time."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

from kvcanary.engine._groups import Block
from kvcanary.engine._report import Report
from kvcanary.engine._results import EngineViolation
from kvcanary.integrations.sglang._healing._checks import Checks
from kvcanary.integrations.sglang._healing._states import STATES

_BYTES_PER_SLICE = {"cuda": 2**29, "cpu": 2**23}
_NODES_PER_SLICE = 32
_SECONDS_BETWEEN_ROUNDS = 10.0


class Sweep:
    """The cores list nodes only all at once, which takes longer than a slice. So we remember where paths end."""

    def __init__(self, tree: Any, checks: Checks) -> None:
        self._core, self._checks, self._rank = tree.tree_core, checks, checks.rank
        groups = self._rank.groups
        self._components = [ComponentType.SWA if group.window else ComponentType.FULL for group in groups]
        slot_bytes = sum(view[0, 0].nbytes for group in groups for view in group.sources.values())
        self._slots_per_slice = max(_BYTES_PER_SLICE[self._rank.device.type] // slot_bytes, 1)
        views = [view for group in checks.states for view in group.views.values()]
        self._slots_per_state = -(-sum(view[0].nbytes for view in views) // slot_bytes)
        self._most_ends = 2 * len(groups[0].first_view) // tree.page_size
        self._ends: dict[int, None] = {}
        self._round: Iterator[int | None] | None = None
        self._rest: tuple[int, int] | None = None
        """A node that the last slice has cut, and how far it came."""
        self._next_round = 0.0
        self._swept: list[tuple[int, int, torch.Tensor]] = []
        """The last slice: each pool, node and slots."""

    def inserted(self, node: int | None) -> None:
        if node is not None:
            self._ends[node] = self._ends.pop(node, None)
            if len(self._ends) > self._most_ends:  # most of them are gone
                del self._ends[next(iter(self._ends))]

    def evicting(self, leaf: int) -> None:
        self._ends.pop(leaf, None)
        self.inserted(self._core.get_parent_node_id(leaf))

    def clear(self) -> None:
        self._ends, self._round, self._rest, self._swept = {}, None, None, []

    def is_due(self) -> bool:
        return self._round is not None or (bool(self._ends) and time.monotonic() >= self._next_round)

    def slice(self) -> Report:
        """It waits for the device."""
        self._round, self._swept, room = self._round or self._nodes(), [], self._slots_per_slice
        positions: list[list[range]] = [[] for _ in self._rank.groups]
        rest, self._rest = self._rest, None
        starts = itertools.chain([rest] if rest else [], ((node, 0) for node in self._round))
        for count, (node, start) in enumerate(starts, 1):
            if node is not None:
                room -= self._add(node, start, room, positions)
            if room <= 0 or count == _NODES_PER_SLICE:
                break
        else:
            self._round, self._next_round = None, time.monotonic() + _SECONDS_BETWEEN_ROUNDS
        with self._checks.streams.in_turn():
            for index, ranges in enumerate(positions):
                if ranges:
                    self._rank.sweep(
                        index, [slots for group, _, slots in self._swept if group == index], ranges
                    )
            report = self._rank.settle()
            if self._rank.states and (states := [slots for pool, _, slots in self._swept if pool == STATES]):
                self._rank.states.sweep(STATES, torch.cat(states), report)
            return report

    def nodes_with(self, violations: Iterable[tuple[int, Block | None, EngineViolation]]) -> set[int]:
        """Of the last slice, once."""
        bad = {(block.pool, found.slot) for _, block, found in violations if block and not found.request_id}
        swept, self._swept = self._swept if bad else [], []
        return {node for index, node, slots in swept if any((index, slot) in bad for slot in slots.tolist())}

    def _nodes(self) -> Iterator[int | None]:
        """Each once. None stands for work that has found none."""
        seen: set[int] = set()
        for end in list(self._ends):
            node, before = end, len(seen)
            try:
                while node not in seen and (parent := self._core.get_parent_node_id(node)) is not None:
                    seen.add(node)
                    self._ends.setdefault(node)  # in case that it outlives its children
                    yield node
                    node = parent
            except KeyError:
                self._ends.pop(node, None)
            if len(seen) == before:
                yield None

    def _add(self, node: int, start: int, room: int, positions: list[list[range]]) -> int:
        """Returns the room that it has taken, in slots. The tree may have changed since the round began."""
        with contextlib.suppress(KeyError):
            span = self._core.collect_path_info([node])[0][-1]
            whole = range(span.path_start, span.path_end)
            part = whole[start : start + room]
            for index, ranges in enumerate(positions):
                slots = self._core.get_component_device_value(node, self._components[index])
                if part and slots is not None and len(slots) == len(whole):
                    self._swept.append((index, node, slots[start : start + room]))
                    ranges.append(part)
            if start + room < len(whole):
                self._rest = node, start + room
                return len(part)
            return len(part) + self._add_state(node)
        return 0

    def _add_state(self, node: int) -> int:
        state = (
            self._core.get_component_device_value(node, ComponentType.MAMBA) if self._rank.states else None
        )
        if state is None:
            return 0
        self._swept.append((STATES, node, state))
        return self._slots_per_state
