"""How soon steps find each size of damage in a 32-layer cache, wherever and whenever it comes."""

import random

import pytest

import canary_calls
import guard_calls as calls
from kvcanary import Guard

LAYERS, PAGE_SIZE, PERIOD = 32, 16, 128
# Each takes a page, a slot in it and a layer to an index into [layer, k or v, page, slot, byte].
DAMAGE = {
    "page": (1, lambda page, slot, layer: (slice(None), slice(None), page)),
    "slot": (4, lambda page, slot, layer: (slice(None), slice(None), page, slot)),
    "layer of a page": (10, lambda page, slot, layer: (layer, slice(None), page)),
    "bit": (PERIOD, lambda page, slot, layer: (layer, slot % 2, page, slot, layer)),
}
# A large cache of short rows keeps tags, and a small one whole digests.
CACHES = {"digests": (96, False), "tags": (256, False), "transposed keys": (96, True)}


class Decoding:
    """One request that grows by a token a step."""

    def __init__(self, device, rng, num_pages, transposed):
        self.device, self.table = device, rng.sample(range(num_pages), 96)
        self.cache = canary_calls.random_bytes(LAYERS, 2, num_pages, PAGE_SIZE, 32, device=device)
        if transposed:
            self.keys = self.cache[:, 0].transpose(2, 3).contiguous().transpose(2, 3)
        else:
            self.keys = self.cache[:, 0]
        sources = {f"{n}.{i}": (self.keys, self.cache[:, 1])[i][n] for n in range(LAYERS) for i in range(2)}
        self.guard = Guard(sources, on_violation=lambda violation: None)
        self.length = rng.randrange(17, 70)
        self.last = calls.verdict(self.guard, calls.prefill(device, self.table, PAGE_SIZE, self.length))

    def step(self, audit=False):
        self.length += 1
        batch = calls.prefill(self.device, self.table, PAGE_SIZE, self.length, start=self.length - 1)
        self.last = calls.verdict(self.guard, batch, audit=[audit])
        return self.last

    def flip(self, index):
        self.cache[index] ^= 1
        self.keys.copy_(self.cache[:, 0])


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.large
def test_damage_is_found_in_time_and_never_dated_late(device, cache, kind):
    rng, (delay, index_of) = random.Random(kind), DAMAGE[kind]
    engine, earliness = Decoding(device, rng, *CACHES[cache]), []
    for _ in range(8 if kind == "bit" else 60):
        for _ in range(rng.choice([0, 0, 1, 2, 9])):
            assert engine.step().ok
        # A layer of a part-full page is only as many rows as it has tokens.
        end = engine.length // PAGE_SIZE * PAGE_SIZE if kind == "layer of a page" else engine.length
        position = rng.choice([0, end - 1, rng.randrange(end), rng.randrange(end)])
        page = engine.table[position // PAGE_SIZE]
        index, good = index_of(page, position % PAGE_SIZE, rng.randrange(LAYERS)), engine.last.step
        engine.flip(index)
        while engine.step().ok:
            assert engine.last.step - good < delay
        assert page in engine.last.pages
        assert all(v.last_good_step <= good for v in engine.guard.drain())
        earliness.append(good - engine.last.requests[0].last_good_step)
        # The repair. Tokens written meanwhile were recorded with the flip, so they are written again.
        engine.flip(index)
        engine.guard.record(calls.prefill(device, engine.table, PAGE_SIZE, engine.length, start=end))
        assert engine.step(audit=rng.random() < 0.2).ok
    assert 0 <= min(earliness) <= max(earliness) < max(delay, 1) + (kind == "page")
