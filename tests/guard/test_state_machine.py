"""Healthy operations and faults in any order: each fault is caught in time, and nothing else is reported."""

import random

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import guard_calls as calls
from guard.simulation import NAMES, PAGE_SIZE, PAGES, Damage, Request, Simulation
from kvcanary import Reason

READ_FAULTS = (
    Reason.TOKEN | Reason.POSITION | Reason.CHAIN | Reason.IDENTITY | Reason.UNWRITTEN | Reason.FREED
)


def slots_read(requests):
    return {request.slot(p) for request in requests for p in range(len(request.tokens))}


class Checked(Simulation):
    def after_verify(self, requests, *, audited=False, also_due=frozenset()):
        """Exactly the damaged slots may be reported, and those that are overdue must be. Returns those that were."""
        read = slots_read(requests)
        for slot, damage in self.damage.items():
            damage.visits += not audited and slot // PAGE_SIZE in {other // PAGE_SIZE for other in read}
        reported = set()
        for violation in self.guard.drain():
            assert violation.reasons == Reason.BYTES
            assert violation.slot in read
            assert set(violation.sources) == self.damage[violation.slot].sources
            assert (
                next(r for r in requests if r.id == violation.request).slot(violation.position)
                == violation.slot
            )
            assert violation.last_good_step <= self.last_good_step(violation.page)
            reported.add(violation.slot)
            if not audited:
                self.damage[violation.slot].visits = 0
        overdue = {
            slot for slot, damage in self.damage.items() if audited or damage.visits >= self.scrub_period
        }
        assert (overdue & read) | (also_due & self.damage.keys()) <= reported
        return reported

    def last_good_step(self, page):
        """Of several changes to a page, which the Guard takes for one, the latest."""
        return max(d.last_good_step for slot, d in self.damage.items() if slot // PAGE_SIZE == page)

    def after_step(self, work, audited, step):
        """The verdict names exactly the readers of the damage that was found, and what they computed after it."""
        reported = self.after_verify(list(work), also_due=slots_read(audited))
        bad_pages = {slot // PAGE_SIZE for slot in reported}
        verdict, requests, pages = step.verdict(), set(), set()
        for request, tokens in work.items():
            held = [request.slot(position) for position in range(len(request.tokens) + len(tokens))]
            if not (exposed := [p for p, slot in enumerate(held) if slot // PAGE_SIZE in bad_pages]):
                continue
            requests.add(request.id)
            pages.update(slot // PAGE_SIZE for slot in held[exposed[0] :])
            position, last_good_step = verdict.requests[request.id]
            first_page = [p for p in exposed[:PAGE_SIZE] if held[p] in reported]
            assert position == [*first_page, exposed[0]][0]
            read = {slot // PAGE_SIZE for slot in slots_read([request]) & reported}
            assert 0 <= last_good_step <= min([self.steps - 1, *map(self.last_good_step, read)])
        assert (verdict.step, verdict.ok) == (self.steps, not reported)
        assert (verdict.requests.keys(), verdict.pages) == (requests, pages)


class Machine(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.device = device

    @initialize(seed=st.integers(0, 2**32), scrub_period=st.sampled_from([1, 3, 8, 16]))
    def start(self, seed, scrub_period):
        self.rng = random.Random(seed)
        torch.manual_seed(seed)
        self.engine = Checked(self.device, self.rng, scrub_period, 4096 if scrub_period == 16 else PAGES)
        self.guard = self.engine.guard
        self.healthy(30)

    @rule(count=st.integers(1, 12))
    def healthy(self, count):
        for name in self.rng.choices(Simulation.HEALTHY, k=count):
            getattr(self.engine, name)()

    @rule()
    def offload_and_restore(self):
        self.engine.relocate(through_host=True)

    @rule()
    def audit(self):
        if request := self.engine.pick():
            self.guard.audit(self.engine.batch({request: []}))
            self.engine.after_verify([request], audited=True)

    @rule(name=st.sampled_from(NAMES))
    def compare_a_source_of_a_requests_pages(self, name):
        if request := self.engine.pick():
            slots = slots_read([request]) & self.engine.damage.keys()
            bad = {slot // PAGE_SIZE for slot in slots if name in self.engine.damage[slot].sources}
            differs = self.guard.compare_pages(request.pages, [name], len(request.tokens))
            assert differs.tolist() == [page in bad for page in request.pages]

    @rule(name=st.sampled_from(NAMES))
    def flip_a_bit_and_keep_reading(self, name):
        if not (request := self.engine.pick()):
            return
        slot = self.rng.choice(sorted(slots_read([request])))
        before = self.engine.damage.get(slot, Damage(frozenset(), 0))
        if name not in before.sources:
            row = self.engine.views[name][divmod(slot, PAGE_SIZE)].view(torch.uint8)
            row[self.rng.randrange(len(row))] ^= 1 << self.rng.randrange(8)
            self.engine.damage[slot] = Damage(before.sources | {name}, self.engine.steps)
        for _ in range(self.rng.randint(0, self.engine.scrub_period)):
            self.engine.guarded_forward({request: []})

    @rule(fault=st.sampled_from(["page", "identity", "token"]))
    def read_what_is_not_ones_own(self, fault):
        if not (victim := self.engine.pick()):
            return
        request = Request(-7, victim.identity, list(victim.tokens), pages=list(victim.pages))
        position = self.rng.randrange(len(request.tokens))
        if fault == "identity":
            request.identity += 1
        elif fault == "token":
            request.tokens[position] += 9
        elif others := sorted(
            {page for r in self.engine.requests for page in r.pages[: len(r.tokens) // PAGE_SIZE]}
        ):
            request.pages[position // PAGE_SIZE] = self.rng.choice(others)
        wrong = [
            p
            for p in range(len(request.tokens))
            if self.engine.content[request.slot(p)] != request.content(p + 1)
        ]
        self.guard.audit(self.engine.batch({request: []}))
        found = [v for v in self.guard.drain() if v.reasons != Reason.BYTES]
        assert all(v.request == -7 and v.reasons in READ_FAULTS | Reason.BYTES for v in found)
        assert {v.position for v in found} <= {*wrong, *(p + 1 for p in wrong)}
        assert not wrong or request.slot(wrong[0]) in {v.slot for v in found}

    @rule(
        fault=st.sampled_from(
            [
                Reason.COLLISION,
                Reason.MAPPING,
                Reason.POSITION,
                Reason.NON_FINITE,
                Reason.STALE_BYTES,
                Reason.FREED,
                Reason.RANGE,
                Reason.RESERVED_PAGE,
            ]
        )
    )
    def a_short_lived_request_goes_wrong(self, fault):
        engine, page = self.engine, self.engine.new_page()
        request, slot = Request(-7, 0, pages=[page]), page * PAGE_SIZE
        work, overrides = {request: [5]}, {}
        if fault == Reason.COLLISION:
            work[Request(-8, 0, pages=[page])] = [6]
        elif fault == Reason.MAPPING:
            slot += 2
            overrides = {"slots": [slot]}
        elif fault == Reason.POSITION:
            overrides = {"positions": [1]}
        engine.fresh_bytes([slot])()
        if fault == Reason.NON_FINITE:
            engine.views["k"][page, 0, self.rng.randrange(16)] = self.rng.choice([torch.nan, torch.inf])
        self.guard.record(engine.batch(work, **overrides))
        if fault == Reason.STALE_BYTES:
            self.guard.record(engine.batch({request: [6]}))
        elif fault == Reason.FREED:
            self.guard.free_pages([page])
        elif fault == Reason.RANGE:
            request.pages, slot = [self.rng.choice([-1, engine.num_pages])], None
        elif fault == Reason.RESERVED_PAGE:
            request.pages, slot = [0], 0
        if fault in Reason.FREED | Reason.RANGE | Reason.RESERVED_PAGE:
            request.tokens = [5]
            verdict = calls.verdict(self.guard, engine.batch({request: []}))
            engine.steps += 1
            assert verdict.requests == {-7: (0, 0)}
        assert [(v.reasons, v.request, v.slot) for v in self.guard.drain()] == [(fault, -7, slot)]

    @invariant()
    def nothing_else_is_reported(self):
        assert self.guard.drain() == []
        assert self.guard.stats().violations_dropped == 0


@pytest.mark.large
def test_faults_among_healthy_operations(device):
    run_state_machine_as_test(
        lambda: Machine(device), settings=settings(max_examples=40, stateful_step_count=40)
    )


@pytest.mark.cuda
@pytest.mark.large
def test_a_million_healthy_steps():
    """A tape of 2,000 random steps among all the healthy operations, replayed 500 times with fresh KV bytes."""
    rng, tape = random.Random(0), []
    engine = Simulation(torch.device("cuda"), rng, scrub_period=8)
    engine.run, steps = tape.append, []
    engine.after_step = lambda work, audited, step: steps.append(step)
    while engine.steps < 2000:
        getattr(engine, rng.choice(Simulation.HEALTHY))()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for work in tape:
            work()
    for _ in range(500):
        graph.replay()
    assert engine.guard.drain() == []
    assert len(steps) > 1000
    assert all(step.verdict().ok for step in steps)
    stats = engine.guard.stats()
    assert stats.steps == 10**6
    assert stats.slots_checked > 4 * 10**7
    assert stats.bytes_checked > 72 * 10**6
