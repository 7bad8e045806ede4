"""Appending JSON lines to a file that other processes append to, rotate or fill."""

import json
import os
from collections.abc import Mapping
from typing import TextIO


def _ends_mid_line(path: str) -> bool:
    """As a write to a full disk leaves it. The next line must not be glued to that one."""
    if not os.path.isfile(path) or not os.path.getsize(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"


class LineWriter:
    def __init__(self, target: str | os.PathLike[str] | TextIO) -> None:
        self._target = os.path.abspath(target) if isinstance(target, str | os.PathLike) else target
        self._torn = False
        self._append("")  # a bad path should fail now, not at the first line

    def write(self, fields: Mapping[str, object]) -> None:
        self._append(json.dumps(fields) + "\n")

    def _append(self, line: str) -> None:
        if isinstance(self._target, str):
            # Opened for each line, so that log rotation needs no signal and ranks can share a file.
            with open(self._target, "a", encoding="utf-8") as file:
                file.write("\n" * (bool(line) and _ends_mid_line(self._target)) + line)
        else:
            torn, self._torn = self._torn, True
            self._target.write("\n" * torn + line)
            self._target.flush()
            self._torn = False
