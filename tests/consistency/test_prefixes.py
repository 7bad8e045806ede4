"""The prefix that a conversation shares with the others."""

from hypothesis import given
from hypothesis import strategies as st

from consistency.toy_engine import ToyEngine
from kvcanary.consistency import Sample, Scenario, _prefixes
from kvcanary.consistency._prefixes import Prefixes

sequences = st.lists(st.integers(0, 2), min_size=1, max_size=5).map(tuple)


@given(st.lists(st.tuples(sequences, sequences), min_size=1, max_size=8))
def test_it_is_the_longest_with_any_other(growing):
    known = Prefixes([])
    for start, _ in growing:
        known.replace((), start)
    for start, more in growing:
        known.replace(start, start + more)
    grown = [start + more for start, more in growing]
    for index, ids in enumerate(grown):
        others = grown[:index] + grown[index + 1 :]
        shared = [n for n in range(len(ids) + 1) for other in others if other[:n] == ids[:n]]
        assert known.shared_length(ids) == max(shared, default=0)


def test_a_request_is_compared_with_two_others_at_most(check, monkeypatch):
    calls, common_length = [], _prefixes._common_length
    monkeypatch.setattr(_prefixes, "_common_length", lambda *pair: calls.append(pair) or common_length(*pair))
    samples = [Sample([7, 7, 7, 7, 10 + n], 4) for n in range(24)]
    check(ToyEngine(), [Scenario("prefill-hit", samples)], batch_size=1, max_new_tokens=1)
    assert len(samples) <= len(calls) <= 2 * len(samples)
