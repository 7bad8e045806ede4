import contextlib
from unittest import mock

import pytest
import torch

from integrations.transformers.emulation import emulate_streams, stop_quickly
from integrations.transformers.stepped import Engine, llama
from integrations.transformers.two_ranks import second_rank
from kvcanary import CorruptionError
from promises import LONGER, NEW, PAIR, SHARED, Promises, damaged_hit, damaged_midway, right_answers


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    """Returns a function, so that the second process starts only for the tests that need it."""
    with contextlib.ExitStack() as stack:
        started = []

        def get():
            if not started:
                started.append(stack.enter_context(second_rank(tmp_path_factory.mktemp("ranks"))))
            return started[0]

        yield get


class TestTransformers(Promises):
    @pytest.fixture(scope="class", params=[False, True], ids=["sync", "async"])
    @classmethod
    def start(cls, request, device, peer):
        def start(mode, *, scrub=True, ranks=1, use_async_batching=request.param):
            options = {"scrub": scrub, "use_async_batching": use_async_batching}
            if ranks == 1:
                return Engine(llama(device), mode, **options)
            if torch.cuda.is_available():
                pytest.skip("transformers would give each rank a GPU of its own")
            return peer().start(mode, **options)

        with pytest.MonkeyPatch.context() as patch:
            stop_quickly(patch)
            if device.type == "cpu":
                emulate_streams(patch)
            yield start

    @pytest.fixture(scope="class")
    @classmethod
    def right(cls, start):
        """Unguarded async batching has a race of its own on a busy GPU."""
        return right_answers(start("off", use_async_batching=False))

    def test_6_no_token_waits_when_all_requests_reach_their_limit(self, start):
        def turns(mode):
            with start(mode) as engine:
                return [answer.turns for answer in engine.generate(PAIR, NEW).values()]

        assert turns("heal") == turns("off")

    def test_5_both_ranks_heal_a_running_request(self, start, right):
        def run(engine):
            return damaged_midway(engine, lambda page: engine.overwrite(page, rank=1), 3)

        with start("off", ranks=2) as engine:
            assert run(engine)["a"].tokens != right["a"].tokens
        with start("heal", ranks=2) as engine:
            assert run(engine) == {name: right[name] for name in PAIR}
        assert engine.peer_result.requests_healed == engine.stats().requests_healed == 1

    def test_5_raise_stops_the_rank_that_found_nothing_too(self, start):
        with pytest.raises(CorruptionError), start("raise", ranks=2) as engine:
            answers = damaged_hit(engine, lambda page: engine.overwrite(page, rank=1))
        assert (answers["hit"].failed, answers["hit"].tokens) == (True, [])
        assert "CorruptionError" in engine.peer_result

    def test_5_and_7_ranks_still_meet_if_one_has_a_fault_as_the_other_has_a_finding(self, start):
        with start("heal", ranks=2) as engine:
            engine.generate({"first": [*SHARED, 7]}, 2)
            engine.overwrite(engine.page("first", 0), rank=1)
            judge = "kvcanary.integrations.transformers._judge.Judge"
            with mock.patch(f"{judge}.admit", side_effect=ZeroDivisionError("ours")):
                assert len(engine.generate({"hit": LONGER}, NEW)["hit"].tokens) == NEW
        assert engine.peer_result.faults == engine.stats().faults == 1

    @pytest.mark.parametrize("mode", ["heal", "raise"])
    def test_5_and_7_a_fault_of_our_own_on_one_rank_reaches_both(self, start, right, peer, mode):
        stops = pytest.raises(RuntimeError, match="ZeroDivisionError")
        with stops if mode == "raise" else contextlib.nullcontext(), start(mode, ranks=2) as engine:
            peer().tell("break_guard")
            peer().hear()
            answers = engine.generate(PAIR, NEW)
        if mode == "raise":
            assert [answer.failed for answer in answers.values()] == [True, True]
            assert "ZeroDivisionError" in engine.peer_result
        else:
            assert answers == {name: right[name] for name in PAIR}
            assert engine.peer_result.faults == engine.stats().faults == 1
