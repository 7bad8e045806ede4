"""Guards beside each other, in other processes, and over memory that has moved or gone."""

import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode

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


@pytest.mark.parametrize(
    "move",
    [torch.Tensor.share_memory_, lambda k: k.resize_(9999, 16, 48), lambda k: k.untyped_storage().resize_(0)],
)
@pytest.mark.parametrize("during_step", [False, True])
def test_a_source_whose_memory_moved_is_named(move, during_step):
    k = torch.ones(999, 16, 48)
    guard, batch = Guard({"v": k.clone(), "k": k}), calls.prefill("cpu", [998], 16)
    guard.record(batch)
    message = "source 'k': its memory has moved"
    if during_step:
        with pytest.raises(RuntimeError, match=message):
            calls.verdict(guard, calls.reading("cpu", ([998], 16)), lambda: move(k), audit=[True])
    else:
        move(k)
    for call in (guard.verify, guard.record, guard.audit, lambda _: guard.audit_pages([998])):
        with pytest.raises(RuntimeError, match=message):
            call(batch)


class Wrapper(torch.Tensor):
    """Like a DTensor, it has sizes and no memory of its own."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


def slices_without_memory(*shape):
    with FakeTensorMode():
        yield torch.zeros(9, *shape, dtype=torch.int64)[1]
    strides = torch.empty(shape).stride()
    yield torch.Tensor._make_wrapper_subclass(Wrapper, shape, strides, 64, dtype=torch.int64)
    freed = torch.zeros(9, *shape, dtype=torch.int64)[1]
    freed.untyped_storage().resize_(0)
    yield freed
    shrunk = torch.zeros(9, *shape, dtype=torch.int64)[1]
    shrunk.untyped_storage().resize_(8)
    yield shrunk


def test_a_slice_of_a_tensor_without_memory_is_named():
    for source in list(slices_without_memory(4, 16)):
        with pytest.raises(ValueError, match="source 'k': expected"):
            Guard({"k": source})
    guard, batch = Guard({"k": torch.ones(4, 16)}), calls.reading("cpu", ([1], 0))
    for batch.prefix_lens in list(slices_without_memory(1)):
        with pytest.raises(ValueError, match="prefix_lens: expected"):
            guard.verify(batch)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickling_is_refused(guard, device, protocol):
    with guard.step(calls.prefill(device, [3], 16)) as step:
        pass
    for thing in (guard, step):
        with pytest.raises(TypeError):
            pickle.dumps(thing, protocol)


FORK_DURING_CALLS = """
import os, signal, threading, torch, kvcanary
torch.set_num_threads(1)
guard, order = kvcanary.Guard({"k": torch.ones(4096, 1, 1024)}), torch.arange(4096)
new = {"query_starts": order[:2] * 4096, "tokens": order, "positions": order, "slots": order}
guard.record(kvcanary.Batch(block_table=order[None], prefix_lens=order[:1], **new))
def audit():
    while not stop.is_set():
        guard.audit_pages(order)
stop, thread = threading.Event(), threading.Thread(target=audit)
thread.start()
codes = []
for _ in range(5):
    stop.wait(0.01)
    if (child := os.fork()) == 0:
        signal.alarm(5)
        before = guard.stats().bytes_checked
        guard.audit_pages(order)
        os._exit(bool(guard.drain()) or guard.stats().bytes_checked - before != 2**24)
    codes.append(os.waitpid(child, 0)[1])
stop.set()
print(codes)
"""


def test_a_child_forked_during_a_call_can_use_the_guard():
    result = subprocess.run(
        [sys.executable, "-c", FORK_DURING_CALLS], capture_output=True, text=True, timeout=120
    )
    assert result.stdout == "[0, 0, 0, 0, 0]\n", result.stderr
