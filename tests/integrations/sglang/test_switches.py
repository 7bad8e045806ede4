"""What needs no SGLang. tests/engines has the rest."""

import sys
import types
from importlib.metadata import entry_points

import pytest

from kvcanary.integrations.sglang._canary._settings import Settings


@pytest.fixture
def register(monkeypatch):
    """The entry point, beside an SGLang that has nothing to hook."""
    for name in [
        name for name in sys.modules if name.startswith(("sglang.", "kvcanary.integrations.sglang._canary._install"))
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "sglang", types.SimpleNamespace(__version__="9.8.7"))
    monkeypatch.delenv("KVCANARY_SGLANG", raising=False)
    (entry,) = entry_points(group="sglang.srt.plugins", name="kvcanary")
    return entry.load()


@pytest.mark.parametrize("value", [None, "", "0"])
def test_it_is_inert_unless_switched_on(register, monkeypatch, value):
    if value is not None:
        monkeypatch.setenv("KVCANARY_SGLANG", value)
    monkeypatch.setenv("KVCANARY_SGLANG_SOURCES", "not even read")
    before = set(sys.modules)
    register()
    assert set(sys.modules) == before


def test_an_sglang_that_it_cannot_hook_is_stopped_and_named(register, monkeypatch):
    monkeypatch.setenv("KVCANARY_SGLANG", "1")
    with pytest.raises(SystemExit, match=r"stopped SGLang 9\.8\.7 while registering its hooks"):
        register()


@pytest.mark.parametrize(
    ("suffix", "value"),
    [
        ("", "true"),
        ("_SOURCES", "layer0\x1b"),
        *[("_SCRUB_PERIOD", text) for text in ("0", "-1", "1.5", str(2**31))],
    ],
)
def test_a_value_that_is_not_understood_stops_it(register, monkeypatch, suffix, value):
    monkeypatch.setenv("KVCANARY_SGLANG", "1")
    monkeypatch.setenv(f"KVCANARY_SGLANG{suffix}", value)
    with pytest.raises(SystemExit, match=f"KVCANARY_SGLANG{suffix}: expected") as stop:
        register()
    assert repr(value) in str(stop.value)


def test_settings():
    assert Settings.read({}) == Settings(stock_sources=False, scrub_period=128)
    given = {"KVCANARY_SGLANG_SOURCES": "stock", "KVCANARY_SGLANG_SCRUB_PERIOD": "1"}
    assert Settings.read(given) == Settings(stock_sources=True, scrub_period=1)


@pytest.mark.parametrize("value", ["", "off"])
def test_the_other_switch_is_inert_too(register, monkeypatch, value):
    monkeypatch.setenv("KVCANARY", value)
    before = set(sys.modules)
    register()
    assert set(sys.modules) == before


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"KVCANARY": "on"}, "expected heal, fail, log, raise or off, got 'on'.*Unset KVCANARY to"),
        ({"KVCANARY": "heal"}, r"stopped SGLang 9\.8\.7 while registering its hooks.*Unset KVCANARY to"),
        ({"KVCANARY": "heal", "KVCANARY_SGLANG": "1"}, "both set. Drop KVCANARY_SGLANG"),
    ],
)
def test_a_server_that_it_cannot_heal_is_stopped(register, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=message):
        register()
