"""What a Guard gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from typing import NamedTuple

from kvcanary._native import REASONS


class Reason(IntFlag):
    BYTES = REASONS["BYTES"]
    TOKEN = REASONS["TOKEN"]
    POSITION = REASONS["POSITION"]
    CHAIN = REASONS["CHAIN"]
    IDENTITY = REASONS["IDENTITY"]
    RESERVED_PAGE = REASONS["RESERVED_PAGE"]
    RANGE = REASONS["RANGE"]
    UNWRITTEN = REASONS["UNWRITTEN"]
    FREED = REASONS["FREED"]
    COLLISION = REASONS["COLLISION"]
    MAPPING = REASONS["MAPPING"]
    NON_FINITE = REASONS["NON_FINITE"]
    STALE_BYTES = REASONS["STALE_BYTES"]


def reason_names(reasons: Reason) -> list[str]:
    return [name.lower() for name, reason in Reason.__members__.items() if reason in reasons]


@dataclass(frozen=True, slots=True, kw_only=True)
class Violation:
    """One slot that is wrong. A field that does not apply, such as the slot of a wild index, is None."""

    reasons: Reason
    request: int | None
    position: int | None
    slot: int | None
    page: int | None
    sources: tuple[str, ...]
    """The names of the tensors that differ."""
    step: int
    """How many steps, or calls of `verify`, had begun when it was first found."""
    count: int
    expected: int | None
    found: int | None
    last_good_step: int | None = field(default=None, compare=False)
    """For `BYTES`: the last step after whose forward they were seen intact. It may be early, never late."""
    key: int = field(default=0, compare=False, repr=False)
    """The same for every repeat of one violation, in whichever poll it comes."""

    def __str__(self) -> str:
        fields = ("request", "position", "slot", "page", "step", "count", "expected", "found")
        parts = [f"{name} {getattr(self, name)}" for name in fields if getattr(self, name) is not None]
        # repr keeps a name from breaking the line or steering a terminal.
        sources = f" in {', '.join(map(repr, self.sources))}" if self.sources else ""
        return f"{'+'.join(reason_names(self.reasons))}{sources}: {', '.join(parts)}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """Totals since the Guard was made."""

    steps: int
    """Steps, and calls of `verify`."""
    slots_recorded: int
    slots_checked: int
    """Records compared, once for each request that reads them."""
    slots_skipped: int
    """Slots with nothing to compare: behind a wild index, or being computed in that very step."""
    slots_without_history: int
    """Slots whose token was not compared, because `history` was missing or too short."""
    bytes_checked: int
    bytes_skipped: int
    """Bytes that a step read and left to another turn of the scrub."""
    violations_found: int
    """Repeats included."""
    violations_dropped: int
    """Found while the log was full."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Affected:
    """What to drop after a violation."""

    requests: frozenset[int]
    pages: frozenset[int]


class Damage(NamedTuple):
    """What a verdict says of one request."""

    position: int
    """Its first that is not to be trusted."""
    last_good_step: int
    """Its tokens from this step and earlier were not computed from the damage. It may be early, never late."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    """What one step found."""

    step: int
    ok: bool
    requests: Mapping[int, Damage]
    """By id, every request that holds a bad page or has a wild index."""
    pages: frozenset[int]
    """The bad pages, and those that these requests computed after one. All must leave the prefix cache."""


class CorruptionError(RuntimeError):
    """Raised by `poll` and `drain` under `on_violation="raise"`, with all that they took."""

    _subject = "KV cache"

    def __init__(self, violations: Sequence[Violation]) -> None:
        super().__init__(violations)
        self.violations = list(violations)

    def __str__(self) -> str:
        more = f" (and {len(self.violations) - 1} more)" if len(self.violations) > 1 else ""
        return f"corrupt {self._subject}: {self.violations[0]}{more}"
