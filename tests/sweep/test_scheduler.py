import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import canary_calls as calls
import guard_calls
import kvcanary
from kvcanary.sweep import SweepScheduler, build_verify_plan_radix_sweep
from sweep.trees import Core, Node, cache, paths, random_cache, walk


def entries_by_step(tree, steps, **options):
    counts = []
    scheduler = SweepScheduler(tree, lambda plan: counts.append(plan.verify_num_valid.item()), **options)
    for step in range(steps):
        scheduler.step()
        counts += [None] * (step + 1 - len(counts))
    return counts, scheduler.sweeps


@pytest.mark.parametrize("kind", [lambda tree: tree, Core])
def test_when_sweeps_run(kind):
    tree = kind(cache("cpu", Node(range(1, 101))))
    assert entries_by_step(tree, 7, interval=3) == ([None, None, 100, None, None, 100, None], 2)
    for interval, sweeps, busy in [(3, 2, [0, 0, 1, 1, 0, 1, 1]), (1, 3, [1] * 7)]:
        counts, done = entries_by_step(tree, 7, interval=interval, slots_per_step=70)
        assert ([int(bool(count)) for count in counts], done) == (busy, sweeps)


def test_a_slice_touches_few_nodes_however_large_the_tree():
    touched = set()

    class Watched(Node):
        def __getattribute__(self, name):
            touched.add(id(self))
            return super().__getattribute__(name)

    tree = cache("cpu", *(Watched([slot], lock_ref=slot % 2) for slot in range(1, 2000)))
    scheduler = SweepScheduler(tree, calls.entries_in, interval=1, slots_per_step=160, unlocked_only=True)
    while not scheduler.sweeps:
        touched.clear()
        scheduler.step()
        assert 0 < len(touched) <= 10


def change(tree, rng, free, fresh):
    """What an engine does between steps. Freed slots go back into use at once."""
    parent = rng.choice([node for node, _ in paths(tree)])
    action = rng.choice(["insert", "insert", "evict", "split above", "split below"])
    if action == "insert" or not parent.children:
        parent.children[object()] = Node(
            [free.pop() if free else next(fresh) for _ in range(rng.randint(1, 40))]
        )
        return
    key = rng.choice(list(parent.children))
    node = parent.children[key]
    cut = rng.randint(1, 20)
    if action == "evict":
        free += [slot for slot, *_ in walk(cache("cpu", parent.children.pop(key)))]
    elif cut < len(node.value) and action == "split above":
        parent.children[key], node.value = Node(node.value[:cut].tolist(), "cpu", node), node.value[cut:]
    elif cut < len(node.value):
        tail = Node(node.value[cut:].tolist())
        tail.children, node.children, node.value = node.children, {"tail": tail}, node.value[:cut]


@pytest.mark.parametrize("kind", [lambda tree: tree, Core])
@settings(max_examples=25)
@given(seed=st.integers(0, 10**6), budget=st.sampled_from([7, 33, 90]))
def test_slices_of_a_changing_tree_are_never_stale_and_miss_nothing_that_stays(kind, seed, budget):
    rng = random.Random(seed)
    tree, free, fresh = random_cache(rng, "cpu", 14, longest=40), [], itertools.count(10_000)
    stayed, checked = set(walk(tree)), set()

    def check(plan):
        entries = calls.entries_in(plan)
        assert len(entries) <= budget
        assert set(entries) <= set(walk(tree))
        checked.update(entries)

    scheduler = SweepScheduler(kind(tree), check, interval=1, slots_per_step=budget)
    for step in range(2000):
        scheduler.step()
        if scheduler.sweeps:
            break
        if step < 30:
            change(tree, rng, free, fresh)
            stayed -= {entry for entry in stayed if entry[0] in free}
    assert scheduler.sweeps == 1
    assert stayed <= checked


def test_a_flush_in_the_middle_of_a_sweep():
    tree, seen = cache("cpu", Node(range(1, 200))), []
    scheduler = SweepScheduler(
        tree, lambda plan: seen.append(calls.entries_in(plan)), interval=1, slots_per_step=64
    )
    scheduler.step()
    tree.root_node = cache("cpu", Node([150, 3])).root_node
    scheduler.step()
    assert (sorted(seen[1]), scheduler.sweeps) == (walk(tree), 1)


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (ValueError, {"interval": 0}),
        (TypeError, {"interval": 1.5}),
        (ValueError, {"slots_per_step": 0}),
        (TypeError, {"check": None}),
    ],
)
def test_bad_arguments_are_named(error, options):
    with pytest.raises(error, match=f"^{next(iter(options))}: expected"):
        SweepScheduler(cache("cpu"), **{"check": print, "interval": 1, **options})


@pytest.fixture
def idle_prefixes(device):
    """A Guard that has recorded two prompts, which share their first page, and their tree."""
    kv = {name: torch.randn(4, 2, 8, device=device) for name in ("layer0.k", "layer1.k")}
    guard = kvcanary.Guard(kv, on_violation=lambda violation: None)
    guard.record(guard_calls.prefill(device, [0, 1], 2))
    second = guard_calls.prefill(device, [0, 3], 2, start=2)
    second.tokens.add_(100)
    guard.record(second)
    leaves = Node([2, 3], device, key=[102, 103]), Node([6, 7], device, key=[202, 203])
    return guard, kv, cache(device, Node([0, 1], device, *leaves, key=[100, 101])), leaves


@pytest.mark.parametrize("slots_per_step", [None, 1])
def test_the_guard_finds_a_flipped_bit_in_an_idle_prefix(idle_prefixes, slots_per_step):
    guard, kv, tree, _ = idle_prefixes
    scheduler = SweepScheduler(
        tree, guard.sweep, interval=2, slots_per_step=slots_per_step, check_tokens=True
    )
    while scheduler.sweeps < 1:
        scheduler.step()
    assert (guard.drain(), guard.stats().slots_checked) == ([], 6)
    kv["layer1.k"].view(torch.int32)[3, 1, 7] ^= 1
    while scheduler.sweeps < 2:
        scheduler.step()
    assert [(v.slot, v.position, v.sources) for v in guard.drain()] == [(7, 3, ("layer1.k",))]


def test_only_the_token_check_catches_nodes_that_hold_each_others_slots(idle_prefixes):
    guard, _, tree, (first, second) = idle_prefixes
    first.value, second.value = second.value, first.value
    guard.sweep(build_verify_plan_radix_sweep(radix_cache=tree))
    assert guard.drain() == []
    guard.sweep(build_verify_plan_radix_sweep(radix_cache=tree, check_tokens=True))
    assert sorted((v.slot, v.reasons) for v in guard.drain()) == [
        (s, kvcanary.Reason.TOKEN) for s in (2, 3, 6, 7)
    ]


def test_a_growing_leaf_does_not_stall_a_sliced_sweep():
    leaf, seen = Node(range(1, 201)), set()
    tree = cache("cpu", leaf, Node([9000]))
    scheduler = SweepScheduler(
        tree, lambda plan: seen.update(plan.verify_slot_indices.tolist()), interval=1, slots_per_step=64
    )
    for step in range(8):
        scheduler.step()
        leaf.value = torch.arange(1, 202 + step)
    assert scheduler.sweeps >= 1
    assert seen >= {*range(1, 201), 9000}


@pytest.mark.parametrize("kind", [lambda tree: tree, Core])
def test_a_sweep_starts_again_after_an_error(kind):
    tree, seen = cache("cpu", Node(range(1, 100))), []

    def check(plan):
        seen.append(calls.entries_in(plan))
        if len(seen) == 2:
            raise OSError

    scheduler = SweepScheduler(kind(tree), check, interval=1, slots_per_step=40)
    scheduler.step()
    with pytest.raises(OSError):  # noqa: PT011
        scheduler.step()
    while not scheduler.sweeps:
        scheduler.step()
    assert sorted(itertools.chain(*seen[2:])) == walk(tree)


@settings(max_examples=60)
@given(slots=st.lists(st.integers(0, 6), max_size=14), budget=st.integers(1, 5))
def test_slices_of_a_core_keep_every_holder_of_a_slot(slots, budget):
    tree, seen = cache("cpu", Node(slots[:5]), Node(slots[5:])), []
    scheduler = SweepScheduler(
        Core(tree), lambda plan: seen.append(calls.entries_in(plan)), interval=1, slots_per_step=budget
    )
    while not scheduler.sweeps:
        scheduler.step()
    assert max(map(len, seen)) <= budget
    assert sorted(itertools.chain(*seen)) == walk(tree)


def test_a_missing_root_is_named():
    tree = cache("cpu")
    tree.root_node = None
    with pytest.raises(ValueError, match="node root: expected a node"):
        SweepScheduler(tree, print, interval=1, slots_per_step=8).step()
