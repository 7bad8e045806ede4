import random
import tracemalloc
from array import array

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import canary_calls as calls
from kvcanary.sweep import SweepScheduler, build_verify_plan_radix_sweep
from sweep.trees import Core, Node, cache, random_cache, walk

TOP = 2**63 - 1


def whole(tree, **options):
    plan = build_verify_plan_radix_sweep(radix_cache=tree, **options)
    assert plan.enable.item() == 1
    return sorted(calls.entries_in(plan))


def sliced(tree, **options):
    entries = []
    scheduler = SweepScheduler(
        tree, lambda plan: entries.extend(calls.entries_in(plan)), interval=1, slots_per_step=50, **options
    )
    while not scheduler.sweeps:
        scheduler.step()
    return sorted(entries)


either_way = pytest.mark.parametrize("entries", [whole, sliced])


@either_way
def test_a_plan_worked_out_by_hand(device, entries):
    tree = cache(
        device,
        Node([5, 3], device, Node([9], device), Node([], device, Node([2], device))),
        Node([7], device),
    )
    assert entries(tree) == [(2, -1, 2, 3), (3, -1, 1, 5), (5, -1, 0, -1), (7, -1, 0, -1), (9, -1, 2, 3)]


@either_way
@pytest.mark.repetitive
@settings(max_examples=30)
@given(
    seed=st.integers(0, 10**6), nodes=st.integers(0, 30), unlocked_only=st.booleans(), tokens=st.booleans()
)
def test_random_trees(device, entries, seed, nodes, unlocked_only, tokens):
    rng = random.Random(seed)
    tree = random_cache(rng, device, nodes, longest=rng.choice([2, 9, 120]))
    options = {"unlocked_only": unlocked_only, "check_tokens": tokens}
    assert entries(tree, **options) == walk(tree, **options)
    assert entries(Core(tree), unlocked_only=unlocked_only) == walk(tree, unlocked_only=unlocked_only)


def test_a_tree_large_enough_for_threads_and_for_blocks_that_stride(device):
    tree = cache(device, *(Node(range(start, start + 989), device) for start in range(1, 300_000, 989)))
    assert whole(tree) == walk(tree)


@pytest.mark.parametrize("kind", [lambda tree: tree, Core])
def test_an_empty_tree_gives_room_for_one_entry(device, kind):
    plan = build_verify_plan_radix_sweep(radix_cache=kind(cache(device)))
    assert (len(plan.verify_slot_indices), plan.verify_num_valid.item()) == (1, 0)
    assert plan.enable.device.type == device.type


def test_any_depth():
    tree = cache("cpu")
    node = tree.root_node
    for slot in range(1, 20_001):
        node.children[0] = Node([slot])
        node = node.children[0]
    assert whole(tree) == [(slot, -1, slot - 1, slot - 1 or -1) for slot in range(1, 20_001)]
    node.value = "slots"
    with pytest.raises(ValueError, match=r"root(\[0\]){4}\.\.\.19992 more\.\.\.(\[0\]){4}: "):
        whole(tree)


@either_way
@pytest.mark.parametrize("kind", [lambda tree: tree, Core])
def test_a_window_maps_slots_and_predecessors(device, entries, kind):
    tree = cache(device, Node([1, 2, 3, 4], device))
    table = calls.longs([0, 0, 20, 30], device)
    expected = [(0, -1, 0, -1), (20, -1, 1, 0), (30, -1, 2, 20), (TOP, -1, 3, 30)]
    assert entries(kind(tree), swa_window_size=2, full_to_swa_index_mapping=table) == expected
    assert entries(kind(tree), swa_window_size=0, full_to_swa_index_mapping=table) == walk(tree)
    assert tree.root_node.children[0].value.tolist() == [1, 2, 3, 4]


@either_way
def test_other_shapes_of_node(device, entries):
    strided, listed = Node([1, 0, 2], "cpu"), Node([])
    strided.value, listed.value = strided.value.int()[::2], [3]
    locked = Node([4], device, Node([5], device))
    del locked.lock_ref
    locked.full_lock_ref = 1
    evicted = Node(None, device, Node([6], device), Node(None), key=[7, 7, 7])
    assert entries(cache(device, strided, listed, locked, evicted), unlocked_only=True) == [
        (1, -1, 0, -1),
        (2, -1, 1, 1),
        (3, -1, 0, -1),
        (5, -1, 1, 4),
        (6, -1, 3, 0),
    ]


class BigramKey:
    token_ids = array("q", [8, 9, 10])

    def __len__(self):
        return 2


@either_way
@pytest.mark.parametrize(
    "key", [[8, 9], (8, 9), bytes([8, 9]), array("i", [8, 9]), torch.tensor([8, 9]), BigramKey()]
)
def test_kinds_of_key(entries, key):
    tree = cache("cpu", Node([1, 2], "cpu", Node([3]), key=key))
    assert [token for _, token, _, _ in entries(tree, check_tokens=True)] == [8, 9, -1]


@either_way
@pytest.mark.parametrize(
    ("field", "value", "problem"),
    [
        ("value", "12", "a tensor of slots in `value`, got str"),
        ("value", [1.5], "a tensor of slots in `value`, got list"),
        ("value", [2**70], "a tensor of slots in `value`, got list"),
        ("value", torch.ones(2), "got torch.float32"),
        ("value", torch.ones(2, dtype=torch.bool), "got torch.bool"),
        ("value", torch.ones(1, 2, dtype=torch.int64), r"of shape \[1, 2\]"),
        ("value", torch.tensor(1), r"of shape \[\]"),
        ("value", torch.ones(2, dtype=torch.int64, device="meta"), "got one on meta"),
        ("children", [], "a dict in `children`, got list"),
        ("lock_ref", None, "`lock_ref` or `full_lock_ref`"),
        ("key", [1], "a `key` of 2 tokens, one per slot, got 1"),
        ("key", ["a", "b"], "integer tokens in `key`"),
        ("key", "ab", "integer tokens in `key`"),
        ("key", 5, "integer tokens in `key`"),
    ],
)
def test_a_malformed_node_is_named(entries, field, value, problem):
    bad = Node([2, 3])
    bad.id = 41
    setattr(bad, field, value)
    tree = cache("cpu", Node([9]), Node([1]))
    tree.root_node.children[1].children["a\x1b"] = bad
    with pytest.raises(ValueError, match=rf"^radix_cache: node root\[1\]\['a\\x1b'\] \(id 41\): .*{problem}"):
        entries(tree, unlocked_only=True, check_tokens=True)


@either_way
def test_what_is_no_node_or_has_no_known_depth_is_named(entries):
    with pytest.raises(ValueError, match=r"root\[0\]\[0\]: expected a node"):
        entries(cache("cpu", Node([1], "cpu", None)))
    with pytest.raises(ValueError, match=r"root\[0\]: .* depth is unknown"):
        entries(cache("cpu", Node(None, "cpu", Node([1]))))


@either_way
@pytest.mark.parametrize(("steps_back", "name"), [(0, r"root\[0\]\[0\]"), (1, r"root\[0\]"), (2, "root")])
def test_a_cycle_is_named(entries, steps_back, name):
    leaf = Node(range(100, 200))
    tree = cache("cpu", Node([1], "cpu", leaf))
    leaf.children[0] = [leaf, tree.root_node.children[0], tree.root_node][steps_back]
    with pytest.raises(ValueError, match=f"node {name}: .* cycle"):
        entries(tree)


def test_the_last_of_many_nodes_having_two_parents_is_named():
    parents = [Node([slot]) for slot in range(1, 700)]
    parents[-2].children["first"] = parents[-1].children["second"] = Node([700])
    with pytest.raises(ValueError, match=r"root\[697\]\['first'\]: it is reached twice"):
        build_verify_plan_radix_sweep(radix_cache=cache("cpu", *parents))


def test_many_cycles_through_a_wide_node_take_little_memory():
    tree = cache("cpu", *(Node([slot]) for slot in range(1, 4000)))
    for child in list(tree.root_node.children.values())[:512]:
        child.children["back"] = tree.root_node
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="reached twice"):
            build_verify_plan_radix_sweep(radix_cache=tree)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_bad_arguments_are_named():
    tree = cache("cpu", Node([1]))
    for error, name, options in [
        (ValueError, "swa_window_size", {"swa_window_size": -1}),
        (ValueError, "full_to_swa_index_mapping", {"swa_window_size": 1}),
        (
            TypeError,
            "full_to_swa_index_mapping",
            {"swa_window_size": 1, "full_to_swa_index_mapping": torch.ones(2)},
        ),
        (ValueError, "check_tokens", {"radix_cache": Core(tree), "check_tokens": True}),
        (TypeError, "radix_cache", {"radix_cache": tree.root_node}),
    ]:
        with pytest.raises(error, match=f"^{name}: expected"):
            build_verify_plan_radix_sweep(**{"radix_cache": tree, **options})
    del tree.req_to_token_pool
    with pytest.raises(ValueError, match=r"^device: expected"):
        whole(tree)
    assert whole(tree, device="cpu") == [(1, -1, 0, -1)]
