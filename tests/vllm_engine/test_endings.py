"""However a request ends or gives its blocks up, what it has read is audited first."""

from collections import defaultdict
from unittest import mock

import pytest
import torch

from promises import NEW, PAGE, PAIR, Answer, damaged_midway, once, prompt
from tiny_models import word
from vllm_engine.environment import ON_GPU
from vllm_engine.harness import Engine

overlaps = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])


@overlaps
def test_a_stop_string_which_only_the_front_end_acts_on(models, overlap):
    def stop_after(tokens, count):
        """It begins inside one token and ends inside the next."""
        return {"stop": [(word(tokens[count - 2]) + word(tokens[count - 1]))[1:-1]], "detokenize": True}

    with Engine(models["llama"], "off", async_scheduling=overlap) as engine:
        right = engine.generate(PAIR, NEW)["a"].tokens
        stopped = engine.generate(PAIR, NEW, **stop_after(right, 5))
        wrong = damaged_midway(engine, engine.spoil_row, 2)["a"].tokens
        assert engine.llm.reset_prefix_cache()
        unnoticed = damaged_midway(engine, engine.spoil_row, 2, **stop_after(wrong, 5))["a"]
    assert stopped["a"] == Answer(right[:5])
    assert unnoticed == Answer(wrong[:5]) != stopped["a"]
    with Engine(models["llama"], "heal", scrub=False, async_scheduling=overlap) as engine:
        assert engine.generate(PAIR, NEW, **stop_after(right, 5)) == stopped
        assert damaged_midway(engine, engine.spoil_row, 2, **stop_after(wrong, 5))["a"].failed


@overlaps
def test_damage_that_a_request_leaves_behind_when_it_is_preempted(models, overlap):
    """Its pages are recomputed, so no later check could show that its tokens came from the damage."""
    prompts = {"old": prompt(4 * PAGE - 4, 1), "young": prompt(3 * PAGE + 2, 2)}

    def serve(engine):
        fault = once(
            engine, "young", len(prompts["young"]), lambda: engine.spoil_row(engine.page("young", 0))
        )
        return engine.generate(prompts, NEW, each_turn=fault)

    options = {"num_gpu_blocks_override": 9, "enable_prefix_caching": False, "async_scheduling": overlap}
    with Engine(models["llama"], "off", **options) as engine:
        right = engine.generate(prompts, NEW)
        assert right["young"].turns[-1] > right["old"].turns[-1] + 1
        assert serve(engine)["young"] != right["young"]
    with Engine(models["llama"], "heal", scrub=False, **options) as engine:
        answers = serve(engine)
        assert answers["young"].failed
        assert answers["old"] == right["old"]


@pytest.mark.skipif(ON_GPU, reason="masks logits on the CPU")
def test_a_last_token_is_taken_back_from_a_grammar_too(models, monkeypatch):
    from vllm.sampling_params import StructuredOutputsParams
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

    def mask_logits(self, logits, inputs, request_ids, words):
        """Triton's interpreter cannot run vLLM's kernel."""
        allowed = torch.tensor(words[0])[:, None] >> torch.arange(32) & 1
        logits[0].masked_fill_(allowed.flatten()[: logits.shape[1]] == 0, -torch.inf)

    monkeypatch.setattr(StructuredOutputsWorker, "apply_grammar_bitmask", mask_logits)

    def serve(engine, damage):
        fault = once(engine, "a", len(PAIR["a"]), lambda: damage and engine.spoil_row(engine.page("a", 0)))
        grammar = StructuredOutputsParams(regex="<1[0-9]+><2[0-9]+>")
        return engine.generate({"a": PAIR["a"]}, 2, each_turn=fault, structured_outputs=grammar)

    with Engine(models["llama"], "off") as engine:
        right = serve(engine, False)
        assert serve(engine, True) != right
    with Engine(models["llama"], "heal", scrub=False) as engine:
        assert serve(engine, True) == right
        assert engine.stats().requests_healed == 1


def test_the_prefix_cache_can_be_reset_with_a_block_out_of_use(models):
    from kvcanary.engine._groups import Block

    with Engine(models["llama"], "heal", num_gpu_blocks_override=10) as engine:
        blocks, pool = engine.scheduler.kvcanary._blocks, engine.scheduler.kv_cache_manager.block_pool
        # The longest request needs 8 blocks, and one is the null block.
        assert [blocks.retire(Block(0, number)) for number in (3, 4)] == [True, False]
        assert engine.llm.reset_prefix_cache()
        assert pool.get_num_free_blocks() == 8


def test_a_stop_string_without_a_tokenizer_leaves_the_guard_on(models):
    with Engine(models["llama"], "heal", skip_tokenizer_init=True) as engine:
        assert len(engine.generate({"b": PAIR["b"]}, 3, stop=["never"], detokenize=True)["b"].tokens) == 3
        assert engine.stats().faults == 0


def test_data_parallel_peers_and_the_balancer_see_a_request_end_when_its_last_token_leaves(models):
    with Engine(models["llama"], "heal", async_scheduling=True) as engine:
        scheduler, updates = engine.scheduler, []
        stop_token = engine.generate({"a": PAIR["a"]}, 3)["a"].tokens[-1]
        update, scheduler.finished_req_ids_dict = scheduler.update_from_output, defaultdict(set)

        def watch(*arguments):
            outputs = update(*arguments)
            ended = {each.request_id for out in outputs.values() for each in out.outputs if each.finished}
            assert {name for out in outputs.values() for name in out.finished_requests or ()} == ended
            updates.append((bool(scheduler.running), scheduler.has_unfinished_requests(), bool(ended)))
            return outputs

        with mock.patch.object(scheduler, "update_from_output", watch):
            engine.generate({"a": PAIR["a"]}, NEW, stop_token=stop_token)
    assert updates[-2:] == [(False, True, False), (False, False, True)]


def test_an_abort_just_after_a_resumption_audits_the_whole_hit(models):
    """The tokens that were in flight at its preemption are no part of it."""
    with Engine(models["llama"], "heal", async_scheduling=True) as engine:
        guard = engine.scheduler.kvcanary

        def abort():
            request = engine.scheduler.running[0]
            settled = request.num_computed_tokens - request.num_in_flight_tokens
            request.num_in_flight_tokens += 20
            request.num_stale_output_tokens += 20
            engine.abort("a")
            lengths.append(guard._exits.unsent[0].prefix.length - settled)

        lengths = []
        engine.generate(PAIR, NEW, each_turn=once(engine, "a", len(PAIR["a"]) + 3, abort))
    assert lengths == [0]
