"""Asks the native module for a verdict on violations that the caller has taken from the log."""

import torch

from kvcanary import _native
from kvcanary.guard._batch import Batch
from kvcanary.guard._results import Affected, Reason, Violation


def _first_suspects(violations: list[Violation]) -> dict[int, int]:
    """By request. A broken link may be the fault of any slot before it."""
    suspects: dict[int, int] = {}
    for violation in violations:
        if violation.request is not None:
            position = 0 if violation.reasons == Reason.CHAIN else violation.position or 0
            suspects[violation.request] = min(position, suspects.get(violation.request, position))
    return suspects


def find_affected(guard: _native.Guard, violations: list[Violation], batch: Batch) -> Affected:
    for violation in violations:
        if not isinstance(violation, Violation):
            raise TypeError(f"violations: expected Violations, got a {type(violation).__name__}")
    count = guard.count_requests(batch)
    if not violations:
        return Affected(requests=frozenset(), pages=frozenset())
    suspects = _first_suspects(violations)
    ids = range(count) if batch.request_ids is None else batch.request_ids.tolist()
    slots, positions = (
        torch.tensor(values, dtype=torch.int64, device=batch.prefix_lens.device)
        for values in (
            [violation.slot for violation in violations if violation.slot is not None],
            [suspects.get(request, -1) for request in ids],
        )
    )
    first_step = min(violation.step for violation in violations)
    _, _, requests, pages = guard.affected(batch, slots, positions, first_step).verdict()
    return Affected(
        requests=frozenset([*suspects, *(request for request, _, _ in requests)]), pages=frozenset(pages)
    )
