"""The JSON objects in a log, however it was saved: behind a prefix, among other lines, indented, or in an array."""

import contextlib
import functools
import gzip
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import jiter

LONGEST_LINE = 2**24
STANDARD_INPUT = Path("-")

_LINES_BETWEEN_UPDATES = 4096
# Text with a quote is no prefix: the object after it may be a client's words, which a server has logged.
_OBJECT_START = re.compile(r"""[^{"']*(?=\{)""")
_PUNCTUATION = "[], \t\r\n\0\x1a\ufeff"
_FIRST_FIELD = '{"format_version"'
_decode = json.JSONDecoder().raw_decode


@dataclass
class Skipped:
    count: int = 0
    first_line: int = 0

    def add(self, line: int) -> None:
        self.count, self.first_line = self.count + 1, self.first_line or line


class LogFile:
    def __init__(self, path: Path, progress: Callable[[int], None]) -> None:
        """`progress` gets how many of the file's bytes have been read."""
        self.path, self._progress = path, progress
        self.torn, self.foreign = Skipped(), Skipped()

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each object that has a `format_version`, after the number of its line."""
        lines = self._lines()
        for number, line in lines:
            try:
                fields = jiter.from_json(
                    line.encode()
                )  # twice as fast as json, but takes only one whole value
            except ValueError:
                fields = None
            if type(fields) is dict and "format_version" in fields:
                yield number, fields
            else:
                yield from self._unusual(number, line, lines)

    def _unusual(
        self, number: int, text: str, lines: Iterator[tuple[int, str]]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        if text.strip(_PUNCTUATION) == "{":
            text, following = self._indented(text, lines)
            if following is not None:
                self.foreign.add(number)
                yield from self._unusual(*following, iter(()))
                return
        at = 0
        while start := _OBJECT_START.match(text, at):
            try:
                fields, at = _decode(text, start.end())
            except (ValueError, RecursionError):
                rest = text[start.end() :].rstrip()
                is_ours = "format_version" in rest or _FIRST_FIELD.startswith(rest)
                (self.torn if is_ours else self.foreign).add(number)
                return
            if "format_version" in fields:
                yield number, fields
            else:
                self.foreign.add(number)
        if not at and text.strip(_PUNCTUATION):
            self.foreign.add(number)

    def _indented(self, first: str, lines: Iterator[tuple[int, str]]) -> tuple[str, tuple[int, str] | None]:
        """An object as `jq` prints it. If a line comes that is no part of one, that is given back too."""
        parts, size, indent = [first], 0, first[: len(first) - len(first.lstrip())]
        for number, line in lines:
            if not line.startswith((f"{indent} ", f"{indent}\t", f"{indent}}}", "\n")):
                return "", (number, line)
            parts.append(line)
            if line.startswith(f"{indent}}}") or (size := size + len(line)) > LONGEST_LINE:
                break
        return "".join(parts), None

    def _lines(self) -> Iterator[tuple[int, str]]:
        try:
            with self._open() as (raw, text):
                lines = enumerate(iter(functools.partial(text.readline, LONGEST_LINE), ""), 1)
                while True:
                    number = 0
                    for number, line in itertools.islice(lines, _LINES_BETWEEN_UPDATES):
                        if len(line) == LONGEST_LINE:
                            raise ValueError(f"{self.path}, line {number}: longer than 2^24 characters")
                        yield number, line
                    if not number:
                        return
                    if raw.seekable():
                        self._progress(raw.tell())
        except UnicodeDecodeError:
            raise ValueError(f"{self.path}: not UTF-8 text. Save it as UTF-8, or unpack it") from None
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{self.path}: {getattr(error, 'strerror', None) or error}") from None

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], IO[str]]]:
        with sys.stdin.buffer if self.path == STANDARD_INPUT else self.path.open("rb") as raw:
            unpacked: Any = gzip.open(raw) if self.path.suffix == ".gz" else raw  # noqa: SIM115
            with io.TextIOWrapper(unpacked, encoding="utf-8-sig") as text:
                yield raw, text
