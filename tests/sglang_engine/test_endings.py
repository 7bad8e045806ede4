"""However a request ends or gives its slots up, what it has read is audited first."""

import pytest

from promises import LONGER, NEW, PAGE, PAIR, Answer, damaged_midway, once, prompt
from sglang_engine.harness import Engine
from tiny_models import word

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
def test_a_request_that_swaps_its_pages_for_the_trees_bad_ones(models, overlap):
    """A hit leaves the prompt's last page to be computed, and the tree then gives its own copy in exchange."""
    tokens = prompt(2 * PAGE, 4)

    def run(engine, damage):
        engine.generate({"first": tokens}, 2)
        if damage:
            engine.spoil_row(engine.page("first", PAGE))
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
