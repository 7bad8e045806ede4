"""Reading the nodes of a Python tree, and naming one that is malformed."""

import reprlib
from array import array
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch

# Nodes come from the engine and are read by attribute.
Node = Any

_INDEX_DTYPES = (torch.int64, torch.int32)
_KEYS_SHOWN = 4


class MalformedNode(Exception):
    """A walk keeps no paths, for speed, so `named` finds this node's afterwards."""

    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(problem)
        self.node = node

    def named(self, root: Node) -> ValueError:
        keys = [f"[{reprlib.repr(key)}]" for key in _path(root, self.node)]
        if len(keys) > 2 * _KEYS_SHOWN:
            keys[_KEYS_SHOWN:-_KEYS_SHOWN] = [f"...{len(keys) - 2 * _KEYS_SHOWN} more..."]
        number = getattr(self.node, "id", None)
        label = f" (id {number})" if isinstance(number, int) else ""
        return ValueError(f"radix_cache: node root{''.join(keys)}{label}: {self}")


def _path(root: Node, target: Node) -> list[object]:
    came_from: dict[int, tuple[Node, object]] = {}
    queue = deque([root])
    while queue and id(target) not in came_from and target is not root:
        node = queue.popleft()
        children = getattr(node, "children", None)
        for key, child in children.items() if isinstance(children, Mapping) else ():
            if id(child) not in came_from and child is not root:
                came_from[id(child)] = (node, key)
                queue.append(child)
    keys = []
    while id(target) in came_from:
        target, key = came_from[id(target)]
        keys.append(key)
    return keys[::-1]


def reached_twice(node: Node) -> MalformedNode:
    return MalformedNode(node, "it is reached twice: the tree has a cycle, or the node has two parents")


def children_of(node: Node) -> Mapping[object, Node]:
    children = getattr(node, "children", None)
    if not isinstance(children, Mapping):
        raise MalformedNode(node, f"expected a dict in `children`, got {type(children).__name__}")
    return children


def slots_of(node: Node) -> torch.Tensor | None:
    """None for a node that holds no slot."""
    if not hasattr(node, "value"):
        raise MalformedNode(node, f"expected a node with a `value`, got a {type(node).__name__} without one")
    return checked_slots(node, node.value)


def checked_slots(node: Node, value: object) -> torch.Tensor | None:
    if isinstance(value, list | tuple) and all(type(slot) is int and abs(slot) < 2**63 for slot in value):
        value = torch.tensor(value, dtype=torch.int64, device="cpu")
    if value is None or (isinstance(value, torch.Tensor) and value.shape == (0,)):
        return None
    if not isinstance(value, torch.Tensor):
        raise MalformedNode(node, f"expected a tensor of slots in `value`, got {type(value).__name__}")
    if value.device.type not in ("cpu", "cuda") or value.layout != torch.strided:
        raise MalformedNode(
            node, f"expected a dense CPU or CUDA tensor in `value`, got one on {value.device}"
        )
    if value.ndim != 1 or value.dtype not in _INDEX_DTYPES:
        got = f"{value.dtype} of shape {list(value.shape)}"
        raise MalformedNode(node, f"expected a 1-D int64 or int32 tensor in `value`, got {got}")
    return value


def evicted_length(node: Node) -> int:
    """How many positions a node without slots takes up: an evicted one (`value` None) still spans its key."""
    if node.value is not None or not children_of(node):
        return 0
    try:
        return len(node.key)
    except (AttributeError, TypeError):
        raise MalformedNode(
            node, "it has no `value` and no `key`, so its children's depth is unknown"
        ) from None


def in_use(node: Node) -> bool:
    locks = getattr(node, "lock_ref", None), getattr(node, "full_lock_ref", None)
    if locks == (None, None) and slots_of(node) is not None:
        raise MalformedNode(node, "expected `lock_ref` or `full_lock_ref`, as unlocked_only is set")
    return any(locks)


def tokens_of(node: Node, length: int, start: int, stop: int) -> Iterable[int]:
    """The tokens of slots [start, stop) of a node with `length` slots: -1 if it has no key."""
    key = getattr(node, "key", None)
    if key is None:
        return array("q", [-1]) * (stop - start)
    try:
        if len(key) != length:
            raise MalformedNode(node, f"expected a `key` of {length} tokens, one per slot, got {len(key)}")
        # SGLang's RadixKey may iterate over pairs, but its `token_ids` start with each slot's own token.
        tokens = getattr(key, "token_ids", key)[start:stop]
        if isinstance(tokens, bytes | bytearray):  # `array` would take them for its own memory
            tokens = list(tokens)
        return array("q", tokens.tolist() if isinstance(tokens, torch.Tensor) else tokens)
    except (TypeError, ValueError, OverflowError) as error:
        raise MalformedNode(node, f"expected integer tokens in `key` ({error})") from None
