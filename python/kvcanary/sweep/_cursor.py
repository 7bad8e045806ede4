"""The walk of a Python tree in slices, while the engine changes it between them.

A slice is planned from the live tree alone, since a slot remembered from an earlier step may belong to someone else
by now. The cursor only says where to go on.
"""

from array import array
from dataclasses import dataclass

import torch

from kvcanary.sweep import _nodes
from kvcanary.sweep._forest import Forest, as_tensor
from kvcanary.sweep._nodes import Node

# Visiting a node counts as this many slots at least, which bounds the Python work of a slice.
NODE_COST = 16


@dataclass(slots=True)
class _Visit:
    """A node on the path from the root to the cursor."""

    key: object  # in its parent's `children`
    node: Node
    length: int = -1
    done: int = 0  # of its own slots
    waiting: list[object] | None = None  # its children's keys, last first
    # Read afresh for each slice:
    value: torch.Tensor | None = None
    parent: int = -1  # in the slice
    index: int = -1


class _Slice:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.values: list[object] = []
        self.parents, self.tokens = array("q"), array("q")
        self.hidden = bytearray()
        self.seen: set[int] = set()

    def add(self, node: Node, value: torch.Tensor | None, parent: int, *, hidden: bool) -> int:
        self.nodes.append(node)
        self.values.append(value)
        self.parents.append(parent)
        self.hidden.append(hidden)
        return len(self.nodes) - 1


class Cursor:
    def __init__(self, *, unlocked_only: bool, check_tokens: bool) -> None:
        self._unlocked_only = unlocked_only
        self._check_tokens = check_tokens
        self._path: list[_Visit] = []

    @property
    def finished(self) -> bool:
        return not self._path

    def reset(self) -> None:
        self._path = []

    def advance(self, root: Node, budget: int) -> Forest:
        """The next `budget` slots or fewer. After the last slice, it starts again."""
        piece = _Slice()
        self._find_place(root, piece)
        while self._path and budget > 0:
            visit = self._path[-1]
            if visit.waiting is None:
                budget -= max(self._take(visit, budget, piece), NODE_COST)
            elif (child := self._next_child(visit)) is not None:
                self._enter(child, piece)
            while self._path and self._path[-1].waiting == []:
                self._path.pop()
        return Forest(piece.nodes, piece.values, as_tensor(piece.parents), bytes(piece.hidden), piece.tokens)

    def _find_place(self, root: Node, piece: _Slice) -> None:
        old_path, self._path = self._path or [_Visit(None, root)], []
        for visit in old_path:
            # `get`, because indexing SGLang's defaultdict would add a node.
            live = _nodes.children_of(self._path[-1].node).get(visit.key) if self._path else root
            if live is None and self._path:
                return
            if live is not visit.node:
                visit = _Visit(visit.key, live)
            self._enter(visit, piece)
            if visit.waiting is None:
                return

    @staticmethod
    def _next_child(visit: _Visit) -> _Visit | None:
        children = _nodes.children_of(visit.node)
        while visit.waiting:
            if (key := visit.waiting.pop()) in children:
                return _Visit(key, children[key])
        return None

    def _enter(self, visit: _Visit, piece: _Slice) -> None:
        if id(visit.node) in piece.seen:
            raise _nodes.reached_twice(visit.node)
        piece.seen.add(id(visit.node))
        visit.value = _nodes.slots_of(visit.node)
        length = 0 if visit.value is None else visit.value.numel()
        if visit.waiting is None and 0 <= visit.length < length:
            visit.length = length  # it grew in place, and starting again would never reach its end
        elif length != visit.length:
            # New, or split since the last slice, which moves slots and children: start it again.
            visit.length, visit.done, visit.waiting = length, 0, None
        visit.parent = self._path[-1].index if self._path else -1
        visit.index = piece.add(visit.node, visit.value, visit.parent, hidden=True)
        self._path.append(visit)

    def _take(self, visit: _Visit, budget: int, piece: _Slice) -> int:
        """Add up to `budget` of the last node's slots, and say how many."""
        start, count = visit.done, 0
        if visit.value is None or (self._unlocked_only and _nodes.in_use(visit.node)):
            visit.done = visit.length
        else:
            count = min(visit.length - start, budget)
            if count == visit.length:
                piece.hidden[visit.index] = False
            else:
                before = piece.add(visit.node, visit.value[:start], visit.parent, hidden=True)
                piece.add(visit.node, visit.value[start : start + count], before, hidden=False)
            if self._check_tokens:
                piece.tokens.extend(_nodes.tokens_of(visit.node, visit.length, start, start + count))
            visit.done += count
        if visit.done == visit.length:
            visit.waiting = list(_nodes.children_of(visit.node))[::-1]
        return count
