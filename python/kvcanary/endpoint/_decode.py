"""From the ring's rows to something that a person can read."""

from dataclasses import dataclass

from kvcanary import _native
from kvcanary._arguments import expect_integer, expect_shape
from kvcanary.endpoint._state import ViolationLog
from kvcanary.ops import CanaryLaunchTag, FailReason

_TAGS = {int(tag): tag for tag in CanaryLaunchTag}
_WORD = 2**64 - 1
_NOT_LOOKED_UP = 2**63 - 1

_SENTENCES = {
    FailReason.VERIFY_CHAIN_HASH_MISMATCH: "its chain hash is {0.chain_hash:#018x}, not {0.expected_chain_hash:#018x}",
    FailReason.VERIFY_POSITION_MISMATCH: "it holds another position than the one it is read at",
    FailReason.VERIFY_REAL_KV_HASH_MISMATCH: "its KV bytes have changed since they were written",
    FailReason.WRITE_TOKEN_MISMATCH: "it was written with token {0.token}, not {0.expected_token}",
    FailReason.WRITE_POSITION_MISMATCH: "it was written at position {0.position}, not {0.expected_position}",
    FailReason.VERIFY_TOKEN_MISMATCH: "it holds token {0.token}, not {0.expected_token}",
    FailReason.INDEX_OUT_OF_RANGE: "an index is outside its tensor",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class RingViolation:
    """One row. `position`, `token` and `chain_hash` are what was found. What the row does not say is None."""

    tag: CanaryLaunchTag | int
    reasons: FailReason
    slot: int
    position: int
    token: int
    chain_hash: int
    expected_token: int | None
    expected_position: int | None
    expected_chain_hash: int | None

    def __str__(self) -> str:
        launch = self.tag.name if isinstance(self.tag, CanaryLaunchTag) else f"tag {self.tag}"
        slot = "no slot" if self.slot == _NOT_LOOKED_UP else f"slot {self.slot}"
        causes = [text.format(self) for reason, text in _SENTENCES.items() if reason in self.reasons]
        return f"{launch}, {slot}, position {self.position}: {'; '.join(causes) or 'no known reason'}"


@dataclass(frozen=True, slots=True, kw_only=True)
class RingReport:
    """`total` counts every violation so far, and `dropped` those that found the ring full."""

    violations: tuple[RingViolation, ...]
    total: int
    dropped: int

    @property
    def overflowed(self) -> bool:
        return self.dropped > 0

    def __bool__(self) -> bool:
        return bool(self.violations) or self.overflowed

    def __str__(self) -> str:
        lines = [str(violation) for violation in self.violations]
        if self.overflowed:
            lines.append(f"the ring overflowed: {self.dropped} of {self.total} violations have no row")
        return "\n".join(lines) or ("no new violation" if self.total else "no violation")


def _decode_row(row: list[int]) -> RingViolation:
    tag, slot, position, token, expected_token, chain_hash, auxiliary, bits = row
    reasons = FailReason(bits & _WORD)
    written = reasons & (FailReason.WRITE_TOKEN_MISMATCH | FailReason.WRITE_POSITION_MISMATCH)
    chained = FailReason.VERIFY_CHAIN_HASH_MISMATCH in reasons
    return RingViolation(
        tag=_TAGS.get(tag, tag),
        reasons=reasons,
        slot=slot,
        position=position,
        token=token,
        chain_hash=chain_hash & _WORD,
        expected_token=expected_token if written or expected_token != -1 else None,
        expected_position=auxiliary if written else None,
        expected_chain_hash=auxiliary & _WORD if chained else None,
    )


def decode_violations(violation_log: ViolationLog, *, start: int = 0) -> RingReport:
    """The ring's rows from `start` on; pass the last report's `total` for the new ones. Waits for the stream."""
    ring = violation_log.violation_ring
    expect_shape(ring, "violation_ring", "any", _native.VIOLATION_FIELDS)
    expect_integer(start, "start", 0)
    total = int(violation_log.violation_write_index.item())
    if total < 0:
        raise ValueError(f"violation_write_index: expected a count, got {total}")
    return RingReport(
        violations=tuple(map(_decode_row, ring[start:total].tolist())),
        total=total,
        dropped=max(total - len(ring), 0),
    )
