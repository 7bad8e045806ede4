"""The ring plans from their definition, a token at a time, and cases to plan."""

import random
import struct
from dataclasses import dataclass

import torch

from kvcanary.compress import plan_ring_decode, plan_ring_prefill

COMPRESS, WRITE, DECODE = struct.Struct("<iHHii"), struct.Struct("<ii"), struct.Struct("<iiii")
UNUSED = {COMPRESS: (-1, 0, 0, -1, -1), WRITE: (-1, -1), DECODE: (-1, -1, -1, -1)}


def rows_of(plan, layout):
    return list(layout.iter_unpack(plan.cpu().numpy().tobytes()))


def signed(value):
    return value - 2**32 if value >= 2**31 else value


@dataclass
class Case:
    extend: list
    seq: list
    rid: list
    table: torch.Tensor
    states: torch.Tensor
    ratio: int = 4
    swa_page: int = 16
    ring: int = 8
    req_ring: bool = False

    @classmethod
    def random(cls, extend, seq, seed=0, **settings):
        """Requests on shuffled rows of tables that hold unrelated numbers, so no wrong lookup goes unseen."""
        generator, rows = torch.Generator().manual_seed(seed), len(seq) + 2
        table = torch.randint(5000, (rows, max(seq, default=0) + 1), generator=generator, dtype=torch.int32)
        states = torch.randint(2**31, (5000,), generator=generator)
        return cls(extend, seq, random.Random(seed).sample(range(rows), len(seq)), table, states, **settings)

    @property
    def paged(self):
        return self.ratio == 4 and not self.req_ring

    def loc(self, request, position):
        """None if an index on the way is out of range."""
        rid = self.rid[request]
        if not 0 <= rid < len(self.table):
            return None
        if not self.paged:
            return rid * self.ring + position % self.ring if (rid + 1) * self.ring <= 2**31 else None
        if position >= self.table.shape[1]:
            return None
        slot = self.table.numpy()[rid, position]
        if not 0 <= slot < len(self.states):
            return None
        state = int(self.states.numpy()[slot])
        return state // self.swa_page * self.ring + state % self.ring if 0 <= state < 2**31 else None

    def pages(self, request, position):
        locs = self.loc(request, max(position - self.ratio, 0)), self.loc(request, position)
        return None if None in locs else tuple(loc // self.ratio for loc in locs)

    def want_prefill(self):
        ratio, overlap = self.ratio, self.ratio == 4
        span = ratio * (1 + overlap)
        keep_last = self.ring - span + 2 if self.ring > span else 0
        tokens = [(i, j) for i, extend in enumerate(self.extend) for j in range(extend)]
        compress, write = [], []
        for ragged_id, (i, j) in enumerate(tokens):
            seq = self.seq[i]
            position, window_len = seq - self.extend[i] + j, max(span - 1 - j, 0)
            if position % ratio == ratio - 1:
                pages = self.pages(i, position) if window_len else (-1, i)
                compress.append(
                    (signed(position + 1), ragged_id, window_len, *pages) if pages else UNUSED[COMPRESS]
                )
            if (
                position // ratio + overlap >= seq // ratio
                or seq - position <= keep_last
                or (self.paged and self.swa_page - position % self.swa_page <= ratio)
            ):
                loc = self.loc(i, position)
                write.append(UNUSED[WRITE] if loc is None else (ragged_id, loc))
        return compress, write

    def want_decode(self):
        rows = []
        for i, seq in enumerate(self.seq):
            pages = self.pages(i, seq - 1) if 0 < seq < 2**32 else None
            rows.append((signed(seq), self.loc(i, seq - 1), *pages) if pages else UNUSED[DECODE])
        return rows

    def arguments(self, device):
        """What both calls take, by name."""
        seq, rid = (torch.tensor(each, dtype=torch.int64, device=device) for each in (self.seq, self.rid))
        # Rows that are further apart than they are long.
        table = torch.nn.functional.pad(self.table, (0, 3), value=-9).to(device)[:, :-3]
        return {
            "seq_lens": seq,
            "rid": rid,
            "req_to_token": table,
            "full_to_state": self.states.to(device),
            "compress_ratio": self.ratio,
            "swa_page_size": self.swa_page,
            "ring_size": self.ring,
            "use_req_ring": self.req_ring,
        }


class Call:
    """One of the two calls on a case. Each plan has a row before and after it that must stay as it is."""

    FILL = 0x5A

    def __init__(self, case, device, capacity=None):
        """Prefill into `capacity` rows, or with None decode."""
        self.status = torch.full((1,), -7, dtype=torch.int32, device=device)
        self.arguments = case.arguments(device) | {"status": self.status}
        if capacity is None:
            self.planner, self.layouts, capacity = plan_ring_decode, {"decode_plan": DECODE}, len(case.seq)
        else:
            self.planner, self.layouts = plan_ring_prefill, {"compress_plan": COMPRESS, "write_plan": WRITE}
            self.arguments["extend_lens"] = torch.tensor(case.extend, dtype=torch.int64, device=device)
        self.capacity = capacity
        self.memory = {
            name: torch.full((capacity + 2, layout.size), self.FILL, dtype=torch.uint8, device=device)
            for name, layout in self.layouts.items()
        }
        self.arguments |= {name: memory[1:-1] for name, memory in self.memory.items()}

    def __call__(self, **changes):
        return self.planner(**self.arguments | changes)

    def assert_holds(self, plans, padded, status):
        for (name, layout), rows in zip(self.layouts.items(), plans, strict=True):
            untouched = layout.unpack(bytes([self.FILL]) * layout.size)
            rest = [UNUSED[layout] if padded else untouched] * (self.capacity - len(rows))
            assert rows_of(self.memory[name], layout) == [untouched, *rows, *rest, untouched]
        assert self.status.item() == status
