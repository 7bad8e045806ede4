"""What lives as long as one cache's prefixes do, which may be over many runs of the engine's loop."""

import contextlib
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from kvcanary.engine._events import Events
from kvcanary.engine._fuse import Fuse
from kvcanary.engine._proof import writes_land_in
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._results import Findings
from kvcanary.engine._settings import Settings
from kvcanary.engine._supervisor import Supervisor
from kvcanary.engine._twins import Twins
from kvcanary.guard._guard import Guard
from kvcanary.integrations.transformers._layout import Group, Layout, refusal
from kvcanary.integrations.transformers._logits import LogitsTap
from kvcanary.integrations.transformers._weights import Driver, seal_weights

Exports = list[tuple[int, torch.Tensor]]
"""For each group, a number of pages and their records."""


def _prove(layout: Layout, cache: Any, group: Group) -> None:
    def write(slot: int) -> None:
        page, offset = divmod(slot, group.page_size)
        index = torch.tensor([page * group.page_stride + offset], device=group.first_view.device)
        for layer, views in group.layers.items():
            layout.store(
                cache, group, layer, [view.new_ones(view.shape[2:]) for view in views.values()], index
            )

    if not writes_land_in(group.sources.values(), layout.first_pages(cache, group), write, first_page=0):
        raise refusal(f"it does not store the layers {sorted(group.layers)} where their layout says")


def _twins(model: Any) -> Twins | None:
    """Only where this rank has all the embeddings. A subclass may be sharded or packed."""
    if type(getattr(model.get_input_embeddings(), "weight", None)) is not torch.nn.Parameter:
        return None
    return Twins(lambda: model.get_input_embeddings().weight)


class GuardedCache:
    """It does not refer to the processor, which holds it: a cycle would keep a dropped cache's memory."""

    def __init__(
        self,
        processor: Any,
        model: Any,
        layout: Layout,
        settings: Settings,
        findings: Findings,
        events: Events,
        driver: Driver,
    ) -> None:
        self.layout, self.supervisor = layout, Supervisor(settings.mode, findings, events)
        self._stream = processor.inputs_and_outputs.compute_stream
        ranks, twins = processor.distributed_helper, _twins(model)
        # One rank must not stop alone, so even under `raise` a fault waits until all ranks have heard of it.
        self.fuse = Fuse(settings.mode if ranks.tp_size == 1 else "log")
        self.is_off = False
        self.forwards = 0
        self.audits: deque[int] = deque(maxlen=4096)
        """The latest checks that were no forwards."""
        if processor.model_device.type == "cuda":
            torch.cuda.synchronize(processor.model_device)  # the cache was cleared on another stream
        with self.on_stream():
            try:
                self.groups = layout.groups(processor.cache)
                for group in self.groups:
                    _prove(layout, processor.cache, group)
            except (AttributeError, TypeError) as error:
                raise refusal(f"its cache has an unknown layout ({error})") from error
            rank, period, device = (
                ranks.tp_local_rank,
                settings.scrub_period,
                self.groups[0].first_view.device,
            )
            self.weights, sealed, unsealed = seal_weights(model, device, rank, period, driver)
            self.rank = RankGuard(
                self.groups, rank=rank, scrub_period=period, twins=twins, weights=self.weights
            )
        self.logits: LogitsTap = processor._kvcanary_logits
        layers = [layer for group in self.groups for layer in group.layers]
        unguarded = [] if twins else ["a store that is skipped in every layer"]
        if self.logits.obstacle is not None:
            unguarded.append(f"logits ({self.logits.obstacle})")
        events.started(
            settings.mode, layers, unguarded + unsealed, self.rank.nbytes, ranks.tp_size, sealed=sealed
        )

    @property
    def guards(self) -> list[Guard]:
        return self.rank.guards

    def on_stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def tables(self, request_id: str) -> list[list[int]]:
        return [group.table(request_id)[:] for group in self.groups]

    def export(self, tables: Sequence[Sequence[int]], length: int) -> Exports:
        exports = []
        with self.on_stream():
            for group, guard, table in zip(self.groups, self.guards, tables, strict=True):
                count = -(-min(length, group.ring_size or length) // group.page_size)
                pages = torch.tensor(table[:count], dtype=torch.int64, device=self.rank.device)
                exports.append((len(pages), guard.export_pages(pages)))
        return exports

    def restore(self, request_id: str, exports: Exports) -> None:
        with self.on_stream():
            for index, (group, (count, export)) in enumerate(zip(self.groups, exports, strict=True)):
                # A table that is too short is for the next audit to report.
                if len(pages := group.table(request_id)[:count]) == count:
                    listed = torch.tensor(pages, dtype=torch.int64, device=self.rank.device)
                    self.rank.restore_pages(index, listed, export)
