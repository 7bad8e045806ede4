"""The events of any number of files, in a form of which a million fit in memory."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kvcanary._report.fields import LATEST_TIME, check_fields, is_bit
from kvcanary._report.files import LogFile
from kvcanary.engine._evidence import Bit

_OTHER_EVENTS = ("healed", "failed", "worn_out", "kept_outside", "switched_off", "weights_damaged")
_LAYER = re.compile(r"\d{1,9}")
_NUMBERS, _INDEX, _TEXT = (float, int), (int, type(None)), (str, type(None))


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
    mode: str | None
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


class Detail(NamedTuple):
    """Of a page whose bytes were looked at."""

    address: tuple[object, ...]
    last_good_step: int
    bit: Bit | None
    same_as: int | None


class Event(NamedTuple):
    time: float
    kind: Kind
    step: int | None
    request: str | None
    page: int | None
    detail: Detail | None


@functools.lru_cache(4096)
def _layers_of(sources: tuple[str, ...]) -> list[int]:
    """The first number in each name."""
    return sorted({int(found[0]) for source in sources if (found := _LAYER.search(source))})


def _upgrade(fields: dict[str, Any]) -> None:
    """From version 1, which has a line for each slot. Its `expected` and `found` may be token ids."""
    fields["event"], fields["slots"] = "damage", []
    if "layers" not in fields:
        fields["layers"] = _layers_of(tuple(fields["sources"]))
    if fields.get("request_id") is None and (request := fields.get("request")) is not None:
        fields["request_id"] = str(request)
    if fields["reasons"] == ["bytes"] and fields.get("found") == 0:  # the digest of zeros
        fields["content"] = "zeros"


def _detail(fields: dict[str, Any]) -> Detail:
    bit, same_as, date = fields.get("bit"), fields.get("same_as"), fields.get("last_good_step")
    if type(same_as) not in _INDEX or type(date) not in _INDEX or not (bit is None or is_bit(bit)):
        raise TypeError
    located = bit and Bit(*map(bit.get, Bit._fields))
    return Detail((*fields["slots"], *fields["sources"]), date or 0, located, same_as)


class Log:
    def __init__(self) -> None:
        self._events: dict[Event, None] = {}
        """Files may overlap, so an event that comes twice counts once."""
        self._kinds: dict[tuple[object, ...], Kind] = {}
        self.lines = 0
        self.warnings: list[str] = []

    def events(self) -> list[Event]:
        """In the order of time."""
        return sorted(self._events, key=lambda event: event[0])

    def read(self, path: Path, progress: Callable[[int], None]) -> None:
        file, before = LogFile(path, progress), self.lines
        for number, fields in file:
            try:
                self._add(fields)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
        if file.foreign.count and not file.torn.count and self.lines == before:
            raise ValueError(
                f"{path}: no line is an event. Expected the JSON lines of KVCANARY_LOG, in UTF-8"
            )
        for skipped, what in ((file.torn, "torn or not JSON"), (file.foreign, "not kvcanary's")):
            if skipped.count:
                more = f", and {skipped.count - 1:,} more" if skipped.count > 1 else ""
                self.warnings.append(f"{path}: skipped line {skipped.first_line}, which is {what}{more}")

    def _add(self, fields: dict[str, Any]) -> None:
        self.lines += 1
        try:
            if (event := self._parse(fields)) is not None:
                self._events[event] = None
        except (KeyError, TypeError):
            check_fields(fields)
            raise

    def _parse(self, fields: dict[str, Any]) -> Event | None:
        """Raises KeyError or TypeError for a line that `check_fields` refuses."""
        get = fields.get
        if (version := fields["format_version"]) == 1:
            _upgrade(fields)
        time, step, request, page = fields["time"], get("step"), get("request_id"), get("page")
        shape: tuple[object, ...] = ((), (), False, False, False)
        if (name := fields["event"]) == "damage":
            lists = tuple(fields["reasons"]), tuple(fields["layers"])
            shape = (*lists, len(fields["slots"]) == 1, len(fields["sources"]) == 1, request is not None)
        key: tuple[Any, ...] = (version, step is None, request is None, *map(get, _COMMON), *shape)
        if (kind := self._kinds.get(key)) is None:
            check_fields(fields)
            kind = self._kinds[key] = Kind(*key[3:])
        is_dated = type(time) in _NUMBERS and 0 <= time < LATEST_TIME
        is_placed = page is None or (type(page) is int and 0 <= page < 2**63)
        if not (is_dated and type(step) in _INDEX and is_placed and type(request) in _TEXT):
            raise TypeError
        if name != "damage" and name not in _OTHER_EVENTS:
            return None
        is_detailed = name == "damage" and kind.content in ("one_bit", "another_slot", "other")
        return Event(time, kind, step, request, page, _detail(fields) if is_detailed else None)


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
