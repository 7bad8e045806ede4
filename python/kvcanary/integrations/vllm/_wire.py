"""What passes between the scheduler and the workers, inside vLLM's own messages."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, NamedTuple

from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from kvcanary.engine._prefixes import Load
from kvcanary.engine._report import Report, merge


class Coverage(NamedTuple):
    """A worker's answer at start-up."""

    groups: list[int]
    """vLLM's numbers of the cache groups that are guarded."""
    layers: list[int]
    unguarded: list[str]
    nbytes: int
    state_layers: list[int]
    sealed: int


class Arrival(NamedTuple):
    """What only the scheduler knows of a request that starts or resumes."""

    identity: int
    content: list[int] | None
    """Its tokens with content ids in place of placeholders, if it has any."""


class Move(NamedTuple):
    group: int
    """Its place among the guarded ones."""
    blocks: list[int]
    places: list[int]
    """Where each block is on the host."""


class Moves(NamedTuple):
    """The blocks that a connector has offloaded, and those that it starts to bring back."""

    stores: list[Move]
    loads: list[Move]


class Orders(NamedTuple):
    """Rides on a SchedulerOutput, as `kvcanary`. Steps without it, such as warm-ups, are not checked."""

    step: int
    """The number of the last check that it asks for."""
    arrivals: dict[str, Arrival]
    loads: list[Load]
    moves: Moves | None = None


class ReportingOutput(ModelRunnerOutput):  # type: ignore[misc]
    """ModelRunnerOutput has slots, and so no room for anything of ours."""

    __slots__ = ("reports",)
    reports: list[Report]


def with_reports(output: Any, reports: list[Report]) -> ReportingOutput:
    result = ReportingOutput(**{field.name: getattr(output, field.name) for field in fields(output)})
    result.reports = reports
    return result


class Pending(AsyncModelRunnerOutput):  # type: ignore[misc]
    """A remote call's result, which vLLM waits for beside the worker's loop. `inner` is one that it wraps."""

    def __init__(self, wait: Callable[[], Any], inner: Any = None) -> None:
        self._wait, self._inner = wait, inner

    def get_output(self) -> Any:
        return self._wait()

    def get_kv_connector_output(self) -> Any:
        return self._inner and self._inner.get_kv_connector_output()


class _AllRanks:
    """An executor hears from every rank only if it has an aggregator. This one goes around a connector's."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def aggregate(self, outputs: list[Any], output_rank: int = 0) -> Any:
        reports = [
            report for output in outputs if type(output) is ReportingOutput for report in output.reports
        ]
        if reports:
            steps = sorted({report.step for report in reports})
            merged = [merge(report for report in reports if report.step == step) for step in steps]
            # In place, since another aggregator may follow.
            outputs[output_rank] = with_reports(outputs[output_rank], list(filter(None, merged)))
        return outputs[output_rank] if self._inner is None else self._inner.aggregate(outputs, output_rank)


def gather_from_all_ranks(executor: Any) -> None:
    executor.kv_output_aggregator = _AllRanks(executor.kv_output_aggregator)
