"""The walk of a whole Python tree: breadth first and in batches, so that `map` does the looping over nodes."""

from array import array
from itertools import chain
from operator import attrgetter

import torch

from kvcanary import _native
from kvcanary.sweep import _nodes
from kvcanary.sweep._forest import Forest, as_tensor
from kvcanary.sweep._nodes import Node

# Few enough nodes to stay in the CPU's cache from one `map` to the next.
_BATCH = 256

_get_children, _get_value = attrgetter("children"), attrgetter("value")


def _read_batch(batch: list[Node]) -> tuple[list[object], list[dict[object, Node]], list[Node]]:
    """Each node's value and children, and all those children."""
    try:
        children = list(map(_get_children, batch))
        return list(map(_get_value, batch)), children, list(chain.from_iterable(map(dict.values, children)))
    except (AttributeError, TypeError):
        values: list[object] = list(map(_nodes.slots_of, batch))
        children = [dict(_nodes.children_of(node)) for node in batch]
        return values, children, [child for each in children for child in each.values()]


def _expect_distinct(some: list[Node], nodes: list[Node]) -> None:
    if _native.first_repeat(some) >= 0:
        raise _nodes.reached_twice(nodes[_native.first_repeat(nodes)])


def walk_whole(root: Node, *, unlocked_only: bool, check_tokens: bool) -> Forest:
    nodes = [root]
    values: list[object] = []
    child_counts = [1]  # the first is for the root's place
    distinct = 0  # how many of `nodes` are known to be
    while batch := nodes[len(values) : len(values) + _BATCH]:
        _expect_distinct(batch, nodes)  # or one wide node's children could be listed _BATCH times
        batch_values, children, descendants = _read_batch(batch)
        values += batch_values
        child_counts += map(len, children)
        nodes += descendants
        # At each doubling, so that a cycle cannot run far, and at the end.
        if len(nodes) >= 2 * distinct or len(nodes) == len(values):
            _expect_distinct(nodes, nodes)
            distinct = len(nodes)

    parents = torch.repeat_interleave(as_tensor(array("q", child_counts))).sub_(1)
    hidden = bytes(map(_nodes.in_use, nodes)) if unlocked_only else b""
    tokens = array("q")
    for index, node in enumerate(nodes if check_tokens else ()):
        slots = _nodes.checked_slots(node, values[index])
        if slots is not None and not (hidden and hidden[index]):
            tokens.extend(_nodes.tokens_of(node, length := slots.numel(), 0, length))
    return Forest(nodes, values, parents, hidden, tokens)
