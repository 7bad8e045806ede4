"""Reads a prompts file: JSON Lines or plain text, as editors and shells save them."""

import codecs
import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_BYTES = 16 << 20
MAX_PROMPTS = 1000
_MAX_TOKEN_ID = 2**31 - 1
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LOOKS_LIKE_JSON = re.compile(r"""\s*(\[\s*)?\{\s*["'\u201c]""")
# Not str.splitlines: U+2028 and form feeds may stand inside a JSON string or a prompt.
_LINE_END = re.compile(r"\r*\n|\r")
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_prompts(path: str | os.PathLike[str]) -> list[str | tuple[int, ...]]:
    """One prompt for each line that is not blank: its text, or its JSON object's `input_ids` or `text`.

    Raises ValueError, naming the line, for a file that cannot be used.
    """
    path = Path(path)
    with _naming(path):
        return _parse(_decode(_read(path)), path.suffix.lower() in _JSON_SUFFIXES)


def read_whole_prompt(path: Path) -> str:
    """The whole file as one prompt, with its line ends as a program that opens it as text would send them."""
    with _naming(path):
        text = _LINE_END.sub("\n", _decode(_read(path)).lstrip("\ufeff").rstrip("\x1a"))
        if not text.strip():
            raise ValueError("holds no prompt")
        if "\0" in text:
            raise ValueError("expected text, got a NUL character")
        return text


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"larger than the limit of {MAX_BYTES >> 20} MiB")
    return data


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8":
        # UTF-16 without a mark: the high bytes of its ASCII characters are zero.
        even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
        if max(even, odd) > min(len(data), 4096) // 8 + 4 * min(even, odd):
            encoding = "utf-16-le" if odd > even else "utf-16-be"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_LINE_END.findall(data[: error.start].decode(encoding, errors="replace"))) + 1
        raise ValueError(f"line {line}: not valid {encoding.upper()}; save the file as UTF-8") from None


def _parse(text: str, is_json: bool) -> list[str | tuple[int, ...]]:
    # Files that were joined with cat keep a mark at the start of each part; DOS tools end with Ctrl-Z.
    lines = (line.lstrip("\ufeff").strip() for line in _LINE_END.split(text.rstrip("\x1a")))
    prompts: list[str | tuple[int, ...]] = []
    for number, line in enumerate(lines, 1):
        if not line:
            continue
        if len(prompts) == MAX_PROMPTS:
            raise ValueError(f"line {number}: more than the limit of {MAX_PROMPTS} prompts")
        if not prompts:
            is_json = is_json or line in ("[", "{") or bool(_LOOKS_LIKE_JSON.match(line))
        try:
            prompts.append(_json_prompt(line) if is_json else _plain_prompt(line))
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    if not prompts:
        raise ValueError("holds no prompt")
    return prompts


def _plain_prompt(line: str) -> str:
    if "\0" in line:
        raise ValueError("expected text, got a NUL character")
    if re.match(r'\{\s*"(text|input_ids)"\s*:', line):
        raise ValueError("a JSON prompt in a file that began as plain text; use one form throughout")
    return line


def _json_prompt(line: str) -> str | tuple[int, ...]:
    expected = 'expected one JSON object a line, with "input_ids" or "text"'
    if re.match(r"\[\s*(\{|$)", line):
        raise ValueError(f"{expected}, got a JSON array; `jq -c '.[]'` converts it")
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{expected}, got {line[:40]!r}: {error.msg} (column {error.colno})") from None
    except RecursionError:
        raise ValueError(f"{expected}, got one nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError(f"{expected}, got {line[:40]!r}")
    # Exports from a table write null in the column that a row does not use.
    if record.get("input_ids") is not None:
        return _input_ids(record["input_ids"])
    if record.get("text") is None:
        raise ValueError(f"{expected}, got {line[:40]!r}")
    text = record["text"]
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f'"text": expected a string that is not blank, got {text!r:.40}')
    if re.search("[\ud800-\udfff]", text):
        raise ValueError('"text": holds half of a UTF-16 surrogate pair')
    return text


def _input_ids(values: Any) -> tuple[int, ...]:
    if not isinstance(values, list) or not values:
        raise ValueError(f'"input_ids": expected a list of one or more token ids, got {values!r:.40}')
    for index, value in enumerate(values):
        if type(value) not in (int, float) or not 0 <= value <= _MAX_TOKEN_ID or value % 1:
            raise ValueError(
                f'"input_ids"[{index}]: expected an integer from 0 to {_MAX_TOKEN_ID}, got {value!r:.40}'
            )
    return tuple(map(int, values))
