"""A digest depends on a slot's logical bytes, and on nothing about how they are stored."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import canary_calls
import guard_calls as calls
import kvcanary
import oracle
from kvcanary import Reason

PAGES, PAGE_SIZE = 5, 7


def filled(shape, dtype, device, seed=0):
    """Random bytes that are finite in every float format."""
    count = torch.Size(shape).numel() * dtype.itemsize
    return (
        (canary_calls.random_bytes(count, device=device, seed=seed) & (1 if dtype == torch.bool else 0x37))
        .view(dtype)
        .view(shape)
    )


def assert_digests_match(views, device):
    pages, page_size = views[0].shape[:2]
    guard = kvcanary.Guard({str(index): view for index, view in enumerate(views)})
    guard.record(calls.prefill(device, range(pages), page_size))
    guard.audit(calls.reading(device, (range(pages), pages * page_size)))
    assert guard.drain() == []
    hosted = [view.cpu() for view in views]
    for slot, row in enumerate(calls.exported_rows(guard, range(pages))):
        digests = [oracle.digest(oracle.logical_bytes(view[divmod(slot, page_size)])) for view in hosted]
        assert [row[3], *row[5:]] == [oracle.signed(word) for word in (oracle.fold(digests), *digests)]
    return guard


LAYOUTS = {
    "token-major": lambda make: make(PAGES, PAGE_SIZE, 8, 128),
    "head-major": lambda make: make(PAGES, 3, PAGE_SIZE, 72).transpose(1, 2),
    "transposed keys": lambda make: make(PAGES, 3, 40, PAGE_SIZE).permute(0, 3, 1, 2),
    "split keys": lambda make: make(PAGES, 3, 4, PAGE_SIZE, 8).permute(0, 3, 1, 2, 4),
    "k of fused kv": lambda make: make(PAGES, 2, PAGE_SIZE, 2, 80)[:, 0],
    "layers inside a page": lambda make: make(PAGES, 3, 2, 3, PAGE_SIZE, 64)[:, :, 1].permute(0, 3, 1, 2, 4),
    "584 elements": lambda make: make(PAGES, PAGE_SIZE, 584),
    "odd start": lambda make: make(PAGES, PAGE_SIZE, 302)[:, :, 1:300],
    "one scale a slot": lambda make: make(PAGES, PAGE_SIZE),
    "broadcast": lambda make: make(PAGES, PAGE_SIZE, 1, 24).expand(-1, -1, 3, -1),
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.every_isa
def test_engine_layouts(device, layout, dtype):
    assert_digests_match([LAYOUTS[layout](lambda *shape: filled(shape, dtype, device))], device)


def test_mixed_dtypes_and_layouts_in_one_guard(device):
    dtypes = [
        torch.bool,
        torch.int8,
        torch.float8_e4m3fn,
        torch.float8_e5m2,
        torch.float16,
        torch.int32,
        torch.float64,
        torch.complex64,
        torch.complex128,
        torch.uint16,
    ]
    views = [
        make(lambda *shape, dtype=dtype: filled(shape, dtype, device))[:2]
        for dtype, make in zip(dtypes, LAYOUTS.values(), strict=True)
    ]
    assert_digests_match(views, device)


@settings(max_examples=50)
@given(seed=st.integers(0, 2**32))
def test_random_strides(device, seed):
    rng = random.Random(seed)
    views = []
    for _ in range(rng.randint(1, 3)):
        inner = [rng.choice([1, 2, 3]) for _ in range(rng.randint(0, 3))] + [rng.choice([1, 5, 8, 16, 33])]
        shape = [3, rng.choice([1, 6]) if not views else views[0].shape[1], *inner]
        order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else list(range(len(shape)))
        steps = [rng.choice([1, 1, 1, 2]) for _ in shape]
        pool = filled(
            [shape[axis] * steps[axis] for axis in order],
            rng.choice([torch.uint8, torch.float16, torch.int64]),
            device,
            seed,
        )
        pool = pool.permute([order.index(axis) for axis in range(len(shape))])
        views.append(pool[tuple(slice(step - 1, None, step) for step in steps)])
    assert_digests_match(views, device)


@pytest.mark.parametrize("count", [3, 64, 65, 129, 300])
def test_any_number_of_sources_and_those_that_differ_are_named(device, count):
    pool = filled((count, 2, 3, 16), torch.uint8, device)
    guard = assert_digests_match(list(pool), device)
    pool[[0, count - 1], 1, 2, 15] ^= 1
    guard.audit(calls.reading(device, ([0, 1], 6)))
    assert calls.summary(guard.drain()) == [(Reason.BYTES, 0, 5, 5, ("0", str(count - 1)))]


@pytest.mark.large
def test_a_pool_past_4_gib(device):
    # On the CPU only the touched pages of this are ever backed by memory.
    pool = torch.empty(2**12 + 3, 2**20, dtype=torch.uint8, device=device)[:, :512].view(-1, 4, 128)
    pages = [2**12 + 2, 2**11, 2]
    pool[pages] = canary_calls.random_bytes(3, 4, 128, device=device)
    guard = kvcanary.Guard({"k": pool})
    guard.record(calls.prefill(device, pages, 4))
    assert calls.exported_rows(guard, pages)[0][5] == oracle.signed(
        oracle.digest(oracle.logical_bytes(pool[pages[0], 0]))
    )
    pool[pages[0], 3, 0] ^= 1
    guard.audit(calls.reading(device, (pages, 12)))
    assert calls.summary(guard.drain()) == [(Reason.BYTES, 0, 3, pages[0] * 4 + 3, ("k",))]


FLOATS = [
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.every_isa
def test_exactly_the_non_finite_values_are_reported(device, dtype):
    # One slot for each value of the element's top bits, which hold the sign and the exponent.
    bits = min(12, 8 * dtype.itemsize)
    words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    patterns = torch.arange(2**bits)
    pool = torch.zeros(2**bits, 19, dtype=words)
    pool[patterns, patterns % 19] = (patterns << (8 * dtype.itemsize - bits)).to(words)
    expected = (~pool.view(dtype).double().isfinite()).any(dim=1).nonzero().flatten().tolist()
    guard = kvcanary.Guard({"k": pool.to(device).view(dtype)[None]})
    guard.record(calls.prefill(device, [0], 2**bits))
    assert expected
    assert [(v.reasons, v.slot) for v in guard.drain()] == [(Reason.NON_FINITE, slot) for slot in expected]
