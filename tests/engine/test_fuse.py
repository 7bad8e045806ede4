import pytest

from engine.findings import bad_bytes
from kvcanary.engine._fuse import Fuse
from kvcanary.engine._hooks import Hooks
from kvcanary.engine._results import Findings, HandlerError


@pytest.mark.parametrize("mode", ["heal", "fail", "log"])
def test_after_a_fault_nothing_runs(mode, caplog):
    fuse = Fuse(mode)
    assert fuse.run(divmod, 7, 2) == (3, 1)
    assert fuse.run(divmod, 7, 0) is None
    assert fuse.run(divmod, 7, 2) is None
    assert "ZeroDivisionError" in fuse.fault
    assert "a fault in kvcanary itself" in caplog.text


def test_under_raise_a_fault_gets_out():
    with pytest.raises(ZeroDivisionError):
        Fuse("raise").run(divmod, 7, 0)


def test_a_users_handler_is_no_fault_of_ours():
    fuse, findings = Fuse("log"), Findings(lambda _: 1 / 0)
    with pytest.raises(HandlerError) as raised:
        fuse.run(findings.report, [bad_bytes()[2]], last=False)
    assert (type(raised.value.__cause__), fuse.fault) == (ZeroDivisionError, None)


def test_hooks_come_off_the_objects_that_are_left():
    class Engine:
        def step(self):
            return 1

    hooks, kept, dropped = Hooks(), Engine(), Engine()
    for engine in (kept, dropped):
        hooks.wrap(engine, "step", lambda original: original() + 1)
    assert (kept.step(), Engine().step()) == (2, 1)
    del engine, dropped
    hooks.remove()
    assert kept.step() == 1
