"""The worker's half: one rank's Guards, and the checks that an adapter asks of them."""

from collections.abc import Sequence

import torch

from kvcanary.engine._check import Check
from kvcanary.engine._evidence import Origin
from kvcanary.engine._groups import LayerGroup
from kvcanary.engine._logits import RankLogits
from kvcanary.engine._prefixes import Load, Prefix, adoption_batch, audit_batches, sweep_plan
from kvcanary.engine._report import Report
from kvcanary.engine._reporter import Reporter
from kvcanary.engine._settings import ScrubPeriod
from kvcanary.engine._states import RankStates, StateGroup
from kvcanary.engine._twins import Twins
from kvcanary.engine._upload import upload
from kvcanary.engine._weights import RankWeights
from kvcanary.guard._batch import Batch
from kvcanary.guard._guard import Guard

_SLOTS_PER_MOVE = 65536


def _default_period(group: LayerGroup) -> int:
    """Only what is found before a token leaves can be healed. For a page, that takes a row of each 16 tokens a step."""
    return 128 if group.is_drafters else min(128, 16 * len(group.layers))


class RankGuard:
    """Checks are numbered from 1, whether they are steps of the engine, audits or adoptions.

    `twins` is None where the embeddings cannot be read. Skipped stores are then not looked for.
    """

    def __init__(
        self,
        groups: Sequence[LayerGroup],
        *,
        rank: int,
        scrub_period: ScrubPeriod,
        twins: Twins | None,
        states: Sequence[StateGroup] = (),
        weights: RankWeights | None = None,
    ) -> None:
        self.groups, self.rank, self._twins, self._scrub_period = groups, rank, twins, scrub_period
        self.device = groups[0].first_view.device
        self._address = groups[0].first_view.data_ptr()
        self.guards = [self._make_guard(group) for group in groups]
        self.states = RankStates(states, rank) if states else None
        self.weights = weights
        self.logits = RankLogits(self.device, rank)
        self.steps = 0
        self.reporter = Reporter(groups, rank, twins)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.guards, self.states, self.weights) if part)

    def begin(
        self, request_ids: Sequence[str], batches: Sequence[Batch], audit: torch.Tensor | None
    ) -> Check:
        """Before a forward. Each group's batch has the requests in this order, and no `request_ids`."""
        self.steps += 1
        self.reporter.names[self.steps] = request_ids
        steps = [guard._native.begin(batch, audit) for guard, batch in zip(self.guards, batches, strict=True)]
        return Check(self, self.steps, steps, request_ids)

    def audit(self, prefixes: Sequence[Prefix]) -> Check:
        """Checks every byte, after all the steps that have begun. The blocks may be reused at once."""
        batches = audit_batches(self.groups, prefixes, self.device)
        everything = torch.ones(len(prefixes), dtype=torch.bool, device=self.device)
        return self.begin([prefix.request_id for prefix in prefixes], batches, everything).end().done()

    def adopt(self, load: Load) -> Check:
        """Records loaded positions as they are now, as if a forward had just written them. Not for rings."""
        batches = [adoption_batch(group, index, load, self.device) for index, group in enumerate(self.groups)]
        check = self.begin([load.prefix.request_id], batches, None).end().done()
        for index, batch in enumerate(batches):
            assert batch.slots is not None
            self._arrived(index, self._pages_of(index, batch.slots), "transferred")
        return check

    def copy_blocks(self, pool: int, source: Sequence[int], target: Sequence[int]) -> None:
        for index, group in enumerate(self.groups):
            if group.pool == pool:
                source_, target_ = upload([group.pages_of(source), group.pages_of(target)], self.device)
                self.guards[index].copy_pages(source_, target_)
                self._arrived(index, target_, "copied")
        if self.states:
            self.states.copy_blocks(pool, source, target)

    def restore_pages(self, index: int, pages: torch.Tensor, export: torch.Tensor) -> None:
        self.guards[index].restore_pages(pages, export)
        self._arrived(index, pages, "offloaded")

    def new_records(self, index: int, count: int, device: torch.device | str) -> torch.Tensor:
        """Room for so many slots' records, in a form that only this group's Guard can take back."""
        return torch.empty(count, self.guards[index]._format.row_words, dtype=torch.int64, device=device)

    def records(self, index: int, slots: torch.Tensor) -> torch.Tensor:
        """It never waits, and hashes nothing."""
        rows = self.new_records(index, len(slots), self.device)
        self.guards[index]._native.gather(slots.to(self.device), False, True, rows)
        return rows

    def restore_records(
        self, index: int, slots: torch.Tensor, rows: torch.Tensor, known: torch.Tensor
    ) -> None:
        """`rows` and `known` are on the host. A slot that is not `known` is left as it is."""
        rows_, known_ = upload([rows, known], self.device)
        targets = slots.to(self.device).masked_fill(known_ == 0, -1)
        self.guards[index]._native.scatter(targets, False, True, rows_.view(rows.shape))
        self._arrived(index, self._pages_of(index, targets), "offloaded")

    def sweep(self, index: int, stretches: Sequence[torch.Tensor], positions: Sequence[range]) -> None:
        """Checks slots that no request holds, in stretches of consecutive positions. `settle` has the findings."""
        self.guards[index].sweep(sweep_plan(stretches, positions, self.device))

    def follow_memory(self) -> None:
        """If the cache has come back at another address, new Guards take the records over. `settle` first."""
        if self._address == (address := self.groups[0].first_view.data_ptr()):
            return
        for index, (group, old) in enumerate(zip(self.groups, self.guards, strict=True)):
            new, (count, size) = self._make_guard(group), group.first_view.shape[:2]
            for pages in torch.split(
                torch.arange(count, device=self.device), max(_SLOTS_PER_MOVE // size, 1)
            ):
                new.restore_pages(pages, old.export_pages(pages))
            self.guards[index] = new
            self._arrived(index, slice(None), "offloaded")
        self._address = address
        self.reporter.follow_new_guards(self.steps)

    def settle(self) -> Report:
        """Waits for the device, for the exact counts. Every check's own report comes first."""
        return self.reporter.settle(self.steps, self.guards)

    def close(self) -> None:
        """Lets go of the cache's memory."""
        self.groups, self.guards, self.states, self.weights = (), [], None, None
        self.reporter.close()

    def _make_guard(self, group: LayerGroup) -> Guard:
        return Guard(
            group.sources,
            reserved_pages=group.reserved_pages,
            scrub_period=_default_period(group) if self._scrub_period == "auto" else self._scrub_period,
            window=group.window,
            ring_size=group.ring_size,
            check_stale_bytes=self._twins is not None and not group.is_drafters,
            on_violation=lambda _: None,  # `report` takes them
        )

    def _pages_of(self, index: int, slots: torch.Tensor) -> torch.Tensor:
        """Padding stays -1."""
        size = self.groups[index].first_view.shape[1]
        return slots if size == 1 else slots // size

    def _arrived(self, index: int, pages: torch.Tensor | slice, origin: Origin) -> None:
        self.reporter.inspectors[index].arrivals.note(pages, origin, self.steps)
