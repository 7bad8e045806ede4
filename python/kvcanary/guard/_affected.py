"""Which requests and pages a violation taints."""

from collections.abc import Callable

import torch

from kvcanary.guard._batch import Batch
from kvcanary.guard._results import Affected, Reason, Violation


def _pages_read(
    batch: Batch, row: int, length: int, page_size: int, window: int | None, ring_size: int | None
) -> torch.Tensor:
    """The cache's page at each of the last positions before `length`, oldest first; -1 where there is none."""
    table = batch.block_table[row].long().cpu()
    if batch.ring_starts is not None and ring_size:
        cells = torch.arange(min(length, ring_size))
    else:
        cells = torch.arange(min(length, len(table) * page_size))[-(window or 0) :]
    cells = cells[cells < len(table) * page_size]
    pages = table[cells // page_size]
    if batch.window_map is None:
        return pages
    mapping = batch.window_map.long().cpu()
    slots = pages * page_size + cells % page_size
    valid = (pages >= 0) & (pages < len(mapping)) & (slots < len(mapping))
    return torch.where(valid, mapping[slots * valid] // page_size, -1)


def _first_suspect(violation: Violation) -> int:
    """A broken link may be the fault of the slot before it, and without history of all before that."""
    return 0 if violation.reasons == Reason.CHAIN else violation.position or 0


def find_affected(
    violations: list[Violation],
    batch: Batch,
    *,
    page_size: int,
    usable: Callable[[int], bool],
    window: int | None,
    ring_size: int | None,
) -> Affected:
    if not violations:
        return Affected(requests=frozenset(), pages=frozenset())
    damaged = {v.page for v in violations if v.page is not None and usable(v.page)}
    requests = {v.request for v in violations if v.request is not None}
    pages = set(damaged)
    lengths = batch.prefix_lens.long().cpu()
    if batch.query_starts is not None:
        lengths = lengths + batch.query_starts.long().cpu().diff().clamp(min=0)
    ids = range(len(lengths)) if batch.request_ids is None else batch.request_ids.tolist()
    for row, (request, length) in enumerate(zip(ids, lengths.clamp(min=0).tolist(), strict=True)):
        held = _pages_read(batch, row, length, page_size, window, ring_size).tolist()
        starts = [index for index, page in enumerate(held) if page in damaged][:1]
        # Without a window, index and position agree. With one, all of it may follow the fault.
        starts += [0 if window else _first_suspect(v) for v in violations if v.request == request]
        if starts:
            requests.add(request)
            pages.update(held[0 if batch.ring_starts is not None else min(starts) :])
    return Affected(requests=frozenset(requests), pages=frozenset(filter(usable, pages)))
