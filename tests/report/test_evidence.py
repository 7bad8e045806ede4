"""What a damage line says of the bytes, from the real Guard and the real engine layer."""

import socket
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

from kvcanary.engine import _budget, _inspector, _reporter
from kvcanary.engine._groups import LayerGroup
from report.server import SIZE, Server, incidents_in


@pytest.fixture
def log(tmp_path):
    return tmp_path / "events.jsonl"


@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
@pytest.mark.parametrize("tags", [False, True], ids=["digests", "tags"])
def test_the_flipped_bit_is_located_in_every_source(log, device, caplog, tags, transposed):
    server = Server(log, tags=tags, transposed=transposed, channels=13, device=device)  # rows end mid-word
    for number, (layer, half) in enumerate(server.cache):
        request, flipped = server.start(str(number)), [0, 415, 63, 64, 200, 7, 384, 129][number]
        server.flip((layer, half), request.pages[1], 5, flipped)
        row = server.cache[layer, half][request.pages[1], 5].flatten().clone().view(torch.uint8)
        server.judge(server.audit(request), request)
        assert (server.supervisor.findings.violations()[-1].found % 2**16 == 0) == tags
        byte, bit = divmod(flipped, 8)
        place = {"source": f"layers.{layer}.{half}", "slot": request.pages[1] * SIZE + 5}
        assert server.lines()[-1]["bit"] == place | {
            "byte": byte,
            "bit": bit,
            "now": int(row[byte]) >> bit & 1,
        }
        assert f"bit {bit} of byte {byte} has flipped" in caplog.messages[-2]


def test_a_line_names_its_server_and_holds_no_token(log, device):
    server = Server(log, device=device)
    request = server.start("a")
    request.tokens[3] = 987654321
    server.decode(request)
    (line,) = server.lines()
    assert (line["host"], line["engine_version"], line["model"]) == (socket.gethostname(), "1.0", "tiny")
    assert (line["mode"], line["reasons"], line["content"]) == ("heal", ["token"], None)
    assert (line["gpu"] or "")[:4] == ("GPU-" if device.type == "cuda" else "")
    assert "987654321" not in log.read_text()


def test_the_slot_that_has_the_same_bytes_is_named(log, device):
    server = Server(log, transposed=True, device=device)
    other, request = server.start("other"), server.start("a")
    keys = server.cache[2, "k"]
    keys[request.pages[0], 1] = keys[other.pages[2], 6]
    server.decode(request)
    (line,) = server.lines()
    assert (line["content"], line["same_as"]) == ("another_slot", other.pages[2] * SIZE + 6)


@pytest.mark.parametrize("origin", ["copied", "offloaded", "transferred"])
@pytest.mark.parametrize("seen_intact", [False, True])
def test_how_the_page_came(log, device, origin, seen_intact):
    server = Server(log, device=device)
    request = server.start("a")
    server.move(request, origin, server.copy)
    assert not seen_intact or server.decode(request)
    server.scribble(request.pages[1])
    server.decode(request)
    assert [line["origin"] for line in server.lines()] == ["computed" if seen_intact else origin]


def test_nan_that_is_adopted_is_not_blamed_on_the_model(log):
    server = Server(log, "log")
    request = server.start("a")
    server.cache[1, "v"][request.pages[0], 2] = torch.nan
    server.move(request, "transferred", lambda *_: None)
    assert [(line["reasons"], line["origin"]) for line in server.lines()] == [(["non_finite"], "transferred")]
    assert [incident["cause"] for incident in incidents_in(log)] == ["unknown"]


@pytest.mark.parametrize("tags", [False, True], ids=["digests", "tags"])
def test_bytes_that_changed_after_the_check_are_no_evidence(log, tags):
    """The page is zeroed for its next owner before another thread reads the report, in the middle of a step."""
    server = Server(log, "log", tags=tags)
    other, request = server.start("other"), server.start("a")
    server.flip((1, "k"), request.pages[0], 0, 9)
    check = server.audit(request)
    server.copy(0, request.pages[0])

    def read_on_another_thread(*_):
        reader = threading.Thread(target=server.judge, args=(check, request))
        reader.start()
        reader.join()

    with mock.patch.object(server, "_forward", read_on_another_thread):
        server.decode(other)
    assert [line["content"] for line in server.lines()] == ["overwritten"]
    assert [incident["cause"] for incident in incidents_in(log)] == ["unknown"]


def test_an_arrival_after_the_check_is_no_origin(log):
    server = Server(log, "log")
    other, request = server.start("other"), server.start("a")
    server.scribble(request.pages[0], [(1, "k")])
    check = server.audit(request)
    server.rank.copy_blocks(0, other.pages[:1], request.pages[:1])
    server.judge(check, request)
    assert [line["origin"] for line in server.lines()] == [None]


def test_only_findings_are_looked_at_and_of_a_flood_only_a_few_once(log):
    server = Server(log, "log")
    with mock.patch.object(_inspector, "read_content", wraps=_inspector.read_content) as read:
        request = server.start("a", 20 * SIZE, server.allocate(21))
        assert server.decode(request)
        assert not read.called
        server.cache[3, "v"][request.pages[:20]] = 0
        assert not any(server.decode(request) for _ in range(3))
    assert read.call_count == _inspector.BLOCKS_READ_PER_REPORT
    assert [line["content"] for line in server.lines()] == ["zeros"] * 4 + [None] * 16
    assert [(incident["cause"], incident["pages"]) for incident in incidents_in(log)] == [("write", 20)]


def test_looking_stops_when_its_time_is_spent(log):
    server = Server(log)
    with mock.patch.object(_budget, "_SECONDS", 1e-9):
        for name in "ab":
            request = server.start(name)
            server.flip((0, "v"), request.pages[0], 0, 0)
            server.decode(request)
    assert [line["content"] for line in server.lines()] == ["one_bit", None]


def test_the_groups_of_a_rank_share_that_time_and_a_failure_spends_it(log):
    server = Server(log, "log")
    request = server.start("a")
    server.scribble(request.pages[0])
    found = [(block, violation) for _, block, violation in server.audit(request).report().violations]
    groups = [LayerGroup(layers=server.rank.groups[0].layers, reserved_pages=[0]) for _ in range(3)]
    with (
        mock.patch.object(_budget, "_SECONDS", 1e-9),
        mock.patch.object(_inspector, "read_content", side_effect=torch.OutOfMemoryError) as read,
    ):
        for inspector in _reporter.Reporter(groups, 0, None).inspectors:
            inspector.inspect(found)
    assert read.call_count == 1


def test_a_flood_on_many_ranks_is_told_once(log):
    server = Server(log, "log")
    request = server.start("a", 60 * SIZE, server.allocate(61))
    server.scribble(request.pages[:60], [(1, "k")])
    found = server.audit(request).report().violations
    for _ in range(3):
        server.events.damage([(rank, *each[1:]) for rank in range(16) for each in found], {})
    assert (len(found), len(server.lines())) == (60 * SIZE, 16 * 60)


def test_healthy_steps_run_no_code_of_evidence_or_metrics(log):
    server, files = Server(log), set()
    request, size = server.start("a", SIZE, server.allocate(12)), log.stat().st_size
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename).stem))
    try:
        for _ in range(70):  # one of them brings the counts
            server.decode(request)
    finally:
        sys.setprofile(None)
    assert {"_rank", "_reporter"} <= files
    assert not files & {"_inspector", "_content", "_digests", "_arrivals", "_tally", "_metrics", "_lines"}
    assert log.stat().st_size == size


def test_a_request_is_healed_though_the_evidence_cannot_be_gathered(log, caplog):
    server = Server(log)
    request = server.start("a")
    server.scribble(request.pages[0])
    with mock.patch.object(_inspector, "read_content", side_effect=torch.OutOfMemoryError):
        server.decode(request)
    assert [line["request_id"] for line in server.lines("healed")] == ["a"]
    assert "could not be gathered" in caplog.text
