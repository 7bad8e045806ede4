"""What a walk collects, and the native step from there to a plan's columns."""

from array import array
from dataclasses import dataclass

import torch

from kvcanary import _native
from kvcanary.sweep import _nodes
from kvcanary.sweep._nodes import Node


def as_tensor(numbers: "array[int] | bytearray", device: torch.device | str = "cpu") -> torch.Tensor:
    return torch.frombuffer(numbers, dtype=torch.int64).to(device)


@dataclass(slots=True)
class Forest:
    """Nodes, or parts of them, each after its parent. The first is the root."""

    nodes: list[Node]
    values: list[object]  # as the nodes gave them: the native module asks about those that are not plain
    parents: torch.Tensor  # indices; -1 for none
    hidden: bytes  # nonzero for those that only give their children a depth and a predecessor; may be empty
    tokens: "array[int]"  # one for each entry, or empty

    def columns(self) -> list[torch.Tensor]:
        """Slots, positions, predecessors and any tokens, on the device that the tree keeps its slots on."""
        tensors = (value for value in reversed(self.values) if isinstance(value, torch.Tensor))
        device = next((value.device for value in tensors if value.numel()), torch.device("cpu"))

        def make_plain(index: int) -> torch.Tensor | int:
            node, value = self.nodes[index], self.values[index]
            slots = _nodes.checked_slots(node, value)
            if slots is None:
                return 0 if node is self.nodes[0] else _nodes.evicted_length(node)
            return slots.to(device, torch.int64).contiguous().resolve_neg()

        like = torch.empty(0, dtype=torch.int64, device=device)
        table = _native.canary_expand_tree(
            self.values, self.parents, self.hidden, make_plain, like, lambda runs: as_tensor(runs, device)
        )
        return [*table.unbind(), *([as_tensor(self.tokens)] if self.tokens else [])]
