"""The events of any number of files, in a form of which a million fit in memory."""

import functools
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from msgspec import Struct

from kvcanary._report.fields import Bit, Line, check_meaning
from kvcanary._report.files import LogFile

_EVENTS = {"damage", "healed", "failed", "worn_out", "kept_outside", "switched_off", "weights_damaged"}
_DETAILED = {"one_bit", "another_slot", "other"}
_LAYER = re.compile(r"\d{1,9}")


@dataclass(frozen=True, eq=False, slots=True)
class Kind:
    """All that many lines have in common. Equal ones are one object."""

    event: str
    run: str | None
    """Version 1 has none, so all its lines count as one server's."""
    host: str | None
    gpu: str | None
    rank: int | None
    engine: str | None
    engine_version: str | None
    model: str | None
    origin: str | None
    content: str | None
    group_layers: int | None
    cause: str | None
    keeper: str | None
    part: str | None
    reasons: tuple[str, ...]
    layers: tuple[int, ...]
    has_one_slot: bool
    has_one_source: bool
    has_request: bool


_COMMON = Kind.__match_args__[: Kind.__match_args__.index("reasons")]
_common_of, _time_of = attrgetter(*_COMMON), attrgetter("time")


class Detail(Struct, frozen=True, gc=False):
    """Of a page whose bytes were looked at."""

    address: tuple[object, ...]
    last_good_step: int
    bit: Bit | None
    same_as: int | None


class Event(Struct, frozen=True, gc=False):
    time: float
    kind: Kind
    step: int | None
    request: str | None
    page: int | None
    detail: Detail | None


@functools.lru_cache(4096)
def _layers_of(sources: tuple[str, ...]) -> tuple[int, ...]:
    """The first number in each name."""
    return tuple(sorted({int(found[0]) for source in sources if (found := _LAYER.search(source))}))


def _upgrade(line: Line) -> None:
    """From version 1, which has a line for each slot. Its `expected` and `found` may be token ids."""
    line.event, line.slots = "damage", ()
    if line.layers is None:
        line.layers = _layers_of(line.sources or ())
    if line.request_id is None and line.request is not None:
        line.request_id = str(line.request)
    if line.reasons == ("bytes",) and line.found == 0:  # the digest of zeros
        line.content = "zeros"


def _detail(line: Line) -> Detail:
    address = (*(line.slots or ()), *map(sys.intern, line.sources or ()))
    return Detail(address, line.last_good_step or 0, line.bit, line.same_as)


class Log:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._kinds: dict[tuple[object, ...], Kind] = {}
        self.lines = 0
        self.warnings: list[str] = []

    def events(self) -> list[Event]:
        """In the order of time. Files may overlap, so an event that comes twice counts once."""
        self._events.sort(key=_time_of)
        events: list[Event] = []
        for _, group in itertools.groupby(self._events, _time_of):
            events += dict.fromkeys(at_once) if len(at_once := [*group]) > 1 else at_once
        return events

    def read(self, path: Path, progress: Callable[[int], None]) -> None:
        file, before = LogFile(path, progress), self.lines
        file.read(self._add)
        if file.foreign.count and not file.torn.count and self.lines == before:
            raise ValueError(
                f"{path}: no line is an event. Expected the JSON lines of KVCANARY_LOG, in UTF-8"
            )
        for skipped, what in ((file.torn, "torn or not JSON"), (file.foreign, "not kvcanary's")):
            if skipped.count:
                more = f", and {skipped.count - 1:,} more" if skipped.count > 1 else ""
                self.warnings.append(f"{path}: skipped line {skipped.first_line}, which is {what}{more}")

    def _add(self, line: Line) -> None:
        self.lines += 1
        if line.format_version == 1:
            _upgrade(line)
        slots, sources, step, request = line.slots, line.sources, line.step, line.request_id
        # None stands for a field that is missing, so such a line is unlike those that have passed the check.
        key: tuple[Any, ...] = (
            _common_of(line),
            line.reasons,
            line.layers,
            slots and len(slots) == 1,
            sources and len(sources) == 1,
            request is not None,
            step is None,
        )
        if (kind := self._kinds.get(key)) is None:
            check_meaning(line)
            shape: tuple[Any, ...] = (*key[0], line.reasons or (), line.layers or (), *map(bool, key[3:6]))
            kind = self._kinds[key] = Kind(*shape)
        if kind.event in _EVENTS:
            detail = _detail(line) if kind.content in _DETAILED else None
            request = request and sys.intern(request)
            self._events.append(Event(line.time, kind, step, request, line.page, detail))


def size_of(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def read_log(paths: Sequence[Path], progress: Callable[[int], None]) -> Log:
    """`progress` gets how many bytes of all the files have been read."""
    log, done = Log(), 0

    def advance(count: int) -> None:
        progress(done + count)

    for path in paths:
        log.read(path, advance)
        done += size_of(path)
    return log
