"""The JSON objects in a log, however it was saved: behind a prefix, among other lines, indented, or in an array."""

import contextlib
import functools
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from kvcanary._report.fields import Line, decode_line, line_of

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

    def read(self, add: Callable[[Line], None]) -> None:
        """Gives `add` each object that has a `format_version`."""
        lines = self._lines()
        for number, text in lines:
            try:
                line = decode_line(text)
            except (ValueError, RecursionError):
                for first, fields in self._unusual(number, text, lines):
                    try:
                        add(line_of(fields))
                    except ValueError as error:
                        raise self._at(first, error) from None
                continue
            try:
                add(line)
            except ValueError as error:
                raise self._at(number, error) from None

    def _at(self, number: int, error: object) -> ValueError:
        return ValueError(f"{self.path}, line {number}: {error}")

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
                for number, line in enumerate(iter(functools.partial(text.readline, LONGEST_LINE), ""), 1):
                    if len(line) == LONGEST_LINE:
                        raise self._at(number, "longer than 2^24 characters")
                    if not number % _LINES_BETWEEN_UPDATES and raw.seekable():
                        self._progress(raw.tell())
                    yield number, line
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
