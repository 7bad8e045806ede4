"""Healthy operations and faults in any order: exactly the requests that read a wrong state are dropped."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from kvcanary import Seal
from regions.state_model import SLOTS, Pool, Request


class Machine(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.device, self.ids, self.requests = device, itertools.count(1), []

    @initialize(seed=st.integers(0, 2**32), period=st.sampled_from([1, 3, 128]))
    def start(self, seed, period):
        self.rng, self.period = random.Random(seed), period
        torch.manual_seed(seed)
        self.pool = Pool(self.device, period, sizes=(40, 1536, 17000))
        self.weights = {name: torch.randn(size, device=self.device) for name, size in [("w", 9000), ("s", 1)]}
        self.seal = Seal(self.weights, scrub_period=period, on_violation=lambda violation: None)
        self.changed = {}  # by name, the checks since it changed or was last reported
        for _ in range(3):
            self.admit(cleared=False)

    def spare_slots(self, count):
        return self.rng.sample(sorted(set(range(1, SLOTS)) - {r.slot for r in self.requests}), count)

    def some_tokens(self):
        return self.rng.choices(range(3), k=self.rng.choice([1, 1, 1, 2, 5, 33, 70]))

    def idle_slot(self):
        idle = [
            slot
            for slot, held in self.pool.held.items()
            if held and all(r.slot != slot for r in self.requests)
        ]
        return self.rng.choice(idle) if idle else None

    def run(self, work, reads=None, also=None):
        reads = reads or [request.slot if request.tokens else -1 for request, _ in work]
        wrong = [r.id for (r, _), slot in zip(work, reads, strict=True) if not self.pool.is_sound(r, slot)]
        assert self.pool.step(*work, reads=reads, also=also) == wrong
        assert {violation.request for violation in self.pool.guard.drain()} == set(wrong)
        self.requests = [request for request in self.requests if request.id not in wrong][-6:]
        self.seal.check()
        reported = {violation.sources[0] for violation in self.seal.drain()}
        assert reported <= self.changed.keys()
        self.changed = {name: 0 if name in reported else count + 1 for name, count in self.changed.items()}
        assert all(count < self.period for count in self.changed.values())

    @rule(cleared=st.booleans(), forgotten=st.booleans())
    def admit(self, cleared, forgotten=False):
        request = Request(next(self.ids), *self.spare_slots(1), identity=self.rng.randrange(2))
        for view in self.pool.views.values() if cleared and not forgotten else ():
            view[request.slot] = 0
        self.requests.append(request)
        self.run([(request, self.some_tokens())], [request.slot if cleared else -1])

    @rule()
    def step(self):
        if self.requests:
            chosen = self.rng.sample(self.requests, self.rng.randint(1, len(self.requests)))
            self.run([(request, self.some_tokens()) for request in chosen])

    @rule(accepted=st.integers(1, 3), rolled_back=st.booleans())
    def speculate(self, accepted, rolled_back):
        for request in self.requests[:1]:
            slots = self.spare_slots(3)
            self.run([(request, [1] * 4)], also={(request.id, n): slot for n, slot in enumerate(slots, 1)})
            del request.tokens[accepted - 4 :]
            if rolled_back:
                self.pool.copy([slots[accepted - 1]], [request.slot])

    @rule()
    def take_a_checkpoint(self):
        for request in self.requests[-1:]:
            held = self.pool.held[request.slot]
            self.pool.guard.checkpoint([request.slot])
            assert bool(self.pool.guard.drain()) == held.damaged
            self.pool.held[request.slot] = replace(held, whole=True)
            self.pool.copy([request.slot], self.spare_slots(1))

    @rule(
        fault=st.sampled_from([None, None, "length", "token", "identity", "bit", "freed"]),
        copies=st.booleans(),
    )
    def resume(self, fault, copies):
        if (slot := self.idle_slot()) is None:
            return
        held = self.pool.held[slot]
        request = Request(next(self.ids), *self.spare_slots(1), list(held.tokens), held.identity)
        if fault == "length":
            request.tokens.append(0)
        elif fault == "token":
            request.tokens[self.rng.randrange(len(request.tokens))] += 1
        elif fault == "identity":
            request.identity += 1
        elif fault == "bit" and held.whole and not held.damaged:
            row = self.rng.choice(list(self.pool.views.values()))[slot]
            row[self.rng.randrange(len(row))] ^= 1 << self.rng.randrange(8)
            self.pool.held[slot] = replace(held, damaged=True)
        elif fault == "freed":
            self.pool.guard.free_slots([slot])
            del self.pool.held[slot]
        if copies:
            self.pool.copy([slot], [request.slot])
        self.requests.append(request)
        self.run([(request, self.some_tokens())], [request.slot if copies else slot])

    @rule()
    def audit(self):
        slots = [slot for slot, held in self.pool.held.items() if held]
        self.pool.guard.audit_slots(slots)
        assert {v.slot for v in self.pool.guard.drain()} == {s for s in slots if self.pool.held[s].damaged}

    @rule()
    def overwrite_a_source_of_a_live_state(self):
        for request in self.requests[-1:]:
            self.rng.choice(list(self.pool.views.values()))[request.slot].random_(256)
            self.pool.held[request.slot] = replace(self.pool.held[request.slot], damaged=True)

    @rule(told=st.booleans())
    def swap_two_live_states(self, told):
        if len(self.requests) >= 2:
            one, two = self.rng.sample(self.requests, 2)
            if told:
                self.pool.copy([one.slot, two.slot], [two.slot, one.slot])
            one.slot, two.slot = two.slot, one.slot

    @rule(name=st.sampled_from("ws"), told=st.booleans())
    def change_a_weight(self, name, told):
        self.weights[name][self.rng.randrange(len(self.weights[name]))] += 1
        self.changed.setdefault(name, 0)
        if told:
            self.seal.update([name])
            del self.changed[name]


@pytest.mark.repetitive
def test_faults_among_healthy_operations(device):
    run_state_machine_as_test(
        lambda: Machine(device), settings=settings(max_examples=25, stateful_step_count=40)
    )
