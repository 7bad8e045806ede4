"""From the native log's entries to one Violation per slot."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from kvcanary.guard._results import Reason, Violation

Entry = tuple[int, int | None, int, int, list[int], int, int, int, int, int, int]

_FROM_HASHING = Reason.BYTES | Reason.NON_FINITE | Reason.STALE_BYTES
_WITH_PLAIN_VALUES = Reason.TOKEN | Reason.POSITION | Reason.IDENTITY | Reason.COLLISION | Reason.MAPPING
_WITH_HASH_VALUES = Reason.BYTES | Reason.CHAIN


def _value(reasons: Reason, word: int) -> int | None:
    if reasons & _WITH_PLAIN_VALUES or reasons == Reason.RANGE:
        return word
    return word % 2**64 if reasons & _WITH_HASH_VALUES else None


def _violation(entry: Entry, names: Sequence[str], page_size: int) -> Violation:
    bits, request, position, slot, sources, step, count, expected, found, last_good_step, key = entry
    reasons = Reason(bits)
    return Violation(
        reasons=reasons,
        request=request,
        position=position if position >= 0 else None,
        slot=slot if slot >= 0 else None,
        page=slot // page_size if slot >= 0 else None,
        sources=tuple(names[index] for index in sources),
        step=step,
        count=count,
        expected=_value(reasons, expected),
        found=found if Reason.STALE_BYTES in reasons else _value(reasons, found),
        last_good_step=last_good_step if last_good_step >= 0 else None,
        key=key,
    )


def _order(violation: Violation) -> tuple[int, ...]:
    fields = (violation.step, violation.request, violation.position, violation.slot, violation.reasons)
    return tuple(-1 if field is None else field for field in fields)


def _without_repeats(violations: Iterable[Violation]) -> list[Violation]:
    """A GPU logs a violation anew as soon as it has been taken, which may be within one poll."""
    merged: dict[int, Violation] = {}
    for new in violations:
        merged[new.key] = replace(old, count=old.count + new.count) if (old := merged.get(new.key)) else new
    return list(merged.values())


def _one_per_slot(violations: Sequence[Violation]) -> list[Violation]:
    """Records and bytes are checked by different threads: join what they found in one slot and step."""
    hashed = {(v.slot, v.step): v for v in violations if v.reasons in _FROM_HASHING}
    joined, absorbed = [], set()
    for violation in violations:
        if violation.reasons not in _FROM_HASHING and (
            other := hashed.pop((violation.slot, violation.step), None)
        ):
            absorbed.add(other)
            violation = replace(
                violation,
                reasons=violation.reasons | other.reasons,
                sources=other.sources,
                last_good_step=other.last_good_step,
                key=violation.key ^ other.key,
            )
        joined.append(violation)
    return [violation for violation in joined if violation not in absorbed]


def decode(entries: Iterable[Entry], names: Sequence[str], page_size: int) -> list[Violation]:
    violations = _without_repeats(_violation(entry, names, page_size) for entry in entries)
    return _one_per_slot(sorted(violations, key=_order))
