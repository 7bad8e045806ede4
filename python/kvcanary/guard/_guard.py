from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from kvcanary import _native
from kvcanary._arguments import INT32_MAX, expect_integer, expect_names, integers
from kvcanary.guard._affected import find_affected
from kvcanary.guard._alerts import CoverageWatch, OnViolation, make_handler
from kvcanary.guard._batch import Batch
from kvcanary.guard._decode import Entry, decode
from kvcanary.guard._export import ExportFormat
from kvcanary.guard._heads import split_by_head
from kvcanary.guard._inbox import Inbox
from kvcanary.guard._indices import Indices, as_tensor
from kvcanary.guard._memory import allocate
from kvcanary.guard._results import Affected, Stats, Violation
from kvcanary.guard._self_test import self_test
from kvcanary.guard._step import Step
from kvcanary.ops import VerifyPlan

# A copy or an export takes memory for each slot that it names. It may name as many as the cache has, or this many.
_SLOTS_ALWAYS_ALLOWED = 2**20


def _positive_or_none(name: str, value: int | None) -> int:
    """The native module spells None as 0."""
    if value is not None:
        expect_integer(value, name, 1, INT32_MAX)
    return 0 if value is None else value


class Guard:
    """Keeps a record of every slot in a paged KV cache, and checks the cache against them.

    Calls run on the current stream, and those on one Guard must be ordered. `step`, `verify`, `record` and
    `audit` neither wait nor allocate on the device, and can be captured in a CUDA graph.

    Args:
        sources: live views `[num_pages, page_size, ...]` by name, of any dtype and strides, on one device.
        reserved_pages: where the engine dumps padding.
        scrub_period: a page's bytes are hashed again within this many steps that read it.
            None switches the scrub off.
        on_violation: "log", "raise", or a callable that takes one Violation. Acts in `poll` and `drain`.
        window: for sliding-window layers, how many cached tokens a step reads.
        ring_size: the cells in a request's ring, if `Batch.ring_starts` is used and they are more than `window`.
        check_padding: have each step look for NaN and Inf in reserved pages and the unused ends of last pages.
        check_stale_bytes: report a slot that got another token and kept all its bytes.
        log_capacity: how many different violations can wait for a `poll`.
        heads: for each source whose axis 2 is its heads, their numbers in the whole model. Each head is then a
            source of its own, and exports can be split and joined between tensor-parallel sizes.
    """

    def __init__(
        self,
        sources: Mapping[str, torch.Tensor],
        *,
        reserved_pages: Iterable[int] = (),
        scrub_period: int | None = 128,
        on_violation: OnViolation = "log",
        window: int | None = None,
        ring_size: int | None = None,
        check_padding: bool = False,
        check_stale_bytes: bool = True,
        log_capacity: int = 1024,
        heads: Mapping[str, Iterable[int]] | None = None,
    ) -> None:
        expect_names(sources, "sources")
        self._inbox = Inbox(make_handler(on_violation))
        reserved = set(integers(reserved_pages, "reserved_pages").tolist())
        first = next(iter(sources.values()))
        views, columns = split_by_head(sources, heads)
        self._native = _native.Guard(
            views,
            sorted(reserved),
            _positive_or_none("scrub_period", scrub_period),
            _positive_or_none("window", window),
            _positive_or_none("ring_size", ring_size),
            log_capacity,
            bool(check_padding),
            bool(check_stale_bytes),
            allocate,
        )
        self._names = tuple(views)
        ends = {source: index + 1 for index, (source, _) in enumerate(columns)}
        self._columns_of = {name: range(ends.get(at - 1, 0), ends[at]) for at, name in enumerate(sources)}
        self._device = first.device
        self._num_pages, self._page_size = first.shape[:2]
        self._most_slots = max(self._num_pages * self._page_size, _SLOTS_ALWAYS_ALLOWED)
        self._format = ExportFormat(sources, columns, self._names)
        self._watch = CoverageWatch()
        self_test(self._device)

    @property
    def nbytes(self) -> int:
        """The memory that records and side tables take on the cache's device."""
        return self._native.nbytes

    def step(self, batch: Batch, *, audit: torch.Tensor | None = None) -> Step:
        """One step of the engine, as a context manager around its forward.

        Records are checked beside the forward, and bytes beside whatever follows it.

        Args:
            audit: bool `[R]`, true for a request whose every byte is to be checked, such as a cache hit.
        """
        return Step(self._native, batch, audit)

    def verify(self, batch: Batch) -> None:
        """Before the forward: check every record that it will read, and this step's share of the bytes."""
        self._native.verify(batch)

    def record(self, batch: Batch) -> None:
        """After the forward: check the new tokens, and store their records and digests."""
        self._native.record(batch)

    def audit(self, batch: Batch) -> None:
        """Check every record and byte under `prefix_lens` now: at a cache hit, after a transfer, at finish."""
        self._native.audit(batch)

    def sweep(self, plan: VerifyPlan) -> None:
        """Check the record and bytes of every entry in a plan, such as one for a whole prefix tree."""
        self._native.sweep(plan)

    def audit_pages(self, pages: Indices, num_tokens: int | None = None) -> None:
        """Check the bytes of pages that no request holds: all their recorded slots, or the first `num_tokens`."""
        listed = self._pages("pages", pages, most_slots=INT32_MAX)
        self._native.audit_pages(listed, self._count(listed, num_tokens), num_tokens is None)

    def compare_pages(
        self, pages: Indices, sources: Collection[str], num_tokens: int | None = None
    ) -> torch.Tensor:
        """Bool, on the device: true for each page whose bytes in these sources are not as recorded, or unrecorded.

        For a load that goes on during the forward: call it inside the step, just before a layer reads the pages.
        It never waits, and logs nothing.
        """
        listed = self._pages("pages", pages, most_slots=INT32_MAX)
        count, runs = self._count(listed, num_tokens), self._runs_of(sources)
        differs = torch.zeros(len(listed), dtype=torch.bool, device=self._device)
        for run in runs:
            self._native.compare_pages(listed, count, run.start, len(run), differs)
        return differs

    def free_pages(self, pages: Indices) -> None:
        """Note that pages were evicted for good, so that a later read of them is reported."""
        listed = self._pages("pages", pages, most_slots=INT32_MAX)
        self._native.free_pages(listed, self._count(listed, None))

    def copy_pages(self, source: Indices, target: Indices) -> None:
        """Follow the engine's `cache[target] = cache[source]`, as in a fork."""
        self._copy(
            self._pages("source", source), self._pages("target", target, distinct=True), are_pages=True
        )

    def copy_slots(self, source: Indices, target: Indices) -> None:
        """The same for single slots, as in the move of a speculative tree's accepted path. -1 is padding."""
        valid = range(-1, self._num_pages * self._page_size)
        self._copy(
            as_tensor("source", source, valid, self._most_slots, self._device),
            as_tensor("target", target, valid, self._most_slots, self._device, distinct=True),
            are_pages=False,
        )

    def export_pages(
        self, pages: Indices, num_tokens: int | None = None, *, heads: Iterable[int] | None = None
    ) -> torch.Tensor:
        """The records of these pages, or of their first `num_tokens` slots, as a uint8 CPU tensor. Waits.

        Args:
            heads: leave out the digests of all others.
        """
        listed, columns = self._pages("pages", pages), self._format.choose(heads)
        rows = self._new_rows(self._count(listed, num_tokens))
        self._native.gather(listed, True, False, rows)
        return self._format.pack(rows, columns)

    def restore_pages(self, pages: Indices, export: torch.Tensor | Sequence[torch.Tensor]) -> None:
        """Give pages the records in `export`. One that is truncated, damaged or foreign raises and changes nothing.

        A Guard with `heads` takes its own from the export, or from a list of several ranks' exports.
        """
        rows = self._format.unpack(export)
        listed = self._pages("pages", pages, distinct=True)
        if len(listed) != (needed := -(-len(rows) // self._page_size)):
            raise ValueError(
                f"pages: expected {needed} for the export's {len(rows)} tokens, got {len(listed)}"
            )
        # The rest of the last page must not keep its previous owner's records.
        self.free_pages(listed[-1:])
        self._native.scatter(listed, True, False, rows.to(self._device))

    def poll(self) -> list[Violation]:
        """Take the violations that have reached the host. Never waits."""
        return self._poll(last=False)

    def drain(self) -> list[Violation]:
        """Wait for the device, then `poll`."""
        self._settle()
        return self._poll(last=True)

    def stats(self, *, wait: bool = True) -> Stats:
        """The counters. With `wait=False` it touches no device, suits any thread, and may lag by 31 calls."""
        if wait:
            self._settle()
        counters = self._native.stats()
        # An engine that stops at a violation makes no further call to refresh the host's copy.
        counters["violations_found"] = max(counters["violations_found"], self._inbox.polled)
        return Stats(**counters)

    def affected(self, violations: Iterable[Violation], batch: Batch) -> Affected:
        """What to drop: each request of `batch` that holds a damaged page, and its pages from there on. Waits."""
        return find_affected(self._native, list(violations), batch)

    def _poll(self, *, last: bool) -> list[Violation]:
        self._native.take(self._inbox.entries)
        self._watch.update(*self._native.progress())
        return self._inbox.deliver(self._decode, last=last)

    def _decode(self, entries: list[Entry]) -> list[Violation]:
        return decode(entries, self._names, self._page_size)

    def _settle(self) -> None:
        if self._device.type == "cuda":
            # The whole device, since a graph may have replayed the calls on any stream.
            torch.cuda.synchronize(self._device)
            self._native.publish_stats()
            torch.cuda.current_stream(self._device).synchronize()

    def _pages(
        self, name: str, pages: Indices, *, distinct: bool = False, most_slots: int = 0
    ) -> torch.Tensor:
        most = (most_slots or self._most_slots) // self._page_size
        return as_tensor(name, pages, range(self._num_pages), most, self._device, distinct=distinct)

    def _runs_of(self, sources: Collection[str]) -> list[range]:
        """Their columns, with neighbours joined so that they take one launch."""
        if isinstance(sources, str) or not isinstance(sources, Collection):
            raise TypeError(f"sources: expected a collection of names, got {type(sources).__name__}")
        runs: list[range] = []
        for name in sources:
            if not isinstance(name, str) or (run := self._columns_of.get(name)) is None:
                raise ValueError(f"sources: expected names that this Guard was given, got {name!r}")
            runs.append(range(runs.pop().start, run.stop) if runs and runs[-1].stop == run.start else run)
        if not runs:
            raise ValueError("sources: expected at least one name, got none")
        return runs

    def _count(self, pages: torch.Tensor, num_tokens: int | None) -> int:
        room = len(pages) * self._page_size
        if num_tokens is not None:
            expect_integer(num_tokens, "num_tokens", 0, room)
        return room if num_tokens is None else num_tokens

    def _new_rows(self, count: int) -> torch.Tensor:
        return torch.empty(count, self._format.row_words, dtype=torch.int64, device=self._device)

    def _copy(self, source: torch.Tensor, target: torch.Tensor, *, are_pages: bool) -> None:
        if len(source) != len(target):
            raise ValueError(f"target: expected {len(source)} indices, like source, got {len(target)}")
        count = self._count(source, None) if are_pages else len(source)
        rows = self._new_rows(count)
        self._native.gather(source, are_pages, True, rows)
        if not are_pages and target.device == source.device:  # the native call refuses another device by name
            target = target.masked_fill(source == -1, -1)
        self._native.scatter(target, are_pages, True, rows)
