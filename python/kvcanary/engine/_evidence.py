"""What a rank can say of a bad block beyond its violations. docs/report.md has the fields."""

from typing import Literal, NamedTuple

Origin = Literal["computed", "copied", "offloaded", "transferred"]


class Bit(NamedTuple):
    source: str
    slot: int
    byte: int
    """Within the row, whose elements are in row-major order."""
    bit: int
    now: int


class Content(NamedTuple):
    """What one changed slot holds. `kind` is "overwritten" if it no longer holds what the check has found."""

    kind: Literal["one_bit", "zeros", "another_slot", "other", "overwritten"]
    bit: Bit | None = None
    same_as: int | None = None


class Evidence(NamedTuple):
    host: str
    gpu: str | None
    group_layers: int
    """How many layers share the block."""
    origin: Origin | None = None
    content: Content | None = None
    part: Literal["state", "logits"] | None = None
    """None for token KV."""
