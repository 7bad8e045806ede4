"""Guards beside each other, and after the caller has let go of its tensors."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import canary_calls
import guard_calls as calls
from kvcanary import Guard


def test_a_guard_keeps_its_cache_alive(device):
    cache = canary_calls.random_bytes(64, 16, 4096, device=device)
    guard = Guard({"k": cache})
    guard.record(calls.prefill(device, range(64), 16))
    cache.set_()
    del cache
    gc.collect()
    squatters = [torch.zeros(64 * 16 * 4096, dtype=torch.uint8, device=device) for _ in range(4)]
    guard.audit_pages(range(64))
    assert (guard.drain(), guard.stats().bytes_checked) == ([], squatters[0].nbytes)


@pytest.mark.repetitive
def test_guards_on_their_own_threads_and_streams(device):
    def serve(slot):
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            cache = canary_calls.random_bytes(64, 16, 2048, device=device, seed=slot)
            guard = Guard({"k": cache}, scrub_period=1)
            guard.record(calls.prefill(device, range(64), 16))
            cache.view(1024, -1)[slot, 0] ^= 1
            batch = calls.reading(device, (range(64), 1024))
            for _ in range(20):
                guard.verify(batch)
            return [(v.slot, v.count) for v in guard.drain()]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(serve, [5, 500, 1000])) == [[(5, 20)], [(500, 20)], [(1000, 20)]]
