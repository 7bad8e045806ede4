"""What KVCANARY promises on every engine. An adapter's tests subclass Promises and give it one fixture.

`start(mode, scrub=True, ranks=1)` returns an engine with a fresh cache, of 32-token pages, as a context manager:

generate(prompts, new_tokens, stop_token=None, each_turn=None)
                        greedy Answers by name; `each_turn()` is called between the engine's steps
computed(name)          how many of a running request's positions have been handed to the model, else 0
page(name, position)    where the latest request of that name has, or had, the position
overwrite(page, rank=0) noise in every layer. Returns a function that undoes it
spoil_row(page)         huge values in one layer of the page's last slot
abort(name)
break_guard()           a context in which a hook of ours raises
stats(), events(kind)   the EngineStats, and the lines of KVCANARY_LOG
can_retire              whether the engine lets a page be taken out of use
merges                  optional: how often a request went on with a page swapped for an equal one from the cache
"""

import logging
import random
from dataclasses import dataclass, field

import pytest

from kvcanary import CorruptionError

PAGE = 32


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    failed: bool = field(default=False)
    turns: list = field(default_factory=list, compare=False)
    """For each token, the engine's step after which it left."""
    cached: int = field(default=0, compare=False)
    text: str = field(default="", compare=False)


def prompt(length, seed):
    return random.Random(seed).choices(range(3, 200), k=length)


def once(engine, name, computed, fault):
    """An `each_turn` that calls `fault` when the model has been given so many of a request's positions."""
    pending = [fault]

    def each_turn():
        if pending and engine.computed(name) >= computed:
            pending.pop()()

    return each_turn


class Targets:
    """Keeps a soak's faults apart. A page that is damaged again no longer shows when it was first damaged."""

    def __init__(self):
        self._witnesses = {}

    def take(self, page, running):
        """False until the requests that ran at the page's last fault have ended."""
        if not self._witnesses.get(page, set()).isdisjoint(running):
            return False
        self._witnesses[page] = set(running)
        return True


SHARED = prompt(2 * PAGE, 0)
LONGER = SHARED + prompt(2 * PAGE + 3, 1)
PAIR = {"a": prompt(3 * PAGE - 4, 2), "b": prompt(PAGE + 5, 3)}
NEW = 8


def damaged_hit(engine, damage):
    engine.generate({"first": [*SHARED, 7]}, 2)
    damage(engine.page("first", 0))
    return engine.generate({"hit": LONGER, "other": PAIR["b"]}, NEW)


def damaged_midway(engine, damage, tokens_before, **options):
    """Request a is damaged once the steps for so many of its tokens have been launched."""
    fault = once(engine, "a", len(PAIR["a"]) + tokens_before - 1, lambda: damage(engine.page("a", 0)))
    return engine.generate(PAIR, NEW, each_turn=fault, **options)


def right_answers(unguarded):
    with unguarded as engine:
        return engine.generate({"hit": LONGER, "other": PAIR["b"]}, NEW) | engine.generate(PAIR, NEW)


class Promises:
    @pytest.fixture(scope="class")
    @classmethod
    def right(cls, start):
        return right_answers(start("off"))

    @pytest.mark.parametrize("damage", ["overwrite", "spoil_row"])
    def test_1_a_cache_hit_is_audited_and_healed(self, start, right, damage):
        with start("off") as engine:
            assert damaged_hit(engine, getattr(engine, damage))["hit"].tokens != right["hit"].tokens
        with start("heal", scrub=False) as engine:
            answers = damaged_hit(engine, getattr(engine, damage))
            assert answers == {name: right[name] for name in ("hit", "other")}
            assert (engine.stats().requests_healed, engine.stats().requests_failed) == (1, 0)
            (event,) = engine.events("damage")
            assert (event["reasons"], event["position"]) == (
                ["bytes"],
                0 if damage == "overwrite" else PAGE - 1,
            )
            assert len(event["layers"]) == (
                len(engine.events("started")[0]["layers"]) if damage == "overwrite" else 1
            )
            assert [healed["request_id"] for healed in engine.events("healed")] == [event["request_id"]]

    @pytest.mark.parametrize("ending", ["length", "stop token"])
    def test_1_and_2_damage_that_only_the_last_audit_finds_fails_that_request_alone(
        self, start, right, ending
    ):
        with start("off") as engine:
            wrong = damaged_midway(engine, engine.spoil_row, 2)["a"].tokens
        assert wrong[:2] == right["a"].tokens[:2]
        assert wrong[:5] != right["a"].tokens[:5]
        stop_token = None
        if ending == "stop token":
            stop_token = next(
                t for i, t in enumerate(wrong) if i >= 4 and t not in wrong[:i] + right["b"].tokens
            )
        with start("heal", scrub=False) as engine:
            answers = damaged_midway(engine, engine.spoil_row, 2, stop_token=stop_token)
            assert answers["a"].failed
            assert answers["b"] == right["b"]
            assert (engine.stats().requests_healed, engine.stats().requests_failed) == (0, 1)
            assert engine.generate(PAIR, NEW) == {name: right[name] for name in PAIR}

    def test_2_a_page_that_is_overwritten_midway_is_healed(self, start, right):
        with start("off") as engine:
            assert damaged_midway(engine, engine.overwrite, 3)["a"].tokens != right["a"].tokens
        with start("heal") as engine:
            assert damaged_midway(engine, engine.overwrite, 3) == {name: right[name] for name in PAIR}
            assert (engine.stats().requests_healed, engine.stats().requests_failed) == (1, 0)

    @pytest.mark.parametrize(("spoilt", "overwritten"), [(0, PAGE), (PAGE, 0)])
    def test_2_healing_one_fault_does_not_hide_an_earlier_one(self, start, right, spoilt, overwritten):
        """The scrub has not reached a spoilt row when a neighbouring page is overwritten."""

        def run(engine):
            length = len(PAIR["a"])
            row = once(engine, "a", length + 1, lambda: engine.spoil_row(engine.page("a", spoilt)))
            page = once(engine, "a", length + 5, lambda: engine.overwrite(engine.page("a", overwritten)))
            return engine.generate(PAIR, NEW, each_turn=lambda: (row(), page()))

        with start("off") as engine:
            assert run(engine)["a"].tokens[:5] != right["a"].tokens[:5]
        with start("heal") as engine:
            answers = run(engine)
            assert answers["a"].failed
            assert answers["b"] == right["b"]
            assert (engine.stats().requests_healed, engine.stats().requests_failed) == (0, 1)
            assert spoilt + PAGE - 1 in [event["position"] for event in engine.events("damage")]
            assert engine.generate(PAIR, NEW) == {name: right[name] for name in PAIR}

    def test_2_a_last_token_is_taken_back_and_computed_again(self, start, right):
        def run(engine):
            fault = once(engine, "a", len(PAIR["a"]), lambda: engine.spoil_row(engine.page("a", 0)))
            return engine.generate({"a": PAIR["a"]}, 2, each_turn=fault)["a"]

        with start("off") as engine:
            assert run(engine).tokens != right["a"].tokens[:2]
        with start("heal", scrub=False) as engine:
            assert run(engine) == Answer(right["a"].tokens[:2])
            assert engine.stats().requests_healed == 1

    def test_3_pages_that_were_computed_from_a_bad_hit_are_evicted_with_it(self, start, right):
        def run(engine, evict):
            engine.generate({"first": [*SHARED, 7]}, 2)
            evict(engine.page("first", 0), lambda: engine.generate({"hit": LONGER}, 2))
            # The first pages are good again, so only those after them can do harm.
            engine.generate({"first": [*SHARED, 7]}, 2)
            return engine.generate({"hit": LONGER}, NEW)["hit"]

        def mend_that_page_alone(page, serve):
            undo = engine.overwrite(page)
            serve()
            undo()

        with start("off") as engine:
            assert run(engine, mend_that_page_alone).tokens != right["hit"].tokens
        with start("fail") as engine:
            answer = run(engine, lambda page, serve: (engine.overwrite(page), serve()))
            assert (answer, answer.cached) == (right["hit"], len(SHARED))
            assert engine.stats().requests_failed == 1

    def test_3_so_are_those_that_an_aborted_request_leaves(self, start):
        def pages_left(engine):
            fault = once(engine, "a", len(PAIR["a"]), lambda: engine.spoil_row(engine.page("a", 0)))
            abort = once(engine, "a", 3 * PAGE + 3, lambda: engine.abort("a"))
            lost = engine.generate({"a": PAIR["a"]}, 64, each_turn=lambda: (fault(), abort()))["a"]
            engine.generate({"b": PAIR["b"]}, 1)
            return (
                engine.generate({"again": (PAIR["a"] + lost.tokens)[: 3 * PAGE + 1]}, 1)["again"].cached
                // PAGE
            )

        with start("off") as engine:
            assert pages_left(engine) == 3
        with start("heal", scrub=False) as engine:
            assert pages_left(engine) == 0
            assert len(engine.events("damage")) == 1
            assert (engine.stats().requests_healed, engine.stats().requests_failed) == (0, 0)

    def test_4_a_request_that_is_hit_three_times_fails(self, start, right):
        with start("heal") as engine:

            def each_turn():
                if engine.computed("a"):
                    engine.overwrite(engine.page("a", 0))

            answers = engine.generate(PAIR, NEW, each_turn=each_turn)
            assert answers["a"].failed
            assert answers["a"].tokens == right["a"].tokens[: len(answers["a"].tokens)]
            assert answers["b"] == right["b"]
            assert (engine.stats().requests_healed, engine.stats().requests_failed) == (2, 1)

    def test_4_a_page_that_goes_bad_three_times_is_reported_as_hardware(self, start, caplog):
        with start("heal") as engine:
            # Some engines never take back the first pages that they cached, so the cache is filled beforehand.
            for seed in range(6):
                engine.generate({"first": prompt(4 * PAGE, 50 + seed)}, 2)
            bad, uses = engine.page("first", 0), []

            def serve(name, seed):
                def fault():
                    if bad in [engine.page(name, position) for position in range(0, 4 * PAGE, PAGE)]:
                        uses.append(name)
                        engine.overwrite(bad)

                each_turn = once(engine, name, 4 * PAGE, fault)
                assert not engine.generate({name: prompt(4 * PAGE, seed)}, 3, each_turn=each_turn)[
                    name
                ].failed

            for seed in range(100, 400):
                serve(f"r{seed}", seed)
                if len(uses) == 3:
                    break
                assert engine.events("worn_out") == []
            assert [(event["page"], event["retired"]) for event in engine.events("worn_out")] == [
                (bad, engine.can_retire)
            ]
            assert "likely a fault of the hardware" in caplog.text
            for more in range(400, 400 + (seed - 99) * engine.can_retire):
                serve(f"r{more}", more)
            assert len(uses) == 3

    def test_5_all_ranks_act_on_what_one_has_found(self, start, right):
        with start("off", ranks=2) as engine:
            assert (
                damaged_hit(engine, lambda page: engine.overwrite(page, rank=1))["hit"].tokens
                != right["hit"].tokens
            )
        with start("heal", ranks=2) as engine:
            answers = damaged_hit(engine, lambda page: engine.overwrite(page, rank=1))
            assert answers == {name: right[name] for name in ("hit", "other")}
            assert [event["rank"] for event in engine.events("damage")] == [1]
            assert engine.stats().requests_healed == 1

    def test_6_only_a_last_token_waits_and_only_one_step(self, start, right):
        stop_token = next(
            t for t in right["a"].tokens[3:] if t not in right["a"].tokens[:3] + right["b"].tokens
        )
        with start("off") as engine:
            plain = engine.generate(PAIR, NEW, stop_token=stop_token)
        with start("heal") as engine:
            guarded = engine.generate(PAIR, NEW, stop_token=stop_token)
        assert guarded == plain
        assert len(plain["a"].tokens) < len(plain["b"].tokens)
        for name in PAIR:
            assert guarded[name].turns[:-1] == plain[name].turns[:-1]
            assert guarded[name].turns[-1] - plain[name].turns[-1] in (0, 1)

    def test_7_healthy_traffic_is_checked_and_silent(self, start, right, caplog):
        caplog.set_level(logging.INFO, "kvcanary")
        with start("heal") as engine:
            for _ in range(2):
                assert engine.generate({"hit": LONGER, **PAIR}, NEW) == {
                    name: right[name] for name in ("hit", *PAIR)
                }
            stats = engine.stats()
            (line,) = [record.getMessage() for record in caplog.records if record.name == "kvcanary"]
        assert "the KV cache of layers 0-" in line
        assert "MiB" in line
        assert "Not guarded" in line
        assert stats.slots_checked > stats.slots_recorded > 0
        assert stats.bytes_checked > 0
        assert (stats.violations_found, stats.slots_without_history) == (0, 0)
        assert stats.hits_audited == 3 + getattr(engine, "merges", 0)
        assert stats.exits_audited >= 6

    def test_7_a_fault_of_our_own_switches_the_guard_off(self, start, right, caplog):
        with start("heal") as engine:
            with engine.break_guard():
                assert engine.generate(PAIR, NEW) == {name: right[name] for name in PAIR}
            assert engine.generate({"hit": LONGER}, NEW)["hit"] == right["hit"]
            assert engine.stats().faults == 1
            assert "ZeroDivisionError" in engine.events("switched_off")[0]["cause"]
        assert "UNGUARDED" in caplog.text

    def test_7_under_raise_it_stops_the_server(self, start):
        with pytest.raises(ZeroDivisionError), start("raise") as engine, engine.break_guard():
            engine.generate(PAIR, NEW)

    def test_the_mode_log_only_reports(self, start):
        with start("off") as engine:
            wrong = damaged_hit(engine, engine.overwrite)
        with start("log") as engine:
            assert damaged_hit(engine, engine.overwrite) == wrong
            assert len(engine.events("damage")) == 1
            assert (engine.stats().requests_healed, engine.stats().requests_failed) == (0, 0)

    def test_the_mode_fail_ends_the_request_before_a_wrong_token_leaves(self, start, right):
        with start("fail") as engine:
            assert damaged_hit(engine, engine.overwrite) == {
                "hit": Answer(failed=True),
                "other": right["other"],
            }
            assert engine.generate({"hit": LONGER}, NEW)["hit"] == right["hit"]

    def test_the_mode_raise_stops_the_server(self, start):
        with pytest.raises(CorruptionError, match="bytes"), start("raise") as engine:
            damaged_hit(engine, engine.overwrite)
