"""However a request ends or gives its slots up, what it has read is audited first."""

import importlib.metadata

import pytest
import torch

from promises import LONGER, NEW, PAGE, PAIR, Answer, damaged_midway, once, prompt
from sglang_engine.harness import Engine
from sglang_engine.rank import synchronize
from tiny_models import IMAGE_TOKEN, word

overlaps = pytest.mark.parametrize("overlap", [False, True], ids=["plain loop", "overlap"])


def last_token_damaged(engine, damage=True, **options):
    fault = once(engine, "a", len(PAIR["a"]), lambda: damage and engine.spoil_row(engine.page("a", 0)))
    return engine.generate({"a": PAIR["a"]}, 2, each_turn=fault, **options)["a"]


@overlaps
def test_a_stop_string(models, overlap):
    options = {"overlap": overlap, "skip_tokenizer_init": False}
    with Engine(models["llama"], "off", **options) as engine:
        right = engine.generate(PAIR, NEW)["a"].tokens
        stopped = engine.generate(PAIR, NEW, stop=[word(right[4])])
        wrong = damaged_midway(engine, engine.spoil_row, 2)["a"].tokens
    assert stopped["a"] == Answer(right[:5]) != Answer(wrong[:5])
    with Engine(models["llama"], "heal", scrub=False, **options) as engine:
        assert engine.generate(PAIR, NEW, stop=[word(right[4])]) == stopped
        assert damaged_midway(engine, engine.spoil_row, 2, stop=[word(wrong[4])])["a"].failed


@overlaps
def test_damage_that_a_request_leaves_behind_when_it_is_retracted(models, overlap):
    """Its slots are recomputed, so no later check could show that its tokens came from the damage."""
    from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput

    def serve(engine):
        def retract():
            engine.send(PauseGenerationReqInput(mode="retract"))
            engine.send(ContinueGenerationReqInput())

        fault = once(engine, "a", len(PAIR["a"]), lambda: engine.spoil_row(engine.page("a", 0)))
        pause = once(engine, "a", len(PAIR["a"]) + 4, retract)
        return engine.generate(PAIR, NEW, each_turn=lambda: (fault(), pause()))

    options = {"overlap": overlap, "disable_radix_cache": True}
    with Engine(models["llama"], "off", **options) as engine:
        right = engine.generate(PAIR, NEW)
        assert serve(engine)["a"] != right["a"]
    with Engine(models["llama"], "heal", scrub=False, **options) as engine:
        answers = serve(engine)
        assert answers["a"].failed
        assert answers["b"] == right["b"]


@overlaps
def test_logprobs_are_taken_back_with_a_last_token(models, overlap):
    extras = {"extras": {"a": {"return_logprob": True, "top_logprobs_num": 2}}}
    with Engine(models["llama"], "off", overlap=overlap) as engine:
        right = last_token_damaged(engine, False, **extras)
        assert last_token_damaged(engine, **extras).logprobs != pytest.approx(right.logprobs, abs=1e-3)
    with Engine(models["llama"], "heal", scrub=False, overlap=overlap) as engine:
        answer = last_token_damaged(engine, **extras)
        assert (answer, answer.logprobs) == (right, pytest.approx(right.logprobs, abs=1e-3))
        assert engine.stats().requests_healed == 1


@overlaps
def test_the_logprobs_of_a_prompt_come_once_and_right_after_a_damaged_hit(models, overlap):
    extras = {"hit": {"return_logprob": True, "logprob_start_len": 2 * PAGE}}

    def run(engine, damage):
        engine.flush()
        engine.generate({"first": LONGER}, 2)
        if damage:
            engine.overwrite(engine.page("first", 0))
        return engine.generate({"hit": LONGER}, 3, extras=extras)["hit"].prompt_logprobs[1:]

    with Engine(models["llama"], "off", overlap=overlap) as engine:
        right = pytest.approx(run(engine, False), abs=1e-3)
        assert run(engine, True) != right
    with Engine(models["llama"], "heal", overlap=overlap) as engine:
        assert run(engine, True) == right


@overlaps
@pytest.mark.skipif(not any(importlib.metadata.distributions(name="xgrammar")), reason="needs xgrammar")
@pytest.mark.parametrize("when", ["midway", "at the last token"])
def test_tokens_are_taken_back_from_a_grammar(models, overlap, when):
    grammar = {"regex": "(<1[0-9]+><2[0-9]+>)+"}

    def serve(engine, damage):
        if when == "midway":
            return damaged_midway(engine, engine.overwrite if damage else int, 3, **grammar)["a"]
        return last_token_damaged(engine, damage, **grammar)

    options = {"overlap": overlap, "skip_tokenizer_init": False, "grammar_backend": "xgrammar"}
    with Engine(models["llama"], "off", **options) as engine:
        right = serve(engine, False)
        assert serve(engine, True) != right
    with Engine(models["llama"], "heal", scrub=when == "midway", **options) as engine:
        assert serve(engine, True) == right
        assert engine.stats().requests_healed == 1


@overlaps
def test_a_beam_is_guarded_and_fails_since_it_cannot_be_queued_again(models, overlap):
    def serve(engine, damage):
        fault = once(
            engine, "a", len(PAIR["a"]) + 2, lambda: damage and engine.overwrite(engine.page("a", 0))
        )
        return engine.generate({"a": PAIR["a"]}, NEW, each_turn=fault, beam_width=3)["a"]

    options = {"overlap": overlap, "page_size": 1}
    with Engine(models["llama"], "off", **options) as engine:
        right = serve(engine, False).beams
        assert serve(engine, True).beams != right
    with Engine(models["llama"], "heal", **options) as engine:
        assert serve(engine, False).beams == right
        assert engine.stats().violations_found == 0
        assert serve(engine, True).failed
        assert serve(engine, False).beams == right


@overlaps
def test_the_slots_that_beams_have_generated_get_a_last_audit(models, overlap):
    def serve(engine):
        def spoil():
            group = engine.request("a").beam_group
            synchronize()
            slot = int(engine.scheduler.req_to_token_pool.req_to_token[group.all_rows[-1], len(PAIR["a"])])
            engine.spoil_slot(slot)

        fault = once(engine, "a", len(PAIR["a"]) + 2, spoil)
        return engine.generate({"a": PAIR["a"]}, 4, each_turn=fault, beam_width=3)["a"]

    options = {"overlap": overlap, "page_size": 1}
    with Engine(models["llama"], "off", **options) as engine:
        assert engine.generate({"a": PAIR["a"]}, 4, beam_width=3)["a"].beams != serve(engine).beams
    with Engine(models["llama"], "heal", scrub=False, **options) as engine:
        assert serve(engine).failed


def test_a_request_with_an_image_is_healed_unless_it_has_let_go_of_it(models):
    from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalProcessorOutput

    start, end = IMAGE_TOKEN - 2, IMAGE_TOKEN - 1
    tokens = [*prompt(5, 0), start, *[IMAGE_TOKEN] * 4, end, *prompt(2 * PAGE, 1)]

    def serve(engine, damage=None, count=NEW):
        seen = torch.randn(4, 128, generator=torch.Generator().manual_seed(0))
        image = MultimodalDataItem(modality=Modality.IMAGE, offsets=[(6, 9)], precomputed_embeddings=seen)
        media = MultimodalProcessorOutput(
            mm_items=[image], im_start_id=start, im_end_id=end, im_token_id=IMAGE_TOKEN
        )
        fault = once(engine, "a", len(tokens), lambda: damage and damage(engine.page("a", 0)))
        extras = {"a": {"mm_inputs": media, "return_logprob": True, "stream": False}}
        answer = engine.generate({"a": tokens}, count, each_turn=fault, extras=extras)["a"]
        engine.flush()
        return answer

    options = {"enable_multimodal": True, "disable_hybrid_swa_memory": True, "attention_backend": "triton"}
    with Engine(models["gemma vision"], "off", **options) as engine:
        right = serve(engine)
        logprobs = pytest.approx(right.logprobs, abs=1e-4)
        assert serve(engine, engine.overwrite).logprobs != logprobs
    with Engine(models["gemma vision"], "heal", **options) as engine:
        answer = serve(engine)
        assert (answer.logprobs, answer.image_tokens, engine.stats().violations_found) == (logprobs, 4, 0)
        assert serve(engine, engine.overwrite).logprobs == logprobs
    with Engine(models["gemma vision"], "heal", scrub=False, **options) as engine:
        assert serve(engine, engine.spoil_row, 2).failed


@overlaps
def test_a_request_that_swaps_its_pages_for_the_trees_bad_ones(models, overlap):
    """A hit leaves the prompt's last page to be computed, and the tree then gives its own copy in exchange."""
    tokens = prompt(2 * PAGE, 4)

    def run(engine, damage):
        engine.generate({"first": tokens}, 2)
        if damage:
            engine.overwrite(engine.page("first", PAGE))
        return engine.generate({"again": tokens}, NEW)["again"]

    with Engine(models["llama"], "off", overlap=overlap) as engine:
        right = run(engine, False)
        assert right.cached == PAGE
        assert run(engine, True) != right
    with Engine(models["llama"], "heal", scrub=False, overlap=overlap) as engine:
        assert run(engine, True) == right
        assert engine.stats().requests_healed == 1


@pytest.mark.parametrize("delay", range(4))
def test_an_abort_reaches_a_request_at_each_turn_of_its_healing(models, delay):
    with Engine(models["llama"], "heal") as engine:
        answer = engine.submit("a", PAIR["a"], 100, ignore_eos=True)
        while len(answer.tokens) < 2:
            engine.step()
        engine.overwrite(engine.page("a", 0))
        for _ in range(delay):
            engine.step()
        engine.abort("a")
        for _ in range(6):
            engine.step()
        assert (answer.ended, answer.failed) == (True, False)
        assert engine.events("damage")
        assert engine.scheduler.is_fully_idle()
