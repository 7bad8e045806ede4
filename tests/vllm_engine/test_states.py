"""A hybrid model's recurrent state: each fault changes the answer of an unguarded engine, and is healed."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from promises import PAGE, once, prompt
from vllm_engine.environment import ON_GPU
from vllm_engine.harness import Engine

# On a CPU the answers depend on how a prompt is cut into chunks, so every run gets the same chunks.
OPTIONS = {"max_num_batched_tokens": PAGE, "prefix_match_unit": 16}
TOKENS = prompt(2 * PAGE + 1, 11)


def state_group(engine):
    groups = engine.scheduler.kv_cache_config.kv_cache_groups
    return next(
        (nth, group) for nth, group in enumerate(groups) if group.manager_cls.__name__ == "MambaManager"
    )


def states_of(engine, block):
    runner = engine.core.model_executor.driver_worker.model_runner
    layers = runner.compilation_config.static_forward_context
    return [layers[name].kv_cache[0][block] for name in state_group(engine)[1].layer_names]


def checkpoint_of(engine):
    """The block of the longest prefix that has a state in the cache."""
    from vllm.v1.core.kv_cache_utils import get_group_id

    blocks = engine.scheduler.kv_cache_manager.block_pool.blocks
    cached = [b for b in blocks if b.block_hash and get_group_id(b.block_hash) == state_group(engine)[0]]
    return max(cached, key=lambda block: block.block_hash_num_tokens).block_id


@torch.inference_mode()
def overwrite(engine, block):
    for state in states_of(engine, block):
        state.copy_(torch.randn(state.shape, generator=torch.Generator().manual_seed(0)) * 100)


@torch.inference_mode()
def spoil_one_value(engine, block):
    states_of(engine, block)[0][-1, -1] = 1e6


def hit(engine, length, damage=None):
    """The answers to a prompt that goes on from a checkpoint, and to the same again."""
    assert engine.llm.reset_prefix_cache()
    engine.generate({"first": TOKENS[: length + 1]}, 1)
    if damage:
        damage(engine, checkpoint_of(engine))
    return [engine.generate({"hit": [*TOKENS[:length], 9]}, 3)["hit"] for _ in range(2)]


def midway(engine, damage=None):
    assert not engine.scheduler.cache_config.enable_prefix_caching or engine.llm.reset_prefix_cache()
    fault = once(
        engine, "a", 7, lambda: damage and damage(engine, engine.page("a", 0, state_group(engine)[0]))
    )
    answers = engine.generate({"a": TOKENS[:5], "b": TOKENS[5:9]}, 7, each_turn=fault)
    assert not answers["b"].failed
    if not ON_GPU:  # there any prefill beside it can change its answer, guarded or not
        del answers["b"]
    return answers


HITS = [(2 * PAGE, overwrite), (PAGE + 16, spoil_one_value)]


@pytest.fixture(scope="module")
def right(models):
    with Engine(models["hybrid"], "off", **OPTIONS) as engine:
        answers = {length: hit(engine, length) for length, _ in HITS} | {"midway": midway(engine)}
        for length, damage in HITS:
            assert answers[length][0].cached == length
            assert hit(engine, length, damage)[0] != answers[length][0]
        assert midway(engine, overwrite)["a"] != answers["midway"]["a"]
    return answers


@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
def test_a_damaged_checkpoint_or_live_state_is_healed(models, right, overlap):
    with Engine(models["hybrid"], "heal", async_scheduling=overlap, **OPTIONS) as engine:
        assert engine.events("started")[0]["state_layers"] == [0, 2]
        for length, damage in HITS:
            assert hit(engine, length, damage) == right[length]
        assert midway(engine, overwrite) == right["midway"]
        stats, found = engine.stats(), engine.events("damage")
    # The second hit of each pair needed no healing, so the bad checkpoint had left the cache.
    assert (stats.requests_healed, stats.requests_failed, stats.faults) == (3, 0, 0)
    assert [(each["part"], each["reasons"], each["position"]) for each in found[:2]] == [
        ("state", ["bytes"], length) for length, _ in HITS
    ]
    assert (len(found), found[1]["layers"]) == (3, [0])


def test_a_checkpoint_that_is_not_copied_to_its_request(models, right):
    def serve(engine):
        def skip_one_copy(engine, _):
            for block in engine.scheduler.kv_cache_manager.block_pool.blocks[1:]:
                if block.block_hash is None:
                    overwrite(engine, block.block_id)  # as its last owner might have left it
            state = engine.core.model_executor.driver_worker.model_runner.model_state
            patches.enter_context(
                mock.patch.object(
                    type(state._mamba_ctx), "run_fused_precopy", side_effect=lambda *_: patches.close()
                )
            )

        with contextlib.ExitStack() as patches:
            return hit(engine, 2 * PAGE, skip_one_copy)

    with Engine(models["hybrid"], "off", **OPTIONS) as engine:
        assert serve(engine) != right[2 * PAGE]
    with Engine(models["hybrid"], "heal", **OPTIONS) as engine:
        assert serve(engine) == right[2 * PAGE]
        assert engine.stats().requests_healed == 1


def test_without_a_prefix_cache(models, right):
    with Engine(models["hybrid"], "heal", enable_prefix_caching=False) as engine:
        assert midway(engine, overwrite) == right["midway"]
        assert engine.stats().requests_healed == 1


def test_busy_traffic_raises_no_alarm(models):
    """Prompts that share prefixes, and too few blocks for all of them."""
    options = {"prefix_match_unit": 16, "num_gpu_blocks_override": 9, "max_model_len": 96}
    with Engine(models["hybrid"], "heal", async_scheduling=True, **options) as engine:
        assert engine.events("started")[0]["state_layers"] == [0, 2]
        preempted, cached = set(), 0

        def watch():
            preempted.update(name for name, each in engine.scheduler.requests.items() if each.num_preemptions)

        for lengths in [(1, 29, 30, 31), (20, 33, 49, 63), (35, 50, 64)]:
            answers = engine.generate({str(n): TOKENS[:n] for n in lengths}, 6, each_turn=watch)
            cached += sum(answer.cached > 0 for answer in answers.values())
        assert preempted
        assert cached > 2
        assert (engine.stats().violations_found, engine.stats().faults) == (0, 0)


def test_a_checkpoint_from_the_middle_of_a_prompt_is_recorded_at_its_token():
    """Only CUDA's kernels take one, so the runner is a stand-in."""
    from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata

    from kvcanary.integrations.vllm._states import StateTables

    table, tensor = torch.tensor([[3, 4], [5, 6], [7, 0]], dtype=torch.int32), torch.tensor
    runner = mock.Mock()
    runner.kv_cache_config.kv_cache_groups = [SimpleNamespace(block_size=4, layer_names=["conv"])]
    runner.block_tables.input_block_tables, runner.cache_config.hash_block_size = [table], 4
    inner = MambaPrefillCheckpointMetadata(tensor([4, 0]), tensor([5, 0]), request_rows=tensor([1, 2]))
    inputs = SimpleNamespace(
        num_computed_tokens_np=np.array([4, 0, 3]),
        num_scheduled_tokens=np.array([1, 6, 1]),
        num_tokens=8,
        has_prefill=True,
    )
    (access,) = StateTables(runner, [0]).describe(inputs, {"conv": SimpleNamespace(checkpoint=inner)})
    assert (access.copied_from.tolist(), access.reads.tolist()) == ([3, 6, 7], [4, -1, 7])
    assert access.writes.tolist() == [4, -1, -1, -1, 5, -1, 6, 7]
    assert set(access.checkpoints.tolist()) == {-1, 5, 7}


def test_where_states_are_not_guarded_the_start_up_line_says_so(models):
    with (
        mock.patch("kvcanary.integrations.vllm._states._KNOWN_KINDS", ()),
        Engine(models["hybrid"], "heal") as engine,
    ):
        (started,) = engine.events("started")
    assert "the recurrent state of layers 0, 2, with ShortConv" in started["unguarded"]
    assert "state_layers" not in started
