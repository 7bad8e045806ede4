import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcanary.consistency import LooseRule, MambaRule, RadixRule, Reuse


@pytest.mark.parametrize(
    ("rule", "reuse", "expected"),
    [
        (RadixRule(), Reuse(sent=40, history=17), (17, 17)),
        (RadixRule(16), Reuse(sent=40, history=31), (16, 16)),
        (RadixRule(16), Reuse(sent=40, history=32), (32, 32)),
        (RadixRule(16), Reuse(sent=40, history=33), (32, 32)),
        (RadixRule(16), Reuse(sent=32, history=32), (16, 32)),
        (RadixRule(), Reuse(sent=40, history=17, output=16), (32, 33)),
        (RadixRule(1, last_token_cached=False), Reuse(sent=40, history=17, output=16), (32, 32)),
        (RadixRule(1, last_token_cached=True), Reuse(sent=40, history=17, output=16), (33, 33)),
        (RadixRule(16), Reuse(sent=40, history=16, output=16), (16, 32)),
        (RadixRule(4), Reuse(sent=40), (0, 0)),
        (RadixRule(4), Reuse(sent=40, history=8, shared=19), (8, 16)),
        (MambaRule(), Reuse(sent=300, history=200), (128, 192)),
        (MambaRule(), Reuse(sent=300, history=128), (64, 128)),
        (MambaRule(), Reuse(sent=300, history=63), (0, 0)),
        (MambaRule(chunk_size=32), Reuse(sent=300, history=200), (160, 192)),
        (MambaRule(), Reuse(sent=140, history=100, output=28), (112, 140)),
        (MambaRule(), Reuse(sent=140, history=100, output=29), (128, 140)),
        (MambaRule(track_interval=256), Reuse(sent=140, history=100, output=29), (0, 140)),
        (LooseRule(), Reuse(sent=40, history=17, output=16), (0, 40)),
    ],
)
def test_expected_counts(rule, reuse, expected):
    assert rule(reuse) == expected


@given(st.lists(st.integers(0, 300), min_size=4, max_size=4), st.integers(1, 64))
def test_every_rule_leaves_room_for_some_count(lengths, unit):
    history, output, suffix, shared = lengths
    sent = max(history + output + suffix, 1)
    reuse = Reuse(sent=sent, history=history, output=output, shared=min(shared, sent))
    for rule in (RadixRule(unit), RadixRule(unit, True), RadixRule(unit, False), MambaRule(unit, unit)):
        least, most = rule(reuse)
        assert 0 <= least <= most <= sent
        assert least < sent


def test_a_size_of_zero_is_refused():
    with pytest.raises(ValueError, match="page_size: expected an integer of at least 1, got 0"):
        RadixRule(0)
