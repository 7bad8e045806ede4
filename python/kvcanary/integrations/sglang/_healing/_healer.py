"""From a finding to its end: a closer look, one decision for all ranks, and carrying it out."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kvcanary.engine._report import Report, merge
from kvcanary.engine._supervisor import Decision, Supervisor
from kvcanary.integrations.sglang._healing._checks import Checks, Holding, Result
from kvcanary.integrations.sglang._healing._dates import refine
from kvcanary.integrations.sglang._healing._hicache import HiCache
from kvcanary.integrations.sglang._healing._requests import Requests
from kvcanary.integrations.sglang._healing._sweep import Sweep
from kvcanary.integrations.sglang._healing._tree import NODES, Tree


class Healer:
    def __init__(
        self,
        supervisor: Supervisor,
        checks: Checks,
        requests: Requests,
        tree: Tree,
        sweep: Sweep,
        hicache: HiCache | None,
    ) -> None:
        self._supervisor, self._checks, self._requests = supervisor, checks, requests
        self._tree, self._sweep, self._hicache = tree, sweep, hicache

    def look_closer(self, results: list[Result], running: Iterable[Any]) -> list[Report | None]:
        """Adds the results of all other checks, and of an audit of all that runs. Returns this rank's reports.

        A step finds only the slots that it samples, and so neither all the damage nor all who read it.
        """
        if self._supervisor.acts:
            self._checks.send_audits()
            self._checks.audit([self._checks.holding(request) for request in running], clears=True)
            results += self._checks.results()
            holdings = [holding for result in results for holding in result.holdings]
            refine([result.report for result in results if result.report], holdings)
        return [result.report for result in results]

    def decide(
        self,
        results: Sequence[Result],
        reports_by_rank: Sequence[Sequence[Report | None]],
        running: dict[str, Any],
        unprocessed: Sequence[tuple[Any, Any]],
    ) -> None:
        whole = Report()
        holdings: dict[str, list[Holding]] = {}
        for result, reports in zip(results, zip(*reports_by_rank, strict=True), strict=True):
            whole = merge([whole, *reports]) or whole
            for holding in result.holdings:
                holdings.setdefault(name := holding.request.rid, []).append(holding)
                if result.clears and name not in whole.requests:
                    self._supervisor.audited(name, result.step)
        whole.step = self._checks.rank.steps
        whole.violations.sort(key=lambda each: each[2].position or 0)
        if self._supervisor.acts:
            self._prepare(whole, holdings)
        paths = {
            name: [node for each in held for node in self._tree.path(each.request, each.published)]
            for name, held in holdings.items()
        }
        decision = self._supervisor.judge(whole, whole.step, lambda name: paths.get(name, ())) or Decision()
        if self._supervisor.acts:
            for name in [*decision.heal, *decision.fail]:
                running.pop(name, None)
            self._carry_out(decision, holdings, unprocessed, self._sweep.nodes_with(whole.violations))

    def _prepare(self, report: Report, holdings: Mapping[str, Sequence[Holding]]) -> None:
        for name, held in holdings.items():
            if not self._requests.can_recompute(held[-1].request):
                self._supervisor.forbid_recompute(name)
            if damage := report.requests.get(name):
                for each in held:
                    self._tree.split(each.request, min(damage.position, each.published))

    def _carry_out(
        self,
        decision: Decision,
        holdings: Mapping[str, Sequence[Holding]],
        unprocessed: Sequence[tuple[Any, Any]],
        swept: set[int],
    ) -> None:
        for name in decision.heal:
            self._requests.recompute(holdings[name][-1].request, unprocessed)
        for name, cause in decision.fail.items():
            self._requests.fail(
                holdings[name][-1].request, cause, is_unfit=self._supervisor.weights_are_damaged
            )
        bad = {block.id for block in decision.evict if block.pool == NODES} | swept
        gone_to_host = any(
            each.published > position
            for name, position in decision.positions.items()
            for each in holdings.get(name, ())
        )
        if bad or gone_to_host:
            self._evict(bad)
        for name in decision.heal:
            last = holdings[name][-1]
            if any(node in decision.evict for _, node in self._tree.path(last.request, last.published)):
                self._requests.bypass_cache(last.request)
        for block in decision.retire:
            self._supervisor.events.worn_out(block, retired=False)

    def _evict(self, nodes: set[int]) -> None:
        if self._hicache is None:
            self._tree.evict(nodes)
            return
        self._hicache.settle()
        # A node cannot go while it has children on the host. One that has a copy there is only demoted.
        self._hicache.drop_host_copies()
        self._tree.evict(nodes)
        self._hicache.drop_host_copies()
        if not self._hicache.drop_storage():
            self._supervisor.events.kept_outside("HiCache's storage")
