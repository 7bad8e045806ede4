"""Drives kvcanary's four calls and SGLang's through the same seeded engine steps, and compares all that they write.

Every index stays inside its tensor, since SGLang's kernels trust them.
"""

import itertools
import random

import torch

import canary_calls as calls
from kvcanary import ops

REQUESTS, WIDTH, SLOTS, RING = 7, 80, 1024, 4096


class Side:
    """One implementation, with its own types and its own copy of everything that the calls write."""

    def __init__(self, module, device, sources, mode):
        def zeros(*shape, dtype=torch.int64):
            return torch.zeros(shape, dtype=dtype, device=device)

        self.module, self.device = module, device
        self.token_table = zeros(REQUESTS + 1, WIDTH, dtype=torch.int32)
        self.context = module.VerifyOrWriteContext(
            canary_buf=zeros(SLOTS, 32, dtype=torch.uint8),
            kernel_kind=module.CanaryLaunchTag.TAIL_V_SWA,
            violation_ring=zeros(RING, 8),
            violation_write_index=zeros(1, dtype=torch.int32),
            slot_run_counter=zeros(1),
            kernel_run_counter=zeros(1),
            real_kv_sources=tuple(module.RealKvSource(**source) for source in sources),
            real_kv_hash_mode=module.RealKvHashMode(mode),
            enable_chain_position_assert=zeros(1, dtype=torch.int32) + 1,
        )

    def scatter(self, **arguments):
        self.module.launch_scatter_req_token_ids_kernel(pool_out=self.token_table, **arguments)
        return {"table": self.token_table.tolist()}

    def plan(self, *, verify_capacity, with_tokens, **arguments):
        self.verify_plan = self.module.VerifyPlan.allocate(
            verify_capacity=verify_capacity, device=self.device
        )
        self.write_plan = write = self.module.WritePlan.allocate(
            write_req_capacity=REQUESTS + 4, device=self.device
        )
        self.module.launch_canary_plan_kernels(
            verify_plan_out=self.verify_plan,
            write_plan_out=write,
            verify_capacity=verify_capacity,
            req_to_verify_expected_tokens=self.token_table if with_tokens else None,
            **arguments,
        )
        enabled = self.verify_plan.enable.item()
        return {
            "counts": [enabled, self.verify_plan.verify_num_valid.item()],
            "entries": calls.entries_in(self.verify_plan) if enabled else [],
            "offsets": write.write_offsets.tolist(),
            "seeds": write.write_seed_slot_indices[: write.write_num_valid_reqs.item()].tolist(),
        }

    def verify(self, **arguments):
        self.module.launch_canary_verify_kernel(context=self.context, plan=self.verify_plan, **arguments)
        return self._outcome()

    def write(self, **arguments):
        self.module.launch_canary_write_kernel(context=self.context, plan=self.write_plan, **arguments)
        return self._outcome()

    def _outcome(self):
        context = self.context
        self.rows = calls.rows(context)
        context.violation_write_index.zero_()
        counters = context.slot_run_counter.item(), context.kernel_run_counter.item()
        return {"counters": counters, "rows": sorted(self.rows), "records": calls.records(context)}


class Engine:
    def __init__(self, theirs, device, seed, *, faulty):
        self.rng = rng = random.Random(seed)
        self.device, self.faulty = device, faulty
        self.sources = [self._source(seed + index) for index in range(seed % 5)]
        self.sides = [Side(module, device, self.sources, (2, 1, 2, 0)[seed % 4]) for module in (ops, theirs)]
        self.window, self.token_offset = (0, 0, 19)[seed % 3], rng.randint(0, 1)
        self.mapping = [0, *rng.sample(range(1, SLOTS), SLOTS - 1)] if self.window else None
        self.table = [[0] * WIDTH] + [None] * REQUESTS
        self.free = rng.sample(range(1, SLOTS), SLOTS - 1)
        self.tokens, self.lengths = {0: []}, {0: 0}
        self.reasons = 0
        for row in range(1, REQUESTS + 1):
            self._admit(row)

    def _source(self, seed):
        page_size, slot_bytes = self.rng.choice([1, 4, 16]), self.rng.choice([16, 48, 272])
        return {
            "tensor": calls.random_bytes(
                SLOTS // page_size, page_size * slot_bytes, device=self.device, seed=seed
            ),
            "page_size": page_size,
            "num_bytes_per_token": slot_bytes,
            "read_bytes": self.rng.choice([16, slot_bytes]),
        }

    def _admit(self, row):
        self.free = (self.table[row] or []) + self.free
        self.table[row] = [self.free.pop() for _ in range(WIDTH)]
        self.tokens[row], self.lengths[row] = self.rng.choices(range(200_000), k=WIDTH + 3), 0

    def _longs(self, values):
        return calls.longs(list(values), self.device)

    def _both(self, call, **arguments):
        ours, theirs = (getattr(side, call)(**arguments) for side in self.sides)
        for name, values in ours.items():
            differing = [pair for pair in itertools.zip_longest(values, theirs[name]) if pair[0] != pair[1]]
            assert not differing, f"{call}, {name}: ours and theirs are {differing[:3]}"
        return ours

    def _expect_order(self, groups):
        """Our rows for each group of slots come in the group's order."""
        rows = self.sides[0].rows
        for group in groups:
            order = [group.index(row[1]) for row in rows if row[1] in group]
            assert order == sorted(order)
        for row in rows:
            self.reasons |= row[7]

    def _damage(self, row):
        rng, length = self.rng, self.lengths[row]
        first, second = rng.randrange(length), rng.randrange(length)
        slot = self.mapping[self.table[row][first]] if self.mapping else self.table[row][first]
        kind = rng.choice(["bytes", "record", "table", "token"])
        if kind == "bytes" and self.sources:
            source = rng.choice(self.sources)
            source["tensor"].view(SLOTS, -1)[slot, rng.randrange(source["read_bytes"])] ^= 1 << rng.randrange(
                8
            )
        elif kind == "record":
            byte = rng.choice([0, 8, 16, 23, 24, 31])
            for side in self.sides:
                side.context.canary_buf[slot, byte] ^= 4
        elif kind == "table":
            self.table[row][first], self.table[row][second] = self.table[row][second], self.table[row][first]
        else:
            self.tokens[row][first] += 1

    def step(self):
        rng = self.rng
        rows = rng.sample([0, 0, *range(1, REQUESTS + 1)], rng.randint(1, REQUESTS))
        for row in filter(None, rows):
            if self.lengths[row] == WIDTH:
                self._admit(row)
            if self.faulty and self.lengths[row] and rng.random() < 0.4:
                self._damage(row)
        prefixes = [self.lengths[row] for row in rows]
        extends = [min(rng.choice([0, 1, 1, 5, 37]), WIDTH - self.lengths[row]) for row in rows]
        self._both(
            "scatter",
            flat_in=self._longs(token for row in rows for token in self.tokens[row]),
            offsets=self._longs([0, *itertools.accumulate(len(self.tokens[row]) for row in rows)]),
            req_pool_indices=self._longs(rows),
        )
        plan = self._both(
            "plan",
            verify_capacity=rng.choice([REQUESTS * WIDTH] * 5 + [16]),
            with_tokens=rng.random() < 0.8,
            req_pool_indices=self._longs(rows),
            prefix_lens=self._longs(prefixes),
            extend_seq_lens=self._longs(extends),
            req_to_token=torch.tensor(self.table, dtype=torch.int32, device=self.device),
            swa_window_size=self.window,
            full_to_swa_index_mapping=self.mapping and self._longs(self.mapping),
            req_to_verify_expected_tokens_valid_lens=self._longs(rng.choice([WIDTH, WIDTH, 9]) for _ in rows),
            kv_token_id_vs_position_offset=self.token_offset,
        )
        self._both("verify", check_verify_expected_token=rng.random() < 0.8)
        slots = [entry[0] for entry in plan["entries"]]
        self._expect_order(slots[first : first + 32] for first in range(0, len(slots), 32))
        self._write(
            [(row, range(p, p + n)) for row, p, n in zip(rows, prefixes, extends, strict=True) if row]
        )

    def _write(self, spans):
        def garbled(values):
            return self._longs(value + (self.faulty and self.rng.random() < 0.02) for value in values)

        groups = [[self.table[row][p] for p in span] for row, span in spans]
        if self.mapping:
            groups = [[self.mapping[slot] for slot in group] for group in groups]
        slots = [
            -1 if self.faulty and self.rng.random() < 0.02 else slot for group in groups for slot in group
        ]
        tokens = [self.tokens[row][p + self.token_offset] for row, span in spans for p in span]
        positions = [p for _, span in spans for p in span]
        if not slots:
            return
        asserted = self.rng.random() < 0.7
        self._both(
            "write",
            input_ids=garbled(tokens),
            positions=garbled(positions),
            out_cache_loc=self._longs(slots),
            enable_write_input_assert=asserted,
            expected_input_tokens=self._longs(tokens) if asserted else None,
            expected_input_positions=self._longs(positions) if asserted else None,
        )
        self._expect_order(groups)
        for row, span in spans:
            self.lengths[row] = span.stop


def compare(theirs, device, *, faulty, seeds, steps):
    """Healthy steps must be silent, and faulty ones must have given each of SGLang's six reasons."""
    reasons = 0
    for seed in range(seeds):
        engine = Engine(theirs, torch.device(device), seed, faulty=faulty)
        for _ in range(steps):
            engine.step()
        assert engine.sides[0].context.slot_run_counter.item() > 0
        reasons |= engine.reasons
    assert reasons == (63 if faulty else 0)
