"""Healthy traffic: each path is seen to happen, raises no alarm, and gives the tokens of an unguarded engine."""

import copy
import random

import pytest

from integrations.transformers.harness import OLD_LAYOUT, PAGE, Run, prompt, tiny_model

SHARED = prompt(4 * PAGE, seed=0)
DISTINCT = {name: prompt(7 + 3 * seed, seed) for seed, name in enumerate("abcd", 1)}
SHORT = {name: prompt(5, seed) for seed, name in enumerate("abcdef")}
TIGHT = {"num_blocks": 16, "new_tokens": 22, "safety_margin": 0.0}
OFFLOAD = TIGHT | {"cpu_offload_space": 0.001}

# Model, prompts, options, and the paths that the run must take.
TRAFFIC = {
    "sharing": (
        "llama",
        {name: SHARED + prompt(3, seed) for seed, name in enumerate("abc")},
        {"max_batch_tokens": 19},
        ["hit"],
    ),
    "whole prompt cached": (
        "llama",
        dict.fromkeys("abcd", SHARED),
        {"max_batch_tokens": len(SHARED)},
        ["whole_hit" if OLD_LAYOUT else "hit"],
    ),
    "merging": ("llama", {name: [*SHARED, 5] for name in "abc"}, {}, ["merge"]),
    "forks": ("llama", DISTINCT, {"copies": 3, "max_batch_tokens": 32}, ["fork"]),
    "empty query": ("llama", {"a": [5], "b": SHARED}, {"copies": 2, "max_batch_tokens": 8}, ["empty"]),
    "chunks": ("llama", DISTINCT, {"max_batch_tokens": 6}, ["chunk"]),
    "preemption": ("llama", SHORT, TIGHT, ["recompute"]),
    "offload": ("llama", SHORT, OFFLOAD, ["offload"]),
    "window": ("gemma2", DISTINCT, {}, ["wrap", "overflow"]),
    "window chunks": ("gemma2", DISTINCT, {"max_batch_tokens": 12}, ["wrap", "chunk"]),
    "window forks": ("gemma2", DISTINCT, {"copies": 2, "max_batch_tokens": 32}, ["wrap", "fork"]),
    "window preemption": ("gemma2", SHORT, TIGHT | {"num_blocks": 32 if OLD_LAYOUT else 12}, ["recompute"]),
    "window offload": ("gemma2", SHORT, OFFLOAD | {"num_blocks": 32 if OLD_LAYOUT else 12}, ["offload"]),
    "only windows": ("mistral", DISTINCT, {}, ["wrap"]),
}
if not OLD_LAYOUT:
    TRAFFIC["latent attention"] = ("deepseek_v3", DISTINCT, {"copies": 2}, ["fork"])

GRAPHS = {"use_cuda_graph": True, "q_padding_interval_size": 16, "kv_padding_interval_size": 256}


def check_healthy(model, prompts, options, paths):
    expected = Run(model, prompts, **options).watch().finish().tokens
    run = Run(model, prompts, **options).watch().guarded(scrub_period=2)
    assert run.guard.violations == []
    assert run.tokens == expected
    assert len(expected) == len(prompts) * options.get("copies", 1)
    assert [path for path in paths if not run.seen[path]] == []
    stats = run.guard.stats()
    assert stats.slots_checked > stats.slots_recorded > 0
    assert stats.bytes_checked > 0
    assert stats.slots_without_history == 0
    # After a whole hit, one request reads the slot that another computes again.
    assert stats.slots_skipped == 0 or "whole_hit" in paths
    assert stats.exits_audited >= len(expected)
    assert stats.hits_audited >= sum(bool(run.seen[path]) for path in ("hit", "fork", "merge", "offload"))
    return run


@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("name", TRAFFIC)
def test_traffic(any_device, name, overlap):
    kind, prompts, options, paths = TRAFFIC[name]
    if overlap and "whole_hit" in paths:
        pytest.skip("not healthy: test_faults.py shows that 5.17 corrupts its cache here")
    if overlap and "offload" in paths:
        paths = [*paths, "rollback"]
    run = check_healthy(
        tiny_model(kind, any_device), prompts, options | {"use_async_batching": overlap}, paths
    )
    assert hasattr(run.processor.inputs_and_outputs, "io_pairs") == overlap


@pytest.mark.cuda
@pytest.mark.usefixtures("graphs_freed")
@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("name", ["sharing", "forks", "offload", "window"])
def test_cuda_graphs(name, overlap):
    kind, prompts, options, paths = TRAFFIC[name]
    options = options | GRAPHS | {"use_async_batching": overlap, "max_requests_per_batch": 8}
    check_healthy(tiny_model(kind, "cuda"), prompts, options, [*paths, "replay"])


def test_padded_inputs(device):
    """As under CUDA graphs and torch.compile."""
    model = tiny_model("gemma2", device)
    run = Run(model, DISTINCT, q_padding_interval_size=16, kv_padding_interval_size=64).watch()
    run.processor.model_runner.pad_inputs = True
    run.manager.warmup()
    sizes = []
    hook = model.register_forward_pre_hook(
        lambda _, __, inputs: sizes.append((inputs["input_ids"].numel(), int(inputs["cu_seq_lens_q"][-1]))),
        with_kwargs=True,
    )
    with hook:
        run.guarded(scrub_period=1)
    assert any(padded > real for padded, real in sizes)
    assert run.guard.violations == []
    assert run.guard.stats().steps == len(sizes)
    assert run.tokens == Run(model, DISTINCT).finish().tokens


def test_every_token_is_recorded_and_read(device):
    run = Run(tiny_model("llama", device), {"a": prompt(9, 0)}, new_tokens=5).guarded(scrub_period=None)
    stats = run.guard.stats()
    assert (stats.steps, stats.slots_recorded) == (5, 13)
    assert stats.slots_checked == (9 + 10 + 11 + 12) + 13
    assert stats.bytes_checked == 13 * 3 * 2 * 16 * 4  # the audit at finish: layers, K and V, 16 floats


def random_traffic(seed):
    rng = random.Random(seed)
    stems = [prompt(rng.choice([4, 8, 12, 13]), stem) for stem in range(2)]
    prompts = {f"r{i}": rng.choice(stems) + prompt(rng.choice([0, 0, 1, 4, 7]), i) for i in range(6)}
    kind = rng.choice(["llama", "llama", "gemma2", "mistral"])
    return (
        kind,
        prompts,
        {
            "num_blocks": rng.choice([12, 20, 64]) + 16 * (OLD_LAYOUT and kind == "gemma2"),
            "max_batch_tokens": rng.choice([5, 16, 24]),
            "new_tokens": rng.choice([1, 6, 14]),
            "copies": rng.choice([1, 1, 2]),
            "cpu_offload_space": rng.choice([0.0, 0.001]),
            "use_async_batching": rng.random() < 0.5,
            "scheduler_type": rng.choice(["fifo", "prefill_first"]),
            "allow_block_sharing": rng.random() < 0.8,
            "safety_margin": 0.0,
        },
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_traffic(any_device, seed):
    kind, prompts, options = random_traffic(seed)
    run = Run(tiny_model(kind, any_device), prompts, **options).guarded(scrub_period=2)
    assert run.guard.violations == []
    assert len(run.tokens) == len(prompts) * options["copies"]
    assert run.guard.stats().slots_checked > 0


def test_tokens_with_one_embedding_may_replace_each_other(device):
    model = copy.deepcopy(tiny_model("llama", device))
    table = model.get_input_embeddings().weight.data
    table[9] = table[5]
    prompts = {name: [3, token] for name, token in zip("abcdef", [5, 5, 9, 9, 5, 9], strict=True)}
    # So few pages that they are reused in whatever order the engine hands them out.
    run = Run(model, prompts, new_tokens=1, max_requests_per_batch=1, num_blocks=2, safety_margin=0.0).watch()
    found = []
    run.actions[1] = lambda: found.append(run.processor._kvcanary_guards.guards[0])
    run.guarded(on_violation="raise")
    assert len(run.tokens) == 6
    assert found[0].stats().violations_found > 0
    assert (run.guard.violations, run.guard.stats().violations_found) == ([], 0)
