"""The Guards of one cache: one for each group of layers. They live as long as its cached prefixes do."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from typing import Any

import torch

from kvcanary.engine._results import EngineViolation
from kvcanary.engine._twins import Twins
from kvcanary.guard._batch import Batch
from kvcanary.guard._guard import Guard
from kvcanary.guard._results import Violation
from kvcanary.integrations.transformers._layout import Group, Layout, read_groups
from kvcanary.integrations.transformers._requests import Requests

_SLOTS_PER_MOVE = 65536


class CacheGuards:
    def __init__(self, layout: Layout, cache: Any, model: Any, scrub_period: int | None) -> None:
        self._twins = Twins(lambda: getattr(model.get_input_embeddings(), "weight", None))
        self.groups = read_groups(layout, cache)
        self._scrub_period = scrub_period
        self._counted: Counter[str] = Counter()
        self.steps = self._earlier_steps = 0
        self._address = self._first_view().data_ptr()
        self.device = self._first_view().device
        self.guards = [self._make_guard(group) for group in self.groups]

    def _first_view(self) -> torch.Tensor:
        return next(iter(self.groups[0].sources().values()))

    def _make_guard(self, group: Group) -> Guard:
        return Guard(
            group.sources(),
            reserved_pages=group.reserved_pages,
            scrub_period=self._scrub_period,
            window=group.window,
            on_violation=lambda _: None,  # `take` returns them, to be put in the engine's terms first
        )

    def follow_memory(self) -> None:
        """If the engine gave its memory up and got other memory back, new Guards take the records over."""
        if self._address == (address := self._first_view().data_ptr()):
            return
        for index, (group, old) in enumerate(zip(self.groups, self.guards, strict=True)):
            new = self._make_guard(group)
            every_page = torch.arange(len(next(iter(group.sources().values()))), device=self.device)
            for pages in torch.split(every_page, max(_SLOTS_PER_MOVE // group.page_size, 1)):
                new.restore_pages(pages, old.export_pages(pages))
            self.guards[index] = new
        self._address = address
        self._earlier_steps = self.steps
        self._counted.clear()

    @contextlib.contextmanager
    def step(self, batches: Sequence[Batch], reads: Sequence[Batch] | None) -> Iterator[None]:
        """Around a forward. `reads` describes the cache, where it holds more than the batches' `prefix_lens`."""
        self.steps += 1
        if reads is not None:
            for guard, batch in zip(self.guards, reads, strict=True):
                guard.verify(batch)
            yield
            for guard, batch in zip(self.guards, batches, strict=True):
                guard.record(batch)
            return
        with contextlib.ExitStack() as stack:
            steps = [
                stack.enter_context(g.step(batch)) for g, batch in zip(self.guards, batches, strict=True)
            ]
            yield
        for step in steps:
            step.done()

    def take(self, requests: Requests, *, wait: bool) -> list[EngineViolation]:
        taken = []
        for index, (group, guard) in enumerate(zip(self.groups, self.guards, strict=True)):
            holders: dict[tuple[int | None, int], frozenset[str]] = {}
            for violation in guard.drain() if wait else guard.poll():
                if self._twins.explain(violation):
                    self._counted["violations_found"] += violation.count  # so that it is no gain
                    continue
                step = self._earlier_steps + violation.step
                if (key := (violation.page, step)) not in holders:
                    holders[key] = requests.holders(index, *key)
                name = requests.name(violation.request)
                named = [layer for layer, views in group.layers.items() if views.keys() & violation.sources]
                plain = {field.name: getattr(violation, field.name) for field in fields(Violation)}
                plain["step"] = step
                taken.append(
                    EngineViolation(
                        **plain,
                        request_id=name,
                        layers=tuple(named or group.layers),
                        affected=tuple(sorted(holders[key] if name is None else holders[key] | {name})),
                    )
                )
        return taken

    def new_counts(self) -> Counter[str]:
        """What the counters have gained since the last call."""
        totals: Counter[str] = Counter()
        for guard in self.guards:
            totals.update(asdict(guard.stats(wait=False)))
        totals["steps"] //= len(self.guards)
        gained = totals.copy()
        gained.subtract(self._counted)
        self._counted = totals
        return gained

    def export(self, tables: Sequence[list[int]], length: int) -> list[tuple[int, torch.Tensor]]:
        """For each group, the number of pages that hold a request's `length` positions, and their records."""
        exports = []
        for group, guard, table in zip(self.groups, self.guards, tables, strict=True):
            count = -(-min(length, group.window or length) // group.page_size)
            pages = torch.tensor(table[:count], dtype=torch.int64, device=self.device)
            exports.append((len(pages), guard.export_pages(pages)))
        return exports

    def restore(self, request_id: str, exports: Sequence[tuple[int, torch.Tensor]]) -> None:
        for group, guard, (count, export) in zip(self.groups, self.guards, exports, strict=True):
            pages = torch.tensor(group.table(request_id)[:count], dtype=torch.int64, device=self.device)
            # A table that is too short is for the next audit to report.
            if len(pages) == count:
                guard.restore_pages(pages, export)
