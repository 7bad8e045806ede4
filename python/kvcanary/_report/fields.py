"""What each field of a line must be. The reader asks only of lines unlike all before, so it may be slow."""

from collections.abc import Callable, Mapping
from typing import Any

from kvcanary.guard._results import Reason

LATEST_TIME = 2**37  # a date can still be made of it

_Rule = tuple[str, Callable[[Any], bool]]


def _list_of(name: str, holds: Callable[[Any], bool]) -> _Rule:
    return f"a list of {name}", lambda value: type(value) is list and all(map(holds, value))


def _is_index(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_text(value: Any) -> bool:
    return type(value) is str


def is_bit(value: Any) -> bool:
    numbers = ("slot", "byte", "bit", "now")
    return (
        type(value) is dict and _is_text(value.get("source")) and all(map(_is_index, map(value.get, numbers)))
    )


_TEXTS = "event run host gpu engine engine_version model mode request_id origin content cause keeper part"
_INDICES = "rank step page slot group_layers last_good_step same_as"
_REASONS = [name.lower() for name in Reason.__members__]
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(_TEXTS.split(), ("a string", _is_text)),
    **dict.fromkeys(_INDICES.split(), ("an integer from 0", _is_index)),
    **dict.fromkeys(("slots", "layers"), _list_of("integers from 0", _is_index)),
    "time": ("Unix seconds", lambda value: type(value) in (int, float) and 0 <= value < LATEST_TIME),
    "request": ("a number", lambda value: type(value) in (int, float)),
    "reasons": _list_of("reasons such as 'bytes'", _REASONS.__contains__),
    "sources": _list_of("strings", _is_text),
    "bit": ("an object with source, slot, byte, bit and now", is_bit),
}
_REQUIRED = {
    "damage": ("reasons", "step", "sources", "slots", "layers"),
    "healed": ("request_id",),
    "failed": ("request_id",),
}


def check_fields(fields: Mapping[str, Any]) -> None:
    if (version := fields["format_version"]) not in (1, 2):
        raise ValueError(f"format_version: this release reads 1 and 2, got {version!r:.40}")
    for name, (expected, holds) in _RULES.items():
        if (value := fields.get(name)) is not None and not holds(value):
            raise ValueError(f"{name}: expected {expected}, got {value!r:.40}")
    required = (
        ("reasons", "step", "sources")
        if version == 1
        else ("event", *_REQUIRED.get(fields.get("event", ""), ()))
    )
    for name in ("time", *required):
        if fields.get(name) is None:
            raise ValueError(f"{name}: missing. Is this a file that KVCANARY_LOG or JsonLines has written?")
