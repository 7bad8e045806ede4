"""A hybrid model's recurrent state: each fault changes the answer of an unguarded engine, and is healed."""

import contextlib
from array import array
from unittest import mock

import pytest
import torch

from promises import PAGE, once, prompt
from sglang_engine.environment import CORES, NO_BUFFER, ON_GPU, STATES, TWO_RANKS, drafter
from sglang_engine.harness import Engine
from sglang_engine.rank import add_noise, edit_state, synchronize

TOKENS = prompt(2 * PAGE + 9, 11)
STRATEGIES = {
    "extra buffer": {},
    "lazy": {"mamba_radix_cache_strategy": "extra_buffer_lazy", "core": CORES[0]},
    "no buffer": NO_BUFFER,
}


def start(models, mode, kind="mamba", **options):
    return Engine(models[kind], mode, **STATES | options)


def spoil_one_value(_, temporal):
    temporal[0, -1, -1, -1] = 1e6


def checkpoint(engine, tokens):
    """The length and slot of the longest prefix that has a state in the tree."""
    from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
    from sglang.srt.mem_cache.radix_cache import RadixKey
    from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

    synchronize()
    tree = engine.scheduler.tree_cache
    match = tree.match_prefix(MatchPrefixParams(key=RadixKey(array("q", tokens))))
    slot = tree.tree_core.get_component_device_value(match.best_match_node, ComponentType.MAMBA)
    return match.device_prefix_len, None if slot is None else int(slot)


def leave_checkpoint(engine, prompt_length, new_tokens):
    """From an empty cache. Returns the tokens that it stands for, and its slot."""
    engine.flush()
    tokens = TOKENS[:prompt_length]
    tokens += engine.generate({"first": tokens}, new_tokens)["first"].tokens
    length, slot = checkpoint(engine, tokens)
    assert length >= PAGE
    return tokens[:length], slot


def go_on(engine, tokens):
    """The answers to a prompt that goes on from these tokens, and to the same again."""
    return [engine.generate({"hit": [*tokens, 9]}, 3)["hit"] for _ in range(2)]


def hit(prompt_length, new_tokens, edit):
    def scenario(engine, faulty):
        tokens, slot = leave_checkpoint(engine, prompt_length, new_tokens)
        if faulty:
            edit_state(engine.scheduler, slot, edit)
        answers = go_on(engine, tokens)
        assert faulty or answers[0].cached == len(tokens)
        return answers

    return scenario


def midway(engine, faulty):
    engine.flush()

    def overwrite():
        synchronize()
        edit_state(engine.scheduler, int(engine.request("a").kv.mamba_pool_idx), add_noise)

    fault = once(engine, "a", 7, overwrite) if faulty else None
    return engine.generate({"a": TOKENS[:5], "b": TOKENS[5:9]}, 7, each_turn=fault)


def swapped_slots(engine, faulty):
    """In the table from which the kernels take them. The requests are as long as each other."""
    engine.flush()

    @torch.inference_mode()
    def swap():
        rows = [engine.request(name).kv.req_pool_idx for name in "ab"]
        table = engine.scheduler.req_to_token_pool.req_index_to_mamba_index_mapping
        edit_state(engine.scheduler, 0, lambda *_: table.__setitem__(rows, table[rows[::-1]]))

    fault = once(engine, "a", 5, swap) if faulty else None
    return engine.generate({"a": TOKENS[:5], "b": TOKENS[5:10]}, 7, each_turn=fault)


def soil_slots(engine, kept=None):
    """As their last owners might have left them."""
    pool = engine.scheduler.req_to_token_pool.mamba_pool
    edit_state(engine.scheduler, slice(1, kept), add_noise)
    if kept is not None:
        edit_state(engine.scheduler, slice(kept + 1, None), add_noise)
    return pool


def partial_copy(engine, faulty):
    """A hit gets the convolution's state, and keeps the rest from its slot's last owner."""
    tokens, kept = leave_checkpoint(engine, PAGE + 5, 1)
    pool = soil_slots(engine, kept)
    with contextlib.ExitStack() as stack:
        if faulty:
            stack.enter_context(
                mock.patch.object(pool, "_copy_temporal_slots", side_effect=lambda **_: stack.close())
            )
        return go_on(engine, tokens)


def damaged_keys(engine, faulty):
    """The checkpoint that the first hit leaves is computed from them, and must go too."""
    tokens, _ = leave_checkpoint(engine, PAGE + 5, 2)
    if faulty:
        engine.overwrite(engine.page("first", 0))
    return go_on(engine, tokens + TOKENS[-PAGE:])


def wrong_token(engine, faulty):
    """The kernel is told to keep the state after 32 tokens, and the tree files it under 64."""
    from sglang.srt.managers.schedule_batch import ScheduleBatch

    name = "_mamba_radix_cache_v2_req_prepare_for_extend"
    original = getattr(ScheduleBatch, name)

    def early(*args):
        return original(*args)._replace(track_seqlen=PAGE + 1)

    with mock.patch.object(ScheduleBatch, name, early if faulty else original):
        tokens, _ = leave_checkpoint(engine, 2 * PAGE + 5, 1)
    return go_on(engine, tokens)


def decode_copy_lost(engine, faulty):
    """The kernel that copies a checkpoint in a decode step writes to the padding slot. This holds in a graph too."""
    from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase as Backend

    def translate(_, slots):
        return slots * 0 if faulty and slots.dtype == torch.int64 else slots

    engine.flush()
    soil_slots(engine)
    with mock.patch.object(Backend, "_translate_mamba_indices", translate):
        tokens, _ = leave_checkpoint(engine, PAGE - 2, 5)
    return go_on(engine, tokens)


# Each with what is found first, and how many requests are healed.
SCENARIOS = {
    "a checkpoint from inside a prompt": (hit(2 * PAGE + 5, 1, add_noise), "bytes", 1),
    "a checkpoint at a prompt's end": (hit(PAGE, 1, spoil_one_value), "bytes", 1),
    "a checkpoint from decoding": (hit(PAGE - 2, 5, spoil_one_value), "bytes", 1),
    "a live state": (midway, "bytes", 1),
    "swapped slots": (swapped_slots, "chain", 2),
    "a partial copy": (partial_copy, "bytes", 1),
    "keys": (damaged_keys, "bytes", 1),
}
WITH_A_BUFFER = {
    "the wrong token": (wrong_token, "position", 1),
    "a copy that a decode step loses": (decode_copy_lost, "bytes", 1),
}


def check_scenarios(models, scenarios, *, rounds_alike=True, **options):
    right = {}
    with start(models, "off", **options) as engine:
        for name, (scenario, _, _) in scenarios.items():
            right[name] = scenario(engine, False)
            assert scenario(engine, True) != right[name], name
    with start(models, "heal", **options) as engine:
        (started,) = engine.events("started")
        drafters = [4, 5, 6, 7] if "speculative_draft_model_path" in options else []
        assert (started["layers"], started["state_layers"]) == ([1, 3, *drafters], [0, 2])
        for name, (scenario, reason, healings) in scenarios.items():
            told, healed = len(engine.events("damage")), engine.stats().requests_healed
            assert scenario(engine, False) == right[name], name
            assert len(engine.events("damage")) == told, name
            assert scenario(engine, True) == right[name] or not rounds_alike, name
            # A second hit has needed no healing, so what was bad had left the tree.
            assert engine.stats().requests_healed == healed + healings, name
            found = engine.events("damage")[told]
            assert (found.get("part"), found["reasons"][0]) == (
                None if name == "keys" else "state",
                reason,
            ), name
        assert (engine.stats().requests_failed, engine.stats().faults) == (0, 0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_fault_is_healed(models, strategy):
    scenarios = SCENARIOS | ({} if strategy == "no buffer" else WITH_A_BUFFER)
    check_scenarios(models, scenarios, **STRATEGIES[strategy])


@pytest.mark.skipif(not TWO_RANKS, reason="needs 2 GPUs")
def test_both_ranks_heal_what_one_has_found(models):
    names = ["a checkpoint from inside a prompt", "a live state"]
    check_scenarios(models, {name: SCENARIOS[name] for name in names}, tp_size=2)


@pytest.mark.parametrize("speculates", [False, True] if ON_GPU else [False])
def test_a_gated_delta_net(models, speculates):
    """Its chunks have 64 tokens. On a GPU its kernels take no float32, and Triton's convolution is used."""
    scenarios = {
        "a checkpoint from inside a prompt": (hit(2 * PAGE + 5, 1, add_noise), "bytes", 1),
        "a checkpoint at a prompt's end": (hit(2 * PAGE, 1, add_noise), "bytes", 1),
        "a checkpoint from decoding": (hit(2 * PAGE - 2, 5, add_noise), "bytes", 1),
        "a live state": SCENARIOS["a live state"],
    }
    options = {"dtype": "bfloat16", "environment": {"SGLANG_MAMBA_CONV_DTYPE": "bfloat16"}} if ON_GPU else {}
    options |= drafter(models["llama"], 1) if speculates else {}
    with mock.patch("sglang.srt.layers.attention.mamba.causal_conv1d._HAS_CONV1D_KERNEL", False):
        check_scenarios(
            models, scenarios, rounds_alike=not ON_GPU, kind="delta net", mamba_track_interval=64, **options
        )


@pytest.mark.skipif(ON_GPU, reason="SGLang refuses Triton's attention for this model")
def test_short_convolutions(models):
    scenarios = {
        "a checkpoint": (hit(PAGE, 3, add_noise), "bytes", 1),
        "a live state": SCENARIOS["a live state"],
    }
    check_scenarios(models, scenarios, kind="hybrid", **NO_BUFFER)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_checkpoint_goes_if_its_requests_last_audit_finds_damage(models, strategy):
    """By then the request has given its checkpoint to the tree."""
    with start(models, "fail", scrub=False, **STRATEGIES[strategy]) as engine:
        tokens, _ = leave_checkpoint(engine, PAGE - 2, 5)
        engine.flush()
        fault = once(engine, "a", PAGE - 1, lambda: engine.spoil_slot(engine.slot("a", 3)))
        answer = engine.generate({"a": tokens[: PAGE - 2]}, 5, each_turn=fault)["a"]
        assert (answer.failed, len(answer.tokens)) == (True, 4)
        assert checkpoint(engine, tokens[: PAGE - 2] + answer.tokens)[0] == 0
        assert engine.scheduler.tree_cache.mamba_evictable_size() == 0


def test_without_a_radix_cache(models):
    with start(models, "off", disable_radix_cache=True) as engine:
        right = midway(engine, False)
        assert midway(engine, True) != right
    with start(models, "heal", disable_radix_cache=True) as engine:
        assert midway(engine, True) == right
        assert engine.stats().requests_healed == 1


@pytest.mark.parametrize("core", CORES)
def test_the_sweep_evicts_a_bad_checkpoint_before_it_is_hit(models, core):
    with start(models, "heal", core=core) as engine:
        tokens, slot = leave_checkpoint(engine, 2 * PAGE + 5, 1)
        engine.sweep()
        assert checkpoint(engine, tokens) == (len(tokens), slot)
        edit_state(engine.scheduler, slot, spoil_one_value)
        engine.sweep()
        (found,) = engine.events("damage")
        assert (found["part"], found["request_id"], found["layers"]) == ("state", None, [0])
        assert go_on(engine, tokens)[0].cached == 0
        assert engine.stats().requests_healed == 0


def test_a_new_request_that_inherits_a_state_is_reported(models):
    """Mamba2's kernels would not read it, but others do."""
    with start(models, "log") as engine:
        with mock.patch.object(soil_slots(engine), "clear_slots"):
            midway(engine, False)
        assert {tuple(found["reasons"]) for found in engine.events("damage")} == {("stale_bytes",)}


def rejected_drafts(engine, faulty):
    """One step keeps the state after its last draft, however many were accepted."""
    engine.flush()
    backend, name = (
        engine.scheduler.tp_worker.model_runner.attn_backend,
        "update_mamba_state_after_mtp_verify",
    )
    original, pending = getattr(backend, name), [True] * faulty

    def commit(*, last_correct_step_indices, **told):
        kept = last_correct_step_indices
        if pending and bool((kept == 0).all()) and pending.pop():
            kept = kept + engine.scheduler.server_args.speculative_num_draft_tokens - 1
        original(last_correct_step_indices=kept, **told)

    with mock.patch.object(backend, name, commit):
        return engine.generate({"a": TOKENS[:5]}, 9)


@pytest.mark.parametrize(("method", "branches"), [("NGRAM", 2), ("STANDALONE", 1)])
def test_with_speculation(models, method, branches):
    names = ("a checkpoint from inside a prompt", "a checkpoint from decoding", "a live state", "keys")
    scenarios = {name: SCENARIOS[name] for name in names} | {
        "rejected drafts": (rejected_drafts, "position", 1)
    }
    check_scenarios(
        models,
        scenarios,
        page_size=PAGE if branches == 1 else 1,
        **drafter(models["llama"], branches, method),
    )


def test_where_states_are_not_guarded_the_start_up_line_says_so_and_keys_are_healed(models):
    with start(models, "heal", enable_int8_mamba_checkpoint=True) as engine:
        (started,) = engine.events("started")
        assert "the recurrent state of layers 0, 2, with int8 checkpoints" in started["unguarded"]
        assert "state_layers" not in started
        damaged_keys(engine, False)
        assert engine.stats().violations_found == 0
        damaged_keys(engine, True)  # an int8 checkpoint is rounded, and the healed request does without it
        assert (engine.stats().requests_healed, engine.stats().faults) == (1, 0)


def test_hicache_is_refused(models):
    from kvcanary.integrations.sglang._healing._support import check_scheduler

    with (
        start(models, "off") as engine,
        mock.patch.object(engine.scheduler, "enable_hierarchical_cache", True),
        pytest.raises(RuntimeError, match="HiCache with recurrent layers"),
    ):
        check_scheduler(engine.scheduler)


def test_n_grams_whose_trees_would_be_taken_for_chains_are_refused(models):
    with pytest.raises(RuntimeError, match="--speculative-ngram-max-bfs-breadth 1"):
        start(models, "heal", **drafter(None, 1, "NGRAM"))
