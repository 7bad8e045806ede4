"""From prefill to decode. A manifest of the pages goes in `kv_transfer_params`, and is checked as they arrive.

A client can put anything there. So the request waits for that check, before its pages are read, cached or offloaded,
and whatever comes of it concerns no other request.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kvcanary.engine._fuse import Fuse
from kvcanary.engine._groups import Block
from kvcanary.engine._hooks import Hooks
from kvcanary.engine._manifest import Manifest, decode, hash_tokens, stack_digests
from kvcanary.engine._prefixes import Load, Prefix
from kvcanary.engine._report import Report
from kvcanary.engine._results import without_slot
from kvcanary.engine._run_digests import RUN
from kvcanary.guard._results import Reason
from kvcanary.integrations.vllm._blocks import Blocks, Tables
from kvcanary.integrations.vllm._carrier import RankFacts

Original = Callable[..., Any]
Digest = Callable[[Prefix | Load, Callable[[Report], None]], None]
"""Asks all ranks for digests. The callable gets their report, before that of any later audit is judged."""
JudgeArrival = Callable[[Any, int, Report], None]
"""Gets a request, where its load starts, and the counts and findings of that load."""

_KEY = "kvcanary"
_MOST_VIOLATIONS = 16


def _transfer_of(params: dict[str, Any]) -> bytes | None:
    engine, request = params.get("remote_engine_id"), params.get("remote_request_id")
    if isinstance(engine, str) and isinstance(request, str):
        return f"{engine}\0{request}".encode(errors="replace")
    return None


def withdraw_manifest(output: Any) -> None:
    """It describes the bytes as they are, and so must not leave with a request that has been found damaged."""
    (output.kv_transfer_params or {}).pop(_KEY, None)


@dataclass
class _Incoming:
    request: Any
    start: int
    manifest: Manifest
    is_adopted: bool = False


class Handoffs:
    def __init__(
        self,
        scheduler: Any,
        connectors: Sequence[Any],
        ranks: Sequence[RankFacts],
        blocks: Blocks,
        fuse: Fuse,
        start_of: Callable[[str], int],
        digest: Digest,
        judge: JudgeArrival,
    ) -> None:
        """`connectors` are those that read a request's blocks straight from its peer, and keep their bytes."""
        self._scheduler, self._ranks, self._blocks, self._fuse = scheduler, ranks, blocks, fuse
        self._start_of, self._digest, self._judge = start_of, digest, judge
        self._incoming: dict[str, _Incoming] = {}
        self._hooks = Hooks()
        wrap = self._hooks.wrap
        wrap(scheduler, "_connector_finished", self._finished)
        wrap(scheduler, "_update_from_kv_xfer_finished", self._transfers_ended)
        wrap(scheduler, "_handle_blocked_waiting_request", self._may_go_on)
        for connector in connectors:
            wrap(connector, "update_state_after_alloc", self._allocated)

    def take(self, request_id: str) -> bool:
        """Forgets the request. Returns whether its load has been adopted and counted here."""
        incoming = self._incoming.pop(request_id, None)
        return incoming is not None and incoming.is_adopted

    def _finished(self, original: Original, request: Any) -> Any:
        result = original(request)
        if (params := result[1]) and params.get("do_remote_prefill"):
            self._fuse.run(self._describe, request, params)
        return result

    def _describe(self, request: Any, params: dict[str, Any]) -> None:
        """The output that has `params` is held for the request's audit, which comes after the digests."""
        length = min(request.num_computed_tokens, request.num_prompt_tokens)
        if not length or (transfer := _transfer_of(params)) is None:
            return
        tokens = hash_tokens(request.all_token_ids[:length])

        def attach(report: Report) -> None:
            digests = stack_digests(report.digests, length)
            params[_KEY] = Manifest(self._ranks[0].layout, length, tokens, digests).encode(transfer)

        self._digest(self._blocks.prefix(request, self._blocks.tables(request.request_id), length), attach)

    def _allocated(self, original: Original, request: Any, blocks: Any, count: int) -> Any:
        if count:
            self._fuse.run(self._expect, request, count)
        return original(request, blocks, count)

    def _expect(self, request: Any, count: int) -> None:
        params, facts = request.kv_transfer_params, self._ranks[0]
        if _KEY not in params or (transfer := _transfer_of(params)) is None:
            return
        start = self._start_of(request.request_id)
        length, groups = start + count, len(facts.layers)
        if manifest := decode(params[_KEY], transfer, layout=facts.layout, groups=groups, length=length):
            self._incoming[request.request_id] = _Incoming(request, start, manifest)

    def _transfers_ended(self, original: Original, output: Any) -> None:
        original(output)
        for request_id in self._incoming.keys() & (output.finished_recving or ()):
            self._fuse.run(self._check, self._incoming[request_id])

    def _may_go_on(self, original: Original, request: Any) -> Any:
        incoming = self._incoming.get(request.request_id)
        if incoming is not None and not incoming.is_adopted and self._fuse.fault is None:
            return False
        return original(request)

    def _check(self, incoming: _Incoming) -> None:
        request = incoming.request
        if request.request_id in self._scheduler.failed_recving_kv_req_ids:
            del self._incoming[request.request_id]
            return
        tables = self._blocks.tables(request.request_id)
        load = self._blocks.load(request, tables, incoming.start, incoming.manifest.length)
        self._digest(load, functools.partial(self._compare, incoming, tables))

    def _compare(self, incoming: _Incoming, tables: Tables, adoption: Report) -> None:
        request, start, manifest = incoming.request, incoming.start, incoming.manifest
        if self._incoming.get(request.request_id) is not incoming:  # it was aborted
            return
        incoming.is_adopted = True
        arrived = stack_digests(adoption.digests, manifest.length)
        compared, differs = manifest.compare(arrived, self._ranks[0].heads)
        report = Report(adoption.step)
        if damage := adoption.requests.get(request.request_id):
            report.add_damage(request.request_id, damage)
        if manifest.tokens != hash_tokens(request.all_token_ids[: manifest.length]):
            self._add(report, request, Reason.TOKEN, 0, 0, start, None)
        for rank, group, run in np.argwhere(differs)[:_MOST_VIOLATIONS].tolist():
            (block,) = self._blocks.between(tables, run * RUN, run * RUN + 1, only=group)
            self._add(report, request, Reason.BYTES, rank, group, run * RUN, block)
        unverified: set[int] = set()
        compared[..., : start // RUN] = True  # they were not loaded
        for group, run in np.argwhere(~compared.all(0)).tolist():
            span = max(start, run * RUN), min(run * RUN + RUN, manifest.length)
            unverified.update(self._blocks.between(tables, *span, only=group))
        report.counts.update(pages_unverified=len(unverified), violations_found=len(report.violations))
        self._judge(request, start, report)

    def _add(
        self,
        report: Report,
        request: Any,
        reason: Reason,
        rank: int,
        group: int,
        position: int,
        page: int | None,
    ) -> None:
        """A digest stands for all layers and slots of its run, so it names none."""
        facts, block = self._ranks[rank], None if page is None else Block(0, page)
        violation = without_slot(reason, request.request_id, position, report.step)
        violation = replace(violation, page=page, key=position, layers=facts.layers[group])
        report.violations.append((rank, block, violation))
        evidence = facts.place._replace(group_layers=len(facts.layers[group]), origin="transferred")
        report.add_evidence((rank, block), evidence)
