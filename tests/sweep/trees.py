"""Python prefix trees, and a per-slot walk of them to compare plans with."""

from types import SimpleNamespace

import torch


class Node:
    def __init__(self, slots, device="cpu", *children, key=None, lock_ref=0):
        self.value = None if slots is None else torch.tensor(slots, dtype=torch.int64, device=device)
        self.key = key
        self.lock_ref = lock_ref
        self.children = dict(enumerate(children))


def cache(device, *children):
    root = Node([], device, *children)
    root.value = []
    return SimpleNamespace(
        root_node=root, req_to_token_pool=SimpleNamespace(req_to_token=torch.empty(0, device=device))
    )


def random_cache(rng, device, nodes, longest=6):
    """Slots count from 1, and slot s holds token 1000 + s."""
    tree, slot = cache(device), 1
    made = [tree.root_node]
    for _ in range(nodes):
        slots = range(slot, slot := slot + rng.randint(0, longest))
        made.append(Node(slots, device, key=[1000 + s for s in slots], lock_ref=rng.choice([0, 0, 2])))
        rng.choice(made[:-1]).children[f"edge {len(made)}"] = made[-1]
    return tree


def paths(tree):
    """Each node, with the slots that come before it."""
    stack = [(tree.root_node, [])]
    while stack:
        node, before = stack.pop()
        yield node, before
        through = before + [int(slot) for slot in torch.as_tensor(node.value).tolist()]
        stack += [(child, through) for child in reversed(node.children.values())]


def walk(tree, *, unlocked_only=False, check_tokens=False):
    """Entries as for oracle.Canary.verify, sorted."""
    entries = []
    for node, before in paths(tree):
        if unlocked_only and node.lock_ref:
            continue
        chain = [-1, *before]
        for index, slot in enumerate(torch.as_tensor(node.value).tolist()):
            entries.append((slot, node.key[index] if check_tokens else -1, len(chain) - 1, chain[-1]))
            chain.append(slot)
    return sorted(entries)


class Core:
    """Answers as SGLang's tree core does, from a Python tree."""

    def __init__(self, tree):
        self._tree = tree
        self.tree_core = self
        self.req_to_token_pool = tree.req_to_token_pool

    @property
    def root_node(self):
        raise NotImplementedError

    def walk_for_kv_canary(self, unlocked_only, swa_resident_only):
        assert not swa_resident_only
        table = torch.tensor(walk(self._tree, unlocked_only=unlocked_only), dtype=torch.int64).view(-1, 4)
        slots, _, positions, previous = table.t().contiguous()
        return SimpleNamespace(slot_indices=slots, positions=positions, prev_slot_indices=previous)
