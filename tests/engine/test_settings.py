import os

import pytest

from kvcanary.engine._settings import Settings, read_settings


@pytest.mark.parametrize(
    "environment", [{}, {"KVCANARY": ""}, {"KVCANARY": " OFF ", "KVCANARY_SCRUB_PERIOD": "x"}]
)
def test_off(environment):
    assert read_settings(environment) is None


def test_all_three_variables():
    assert read_settings({"KVCANARY": " Heal"}) == Settings("heal", "auto", None)
    environment = {"KVCANARY": "log", "KVCANARY_SCRUB_PERIOD": "7", "KVCANARY_LOG": "events"}
    assert read_settings(environment) == Settings("log", 7, os.path.abspath("events"))


@pytest.mark.parametrize("mode", ["1", "on", "heal,log"])
def test_an_unknown_mode_lists_the_known_ones(mode):
    with pytest.raises(ValueError, match=f"KVCANARY: expected heal, fail, log, raise or off, got '{mode}'"):
        read_settings({"KVCANARY": mode})


@pytest.mark.parametrize(
    "period", ["0", "-1", "1.5", "auto", str(2**31), "9" * 5000], ids=lambda text: text[:10]
)
def test_a_bad_period(period):
    with pytest.raises(ValueError, match="KVCANARY_SCRUB_PERIOD: expected 1 to"):
        read_settings({"KVCANARY": "heal", "KVCANARY_SCRUB_PERIOD": period})
