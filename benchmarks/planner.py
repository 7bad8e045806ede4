"""The compress planner beside SGLang's, at ratio 4 with overlap."""

import functools
from collections.abc import Callable, Iterator

import torch

from benchmarks import peer, timing
from benchmarks.report import Row
from kvcanary.compress import plan_prefill

# (requests, tokens in each): the speed-ups to reach on the device and on the host.
TARGETS = {(1, 16384): (3, 5), (256, 64): (5, 2.5), (4096, 4): (30, 2.5), (8, 131072): (40, 5)}


@functools.cache
def peer_planner() -> Callable[..., object]:
    peer.load()
    from sglang.jit_kernel.utils import load_jit

    name = "plan_compress_prefill"
    module = load_jit(name, cuda_files=["deepseek_v4/common.cuh"], cuda_wrappers=[(name, name)])
    return getattr(module, name)


def _sorted_rows(plan: torch.Tensor) -> torch.Tensor:
    # SGLang's device planner writes rows in no fixed order.
    words = plan.view(torch.int32)
    return words[words[:, 0].argsort()]


def _row(requests: int, tokens: int, device: str, speedup: float, longest_prefix: int = 0) -> Row:
    extend = torch.full((requests,), tokens)
    seq = extend + torch.randint(longest_prefix + 1, (requests,), generator=torch.Generator().manual_seed(0))
    on_gpu = device == "cuda"
    plans = torch.zeros(2, 2, requests * tokens, 16, dtype=torch.uint8, device=device)
    ours, theirs = (
        functools.partial(planner, extend.to(device), seq.to(device), *outputs, 4, True, on_gpu)
        for planner, outputs in zip((plan_prefill, peer_planner()), plans, strict=True)
    )
    counts = ours()
    assert counts == tuple(theirs())
    for mine, other, count in zip(*plans, counts, strict=True):
        assert torch.equal(_sorted_rows(mine[:count]), _sorted_rows(other[:count]))
    measure = timing.device_time if on_gpu else functools.partial(timing.host_time, calls=10, repeats=101)
    case = f"{'device' if on_gpu else 'host, unpadded'}, {requests} x {tokens}"
    case += ", after random prefixes" if longest_prefix else ""
    return Row(case, measure(ours), measure(theirs), speedup, bytes_moved=16 * sum(counts))


def rows() -> Iterator[Row]:
    for side, device in enumerate(("cuda", "cpu")):
        for shape, speedups in TARGETS.items():
            yield _row(*shape, device, speedups[side])
        yield _row(4096, 4, device, TARGETS[4096, 4][side], longest_prefix=4096)
