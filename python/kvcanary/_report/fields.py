"""What each field of a line must be. msgspec checks that as it decodes, and skips the fields that are not here."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kvcanary.guard._results import Reason

_LATEST_TIME = 2**37  # a date can still be made of it
_Index = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_REASONS = [name.lower() for name in Reason.__members__]


class Bit(Struct, frozen=True, order=True, gc=False):
    source: str
    slot: _Index
    byte: _Index
    bit: _Index
    now: Literal[0, 1]


class Line(Struct, gc=False):
    format_version: Literal[1, 2]
    time: Annotated[float, Meta(ge=0, lt=_LATEST_TIME)]
    event: str | None = None
    run: str | None = None
    host: str | None = None
    engine: str | None = None
    engine_version: str | None = None
    model: str | None = None
    request_id: str | None = None
    rank: _Index | None = None
    step: _Index | None = None
    page: _Index | None = None
    slots: tuple[_Index, ...] | None = None
    reasons: tuple[str, ...] | None = None
    layers: tuple[_Index, ...] | None = None
    sources: tuple[str, ...] | None = None
    last_good_step: _Index | None = None
    gpu: str | None = None
    group_layers: _Index | None = None
    origin: str | None = None
    content: str | None = None
    bit: Bit | None = None
    same_as: _Index | None = None
    cause: str | None = None
    keeper: str | None = None
    part: str | None = None
    request: int | float | None = None
    """Of version 1, as is `found`."""
    found: Any = None


_REQUIRED: dict[str | None, tuple[str, ...]] = {
    None: ("event",),
    "damage": ("reasons", "step", "sources", "slots", "layers"),
    "healed": ("request_id",),
    "failed": ("request_id",),
}

decode_line = msgspec.json.Decoder(Line).decode


def _missing(name: str) -> ValueError:
    return ValueError(f"{name}: missing. Is this a file that KVCANARY_LOG or JsonLines has written?")


def line_of(fields: dict[str, Any]) -> Line:
    if (version := fields["format_version"]) not in (1, 2):
        raise ValueError(f"format_version: this release reads 1 and 2, got {version!r:.40}")
    if (time := fields.get("time")) is None:
        raise _missing("time")
    if type(time) not in (int, float) or not 0 <= time < _LATEST_TIME:
        raise ValueError(f"time: expected Unix seconds, got {time!r:.40}")
    return msgspec.convert(fields, Line)


def check_meaning(line: Line) -> None:
    """What types cannot say. The reader asks only of lines unlike all before."""
    for name in _REQUIRED.get(line.event, ()):
        if getattr(line, name) is None:
            raise _missing(name)
    for reason in line.reasons or ():
        if reason not in _REASONS:
            raise ValueError(f"reasons: expected such as 'bytes', got {reason!r:.40}")
