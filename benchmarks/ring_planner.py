"""The ring planner beside SGLang 1.0.1's, with the lengths on the device."""

from collections.abc import Iterator

import torch

from benchmarks import peer, timing
from benchmarks.report import Row
from benchmarks.ring_case import RingCase

# (requests, tokens in each): the speed-up to reach in a prefill.
TARGETS = {(1, 4): 1, (32, 4): 1, (1024, 4): 3, (1, 4096): 1, (256, 64): 1, (1024, 64): 3, (1, 65536): 3}


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    for ratio, ring_size in ((4, 16), (128, 256)):
        for (requests, tokens), speedup in TARGETS.items():
            extend = torch.full((requests,), tokens)
            case = RingCase(
                peer.ring_planner(), extend, extend + torch.randint(4097, (requests,)), ratio, ring_size
            )
            case.compare()
            times = map(timing.device_time, (case.our_prefill, case.their_prefill))
            yield Row(f"prefill at ratio {ratio}, {requests} x {tokens}", *times, speedup)
            if tokens == 4:
                times = map(timing.device_time, (case.our_decode, case.their_decode))
                yield Row(f"decode at ratio {ratio}, {requests} x 1", *times, 1)
