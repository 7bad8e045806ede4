"""The sweep plan of a Python tree, beside a walk that handles each slot in Python. Wall time."""

import random
from collections.abc import Iterator
from types import SimpleNamespace

import torch

from benchmarks.report import Row
from benchmarks.timing import host_time
from kvcanary.sweep import SweepScheduler, build_verify_plan_radix_sweep

SLOTS = 1_000_000


class _Node:
    def __init__(self, value: torch.Tensor) -> None:
        self.value = value
        self.children: dict[int, _Node] = {}


def _tree(nodes: int, device: str) -> SimpleNamespace:
    """Nodes of equal length, each under a random earlier one."""
    rng = random.Random(0)
    slots = torch.randperm(SLOTS, generator=torch.Generator().manual_seed(0)).to(device) + 1
    made = [_Node(slots[:0])]
    for value in slots.tensor_split(nodes):
        child = _Node(value)
        rng.choice(made).children[len(made)] = child
        made.append(child)
    return SimpleNamespace(root_node=made[0], req_to_token_pool=SimpleNamespace(req_to_token=slots))


def _per_slot_walk(root: _Node) -> list[torch.Tensor]:
    slots, positions, predecessors = [], [], []
    stack = [(root, 0, -1)]
    while stack:
        node, position, previous = stack.pop()
        for slot in node.value.tolist():
            slots.append(slot)
            positions.append(position)
            predecessors.append(previous)
            position, previous = position + 1, slot
        stack += [(child, position, previous) for child in reversed(node.children.values())]
    return [
        torch.tensor(column, dtype=torch.int64).to(root.value.device)
        for column in (slots, positions, predecessors)
    ]


def _by_slot(columns: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(columns)[:, columns[0].argsort()]


def _whole(nodes: int, device: str, speedup: float) -> Row:
    tree = _tree(nodes, device)

    def ours() -> list[torch.Tensor]:
        plan = build_verify_plan_radix_sweep(radix_cache=tree)
        plan.enable.item()  # waits for the device
        return [plan.verify_slot_indices, plan.verify_expected_positions, plan.verify_prev_slot_indices]

    if not torch.equal(_by_slot(ours()), _by_slot(_per_slot_walk(tree.root_node))):
        raise RuntimeError("the plan differs from the per-slot walk's")
    times = host_time(ours, 1, 9), host_time(lambda: _per_slot_walk(tree.root_node), 1, 3)
    return Row(f"1M slots in {nodes:,} nodes, {device}", *times, speedup)


def rows() -> Iterator[Row]:
    for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
        yield _whole(4_000, device, 25)
        yield _whole(60_000, device, 5)
        scheduler = SweepScheduler(_tree(4_000, device), lambda plan: None, interval=1, slots_per_step=8192)
        yield Row(f"a slice of 8,192 slots of the first tree, {device}", host_time(scheduler.step, 20, 7))
