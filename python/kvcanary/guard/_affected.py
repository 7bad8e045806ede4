"""Which requests and pages a violation taints."""

from dataclasses import dataclass

import torch

from kvcanary.guard._batch import Batch
from kvcanary.guard._results import Affected, Reason, Violation


@dataclass(frozen=True)
class Geometry:
    num_pages: int
    page_size: int
    reserved_pages: frozenset[int]
    window: int | None
    ring_size: int | None

    def is_usable(self, page: int) -> bool:
        return 0 <= page < self.num_pages and page not in self.reserved_pages


def _pages_touched(
    geometry: Geometry, batch: Batch, row: int, cached: int, new: int
) -> tuple[list[int], int]:
    """The cache's page at each position that a step reads or writes, and how many of those it reads.

    They come oldest first, with -1 where there is none.
    """
    size, table = geometry.page_size, batch.block_table[row].long().cpu()
    room = len(table) * size
    first = max(cached - geometry.window, 0) if geometry.window else 0
    if batch.ring_starts is not None and (ring := geometry.ring_size):
        start = int(batch.ring_starts[row]) % ring
        cells = (start + torch.arange(min(cached + new, ring, room))) % ring
    else:
        cells = torch.arange(min(first, room), min(cached + new, room))
    cells = cells[cells < room]
    pages = table[cells // size]
    if batch.window_map is not None:
        mapping = batch.window_map.long().cpu()
        slots = pages * size + cells % size
        valid = (pages >= 0) & (pages < len(mapping)) & (slots < len(mapping))
        pages = torch.where(valid, mapping[slots * valid] // size, -1)
    return pages.tolist(), cached - first


def _first_suspect(violation: Violation) -> int:
    """A broken link may be the fault of the slot before it, and without history of all before that."""
    return 0 if violation.reasons == Reason.CHAIN else violation.position or 0


def find_affected(violations: list[Violation], batch: Batch, geometry: Geometry) -> Affected:
    if not violations:
        return Affected(requests=frozenset(), pages=frozenset())
    pages = {v.page for v in violations if v.page is not None}
    damaged = set(filter(geometry.is_usable, pages))
    # Any request may write to a reserved page. All that read one share a report, which names only one of them.
    unreadable = damaged | geometry.reserved_pages
    requests = {v.request for v in violations if v.request is not None}
    cached = batch.prefix_lens.clamp(min=0).tolist()
    new = [0] * len(cached) if batch.query_starts is None else batch.query_starts.diff().clamp(min=0).tolist()
    ids = range(len(cached)) if batch.request_ids is None else batch.request_ids.tolist()
    for row, (request, *lengths) in enumerate(zip(ids, cached, new, strict=True)):
        held, read = _pages_touched(geometry, batch, row, *lengths)
        starts = [i for i, page in enumerate(held) if page in (unreadable if i < read else damaged)][:1]
        # Without a window, index and position agree. With one, all of it may follow the fault.
        starts += [0 if geometry.window else _first_suspect(v) for v in violations if v.request == request]
        if starts:
            requests.add(request)
            pages.update(held[0 if batch.ring_starts is not None else min(starts) :])
    return Affected(requests=frozenset(requests), pages=frozenset(filter(geometry.is_usable, pages)))
