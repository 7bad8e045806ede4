"""How every figure is taken. All times are microseconds."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable

import torch

Work = Callable[[], object]


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    return torch.rand(2**27, device="cuda")


def capture(work: Work, pool: tuple[int, int] | None = None) -> torch.cuda.CUDAGraph:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        work()
    return graph


def replay_times(work: Work, repeats: int) -> list[float]:
    """The device time of each of `repeats` replays of `work` as a CUDA graph, with L2 flushed before each."""
    graph = capture(work)
    graph.replay()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        # A read leaves no dirty lines for the replay to write back, and lasts long enough to hide its launch.
        _larger_than_l2().max()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1000 for start, end in events]


def device_time(work: Work, repeats: int = 51) -> float:
    return statistics.median(replay_times(work, repeats))


def added_time(
    work: Work, baseline: Work, precision: float, most_seconds: float = 8
) -> tuple[float, float, float]:
    """What a graph of `work` takes beyond one of `baseline`, the standard error of that, and the baseline's time.

    They take turns, in the order ABBA, which cancels a drifting clock, until the error is under `precision`.
    """
    pool = torch.cuda.graph_pool_handle()
    graphs = capture(work, pool), capture(baseline, pool)
    differences: list[float] = []
    deadline = time.monotonic() + most_seconds
    while True:
        order = [1] + [0, 1, 1, 0] * 4  # the first keeps the GPU busy while the rest are launched
        events = [torch.cuda.Event(enable_timing=True) for _ in order]
        for index, event in zip(order, events, strict=True):
            graphs[index].replay()
            event.record()
        torch.cuda.synchronize()
        times = [start.elapsed_time(end) * 1000 for start, end in itertools.pairwise(events)]
        differences += [(times[i] + times[i + 3] - times[i + 1] - times[i + 2]) / 2 for i in range(0, 16, 4)]
        low, middle, high = statistics.quantiles(differences)
        error = 0.93 * (high - low) / len(differences) ** 0.5  # of a median, from the quartiles
        if (len(differences) >= 32 and error < precision) or time.monotonic() > deadline:
            return middle, error, times[1]


def host_time(work: Work, calls: int = 100, repeats: int = 21, before: Work = lambda: None) -> float:
    """The median wall time of one call, in bursts too short to fill the GPU's launch queue.

    `before` runs ahead of each burst, untimed.
    """
    work()
    means = []
    for _ in range(repeats):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        before()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        means.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(means)


@functools.cache
def streaming_bandwidth() -> float:
    """Bytes a second, read plus written, of an in-place pass over 4 GiB."""
    data = torch.rand(2**30, device="cuda")
    return 2 * data.nbytes / device_time(data.neg_, repeats=11) * 1e6
