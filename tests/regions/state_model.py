"""A pool of states beside a StateGuard, and an account in plain Python of what each slot holds."""

from dataclasses import dataclass, field, replace
from itertools import accumulate

import guard_calls as calls
from canary_calls import longs, random_bytes
from kvcanary import StateGuard

SLOTS = 24


@dataclass
class Request:
    id: int
    slot: int
    tokens: list = field(default_factory=list)
    identity: int = 0


@dataclass(frozen=True)
class Held:
    tokens: tuple
    identity: int
    damaged: bool = False
    whole: bool = False


class Pool:
    def __init__(self, device, scrub_period=4, sizes=(40, 1536, 40000)):
        self.device, self.held = device, {}
        self.views = {
            str(i): random_bytes(SLOTS, size, device=device, seed=i) for i, size in enumerate(sizes)
        }
        self.guard = StateGuard(
            self.views, reserved_slots=[0], scrub_period=scrub_period, on_violation=lambda violation: None
        )

    def batch(self, work, **overrides):
        width = max(len(request.tokens) for request, _ in work)
        fields = {
            "block_table": [[]] * len(work),
            "prefix_lens": [len(request.tokens) for request, _ in work],
            "query_starts": [0, *accumulate(len(tokens) for _, tokens in work)],
            "tokens": [token for _, tokens in work for token in tokens],
            "request_ids": [request.id for request, _ in work],
            "identities": [request.identity for request, _ in work],
            "history": [request.tokens + [-1] * (width - len(request.tokens)) for request, _ in work],
        } | overrides
        return calls.batch(
            self.device, **{name: value for name, value in fields.items() if value is not None}
        )

    def is_sound(self, request, slot):
        if not request.tokens:
            return slot == -1 or not any(view[slot].any() for view in self.views.values())
        held = self.held.get(slot)
        return bool(held) and replace(held, whole=False) == Held(tuple(request.tokens), request.identity)

    def scramble(self, slot):
        for view in self.views.values():
            view[slot].random_(256)

    def step(self, *work, reads=None, also=None, **overrides):
        """Returns the ids that the StateGuard drops. `also` maps (id, count of new tokens) to a further slot."""
        reads = reads or [request.slot if request.tokens else -1 for request, _ in work]
        batch, writes = self.batch(work, **overrides), []
        damaged = self.guard.verify(batch, longs(reads, self.device))
        dropped = [request.id for (request, _), bad in zip(work, damaged.tolist(), strict=True) if bad]
        for request, tokens in work:
            for count, token in enumerate(tokens, 1):
                request.tokens.append(token)
                slot = request.slot if count == len(tokens) else (also or {}).get((request.id, count), -1)
                writes.append(slot)
                if 0 <= slot < SLOTS:
                    self.scramble(slot)
                    self.held[slot] = Held(tuple(request.tokens), request.identity, request.id in dropped)
        self.guard.record(batch, longs(writes, self.device))
        return dropped

    def admit(self, id, slot, length=5):
        request = Request(id, slot)
        assert self.step((request, list(range(100 * id, 100 * id + length)))) == []
        return request

    def copy(self, source, target):
        for view in self.views.values():
            view[target] = view[source]
        self.guard.copy_slots(source, target)
        self.held |= {to: self.held.get(of) for of, to in zip(source, target, strict=True)}

    def found(self):
        return [(v.reasons, v.request, v.slot, v.sources) for v in self.guard.drain()]
