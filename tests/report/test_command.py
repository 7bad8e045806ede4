"""`kvcanary report` on files as people save them."""

import gzip
import json
import re

import pytest
from matplotlib.image import imread
from typer.testing import CliRunner

from kvcanary.cli import app
from report.lines import BIT, damage, event, flip, text_of, write

LINES = [
    event("started", layers=[0, 1]),
    flip(1, request_id="é"),
    event("healed", 2, request_id="é"),
    damage(3, reasons=["token"], content=None, page=7),
]
CLEAN = text_of(LINES)


def report(*arguments, **options):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], **options)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "events.jsonl"


def each_line(change):
    return "".join(map(change, CLEAN.splitlines(keepends=True)))


SAVED = {
    "a byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank lines, and no last newline": "\n" + CLEAN.replace("\n", "\n \n").rstrip(),
    "sorted, compact and unescaped": text_of(LINES, sort_keys=True, separators=",:", ensure_ascii=False),
    "indented": text_of(LINES, indent=2),
    "an array": json.dumps(LINES),
    "an indented array": json.dumps(LINES, indent="\t"),
    "by kubectl logs": each_line(lambda line: f"[pod/vllm-0/server] 2027-01-15T08:00:01Z {line}"),
    "newest first": text_of(reversed(LINES)),
    "twice, with no newline between": CLEAN.rstrip() + CLEAN,
    "after a crash": "\0\0\0" + CLEAN + "\0\0",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_log_gives_the_same_report(log, form):
    expected = report(write(log, *LINES), "--json")
    assert [each["cause"] for each in json.loads(expected.stdout)["incidents"]] == ["hardware", "tables"]
    log.write_bytes(SAVED[form].encode())
    result = report(log, "--json")
    assert (result.exit_code, result.stdout, result.stderr) == (1, expected.stdout, "")


def test_a_rotated_log_and_standard_input(log):
    expected = report(write(log, *LINES)).stdout
    (packed := log.with_suffix(".1.gz")).write_bytes(gzip.compress(text_of(LINES[:2]).encode()))
    assert report("-", packed, input=text_of(LINES[2:])).stdout == expected


def test_torn_and_foreign_lines_are_skipped_with_a_warning(log):
    expected = report(write(log, *LINES)).stdout
    forged = f"INFO received the prompt '{json.dumps(damage(content='zeros'))}'\n"
    log.write_text(f'INFO starting\n{{"format_vers\n{forged}{{"level": 1}}\n{{\n{CLEAN}{CLEAN[:70]}')
    result = report(log)
    assert (result.exit_code, result.stdout) == (1, expected)
    assert result.stderr.splitlines() == [
        f"kvcanary report: warning: {log}: skipped line 2, which is torn or not JSON, and 1 more",
        f"kvcanary report: warning: {log}: skipped line 1, which is not kvcanary's, and 3 more",
    ]


def test_a_request_id_that_is_not_unicode(log):
    """A client can send half of a surrogate pair in JSON."""
    write(log, flip(request_id="\ud800"))
    assert json.loads(report(log, "--json").stdout)["incidents"][0]["requests"]["logged"] == ["\ud800"]
    assert "'\\ud800'" in report(log).stdout


def test_no_incident(log):
    assert (report(write(log)).exit_code, report(write(log, LINES[0])).exit_code) == (0, 0)
    assert json.loads(report(log, "--json").stdout) == {"format_version": 1, "incidents": []}


def after_a_good_line(**fields):
    return text_of([flip(), flip(1) | fields]).encode()


REFUSED = {
    "not UTF-8": CLEAN.encode("utf-16"),
    "no line is an event": b"INFO the server's ordinary log\n",
    "line 1: longer than": b"x" * 2**24,
    "line 2: format_version: this release reads 1 and 2, got 3": after_a_good_line(format_version=3),
    "line 2: time: expected Unix seconds, got '2027-01-15'": after_a_good_line(time="2027-01-15"),
    "line 2: time: expected Unix seconds, got nan": after_a_good_line(time=float("nan")),
    "line 2: Expected `int | null`, got `str` - at `$.page`": after_a_good_line(page="2"),
    "line 2: Expected `int` >= 0 - at `$.page`": after_a_good_line(page=-1),
    "line 2: Expected `str | null`, got `array` - at `$.host`": after_a_good_line(host=["node1"]),
    "line 2: Expected `array | null`, got `int` - at `$.layers`": after_a_good_line(layers=3),
    "line 2: reasons: expected such as 'bytes', got 'Bytes'": after_a_good_line(reasons=["Bytes"]),
    "line 2: slots: missing": after_a_good_line(slots=None),
    "line 2: step: missing": after_a_good_line(step=None),
    "line 2: Expected `int`, got `str` - at `$.bit.now`": after_a_good_line(bit=BIT | {"now": "1"}),
    "line 1: time: missing": b'{"format_version": 1, "incidents": []}',
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_that_cannot_be_read(log, message):
    log.write_bytes(REFUSED[message])
    result = report(log)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith(f"kvcanary report: {log}")
    assert message in result.stderr


def test_a_file_that_is_missing_or_cut_short(log):
    (packed := log.with_suffix(".gz")).write_bytes(gzip.compress(CLEAN.encode())[:-9])
    for path, message in ((log, "No such file"), (log.parent, "Is a directory"), (packed, "ended before")):
        result = report(path)
        assert (result.exit_code, message in result.stderr) == (2, True)


def test_the_text_and_the_plot_keep_users_words_as_text(log):
    words = "\x1b[2J[red]$\\frac$\nIncident 9"
    write(log, flip(request_id=words, host=words, model=words), event("switched_off", 1, cause=words))
    result = report(log, "--plot", picture := log.with_suffix(".png"))
    assert (result.exit_code, result.stderr) == (1, "")
    assert re.findall(r"^Incident \d, \w+", result.stdout, re.MULTILINE) == [
        "Incident 1, hardware",
        "Incident 2, guard_off",
    ]
    assert ("\x1b" in result.stdout, "[red]" in result.stdout) == (False, True)
    hardware = (imread(picture)[..., :3] * 255).round() == (0xD5, 0x5E, 0)
    assert hardware.all(axis=-1).any()


def test_many_incidents_are_cut_short_in_the_text_alone(log):
    write(log, *(flip(1000 * number) for number in range(300)))
    text = report(log).stdout
    assert re.findall(r"^Incident (\d+)", text, re.MULTILINE) == list(map(str, range(281, 301)))
    assert "300 incidents in 300 lines: 300 hardware." in text
    assert len(json.loads(report(log, "--json").stdout)["incidents"]) == 300


def test_a_terminal_gets_a_progress_bar(log):
    write(log, *(flip(number) for number in range(5000)))
    result = report(log, "--json", env={"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm"})
    assert "100%" in result.stderr
    assert json.loads(result.stdout)["incidents"][0]["cause"] == "hardware"
