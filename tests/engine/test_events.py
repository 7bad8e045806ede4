import json
import logging
import socket

import pytest

from engine.findings import bad_bytes
from kvcanary.engine._events import Events
from kvcanary.engine._groups import Block
from kvcanary.guard._results import Damage


@pytest.fixture
def log(tmp_path, caplog):
    caplog.set_level(logging.INFO, "kvcanary")
    return tmp_path / "events"


def lines(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_the_start_up_line(log, caplog):
    events = Events("toy", str(log), version="1.2", model="tiny")
    events.started("heal", [7, 0, 1, 2], ["the drafter"], 3 * 2**19, 2)
    assert caplog.messages == [
        "guarding toy in mode heal: the KV cache of layers 0-2, 7, with 1.5 MiB on each of 2 ranks. "
        "Not guarded: the drafter"
    ]
    (line,) = lines(log)
    assert line.pop("time") > 0
    assert len(line.pop("run")) == 8
    assert line == {
        **{"host": socket.gethostname(), "engine_version": "1.2", "model": "tiny"},
        **{"format_version": 2, "event": "started", "engine": "toy", "mode": "heal", "layers": [0, 1, 2, 7]},
        **{"unguarded": ["the drafter"], "bytes": 3 * 2**19, "ranks": 2},
    }


def test_damage_is_told_by_page_and_rank(log):
    found = [
        bad_bytes(),
        bad_bytes(slot=13, layer=0, last_good_step=2),
        bad_bytes(rank=1),
        bad_bytes(page=4, slot=16),
    ]
    Events("toy", str(log)).damage(found, {})
    keys = ("rank", "page", "slots", "layers", "last_good_step")
    assert [[line[key] for key in keys] for line in lines(log)] == [
        [0, 3, [12, 13], [0, 1], 2],
        [1, 3, [12], [1], 4],
        [0, 4, [16], [1], 4],
    ]


def test_the_same_damage_is_news_only_if_the_slot_was_intact_in_between(log):
    events = Events("toy", str(log))
    for step, last_good_step in ((5, 4), (6, 4), (7, 4), (9, 8), (10, 8)):
        events.damage([bad_bytes(step=step, last_good_step=last_good_step)], {})
    assert [line["step"] for line in lines(log)] == [5, 9]


def test_a_request_id_stays_text(log, caplog):
    name, events = 'x\n\x1b[2J%s"', Events("toy", str(log))
    events.damage([bad_bytes(name)], {})
    events.healed(name, Damage(0, 4))
    events.failed(name, Damage(0, 4), "why")
    assert [line["request_id"] for line in lines(log)] == [name] * 3
    assert [repr(name) in message and message.isprintable() for message in caplog.messages] == [True] * 3


def test_a_rank_that_does_not_speak(log, caplog):
    events = Events("toy", str(log), speaks=False)
    events.started("heal", [0], [], 0, 2)
    events.damage([bad_bytes()], {})
    events.healed("a", Damage(0, 4))
    events.worn_out(Block(0, 3), retired=False)
    events.switched_off("why")
    assert (caplog.messages, log.exists()) == ([], False)


def test_a_log_that_cannot_be_written(log, caplog):
    with pytest.raises(OSError, match="KVCANARY_LOG: cannot append to"):
        Events("toy", str(log / "below"))
    events = Events("toy", str(log))
    log.unlink()
    log.mkdir()
    events.healed("a", Damage(0, 4))
    assert "a line was lost" in caplog.text
