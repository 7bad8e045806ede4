import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcanary.consistency import read_prompts

TEXTS = ["Où est la gare ?", "東京\u2028の天気", "{braces} and [brackets]"]
JSON_LINES = [json.dumps({"text": TEXTS[1], "id": 7}, ensure_ascii=False), '{"input_ids": [1, 2.0, 0]}']


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(content, name="prompts.txt"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(folder / name)

    return read


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n", " \n\n\t\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        *((mark, name) for mark in ("", "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be")),
        ("\ufeff", "utf-32-le"),
    ],
)
def test_encodings_and_line_ends(read, mark, encoding, end):
    assert read((mark + end.join(TEXTS)).encode(encoding)) == TEXTS
    assert read((mark + end + end.join(JSON_LINES) + end).encode(encoding)) == [TEXTS[1], (1, 2, 0)]


def test_joined_files_and_table_exports(read):
    content = '\ufeff{"text": " a\\n", "input_ids": null}\n\ufeff{"text": "b", "input_ids": [4]}\n\x1a'
    assert read(content) == [" a\n", (4,)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "Expecting ',' delimiter (column 13)"),
        ("plain words", "expected one JSON object a line"),
        ("[1, 2]", "got '[1, 2]'"),
        ('{"prompt": "a"}', 'with "input_ids" or "text"'),
        ('{"text": 5}', '"text": expected a string that is not blank, got 5'),
        ('{"text": " "}', "not blank"),
        ('{"text": "\\ud800"}', "surrogate"),
        ('{"input_ids": []}', "one or more token ids, got []"),
        ('{"input_ids": "1 2"}', "one or more token ids, got '1 2'"),
        ('{"input_ids": [1, -1]}', '"input_ids"[1]: expected an integer from 0 to 2147483647, got -1'),
        ('{"input_ids": [true]}', "got True"),
        ('{"input_ids": [1.5]}', "got 1.5"),
        ('{"input_ids": [NaN]}', "got nan"),
        ('{"input_ids": [[1]]}', "got [1]"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named(read, line, message):
    with pytest.raises(ValueError, match=rf"prompts\.txt: line 3: .*{re.escape(message)}"):
        read(f'{{"text": "fine"}}\r\n\r\n{line}\r\n')


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n\n", "holds no prompt"),
        ("one\ncafé\n".encode("cp1252"), "line 2: not valid UTF-8; save the file as UTF-8"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2: not valid UTF-16"),
        ("a long enough line\nwith a \0 in it", "line 2: expected text, got a NUL"),
        ("{'text': 'a Python dict'}", "line 1: expected one JSON object a line"),
        ('[\n  {"text": "an indented array"}\n]', "line 1: .* got a JSON array"),
        ('title\n{"text": "a"}', "line 2: a JSON prompt in a file that began as plain text"),
        pytest.param("a\n" * 1001, "line 1001: more than the limit of 1000 prompts", id="long"),
    ],
)
def test_a_bad_file_is_refused(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_a_jsonl_file_is_never_taken_for_text(read):
    with pytest.raises(ValueError, match="line 1"):
        read("text: a", "prompts.JSONL")


def test_a_huge_file_is_refused_without_being_read(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(ValueError, match="larger than the limit of 16 MiB"):
        read_prompts(tmp_path / "huge")


def test_a_missing_file_or_a_folder(tmp_path):
    with pytest.raises(ValueError, match="absent: No such file"):
        read_prompts(tmp_path / "absent")
    with pytest.raises(ValueError, match="Is a directory"):
        read_prompts(tmp_path)


@given(st.lists(st.text().filter(str.strip), min_size=1), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_text_survives_json_lines(read, texts, encoding):
    lines = (json.dumps({"text": text}, ensure_ascii=False) for text in texts)
    assert read("\r\n".join(lines).encode(encoding)) == texts
