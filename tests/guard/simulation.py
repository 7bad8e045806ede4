"""A random paged engine that keeps its own account of what every slot holds."""

import itertools
from dataclasses import dataclass, field

import torch

import guard_calls as calls
from kvcanary import Guard

PAGES, PAGE_SIZE, MAX_LENGTH, MAX_REQUESTS = 96, 4, 40, 5
NAMES = ("k", "v", *(f"scale{index}" for index in range(8)))


@dataclass(eq=False)
class Request:
    id: int
    identity: int
    tokens: list = field(default_factory=list)  # cached
    waiting: list = field(default_factory=list)  # the rest of its prompt
    pages: list = field(default_factory=list)

    def slot(self, position):
        return self.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE

    def content(self, length):
        return self.identity, tuple(self.tokens[:length])


@dataclass
class Damage:
    """Bytes that differ from what was recorded."""

    sources: frozenset
    last_good_step: int  # the step before the latest change
    visits: int = 0  # steps that have read its page since it was last reported


class Simulation:
    """The methods in HEALTHY are what a correct engine does. Device work goes through `run`, so it can be taped."""

    HEALTHY = (
        "admit",
        "step",
        "step",
        "step",
        "fork",
        "finish",
        "preempt",
        "evict",
        "relocate",
        "speculate",
        "merge",
    )

    def __init__(self, device, rng, scrub_period, num_pages=PAGES):
        """It uses only the first PAGES pages. With many more, its Guard keeps tags."""
        self.device, self.rng, self.scrub_period, self.num_pages = device, rng, scrub_period, num_pages
        self.bytes = torch.zeros(num_pages * PAGE_SIZE, 72, dtype=torch.uint8, device=device)
        k, v, *scales = self.bytes.view(num_pages, PAGE_SIZE, -1).split([32, 32] + [1] * 8, dim=2)
        self.views = dict(zip(NAMES, (k.view(torch.bfloat16), v, *scales), strict=True))
        self.guard = Guard(
            self.views, reserved_pages=[0], scrub_period=scrub_period, on_violation=lambda v: None
        )
        self.ids = itertools.count()
        self.requests = []
        self.prefixes = {}  # content -> the full page that ends it
        self.content = {}  # slot -> (identity, the tokens up to and including its own)
        self.damage = {}  # slot -> Damage
        self.steps = 0

    def run(self, work):
        work()

    def after_verify(self, requests):
        """A hook for the test's own checks."""

    def after_step(self, work, audited, step):
        """Another."""

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def pick(self, condition=lambda request: request.tokens):
        candidates = list(filter(condition, self.requests))
        return self.rng.choice(candidates) if candidates else None

    def held(self):
        return {page for request in self.requests for page in request.pages}

    def new_page(self):
        """Any page that no request holds, even one that the prefix cache still lists."""
        page = self.rng.choice(sorted(set(range(1, PAGES)) - self.held()))
        self.prefixes = {content: other for content, other in self.prefixes.items() if other != page}
        return page

    def make_room(self, request, length):
        while len(request.pages) * PAGE_SIZE < length:
            request.pages.append(self.new_page())

    def batch(self, work, **overrides):
        """`work` maps requests to their new tokens. Padding requests and tokens are thrown in."""
        requests = list(work)
        new = [
            (token, p, request.slot(p))
            for request in requests
            for p, token in enumerate(work[request], len(request.tokens))
        ]
        padding = self.rng.randint(0, 2)
        new += [(0, 0, self.rng.choice([-1, 0, 1])) for _ in range(2 * padding)]
        lengths = [len(work[request]) for request in requests] + [1] * padding
        rows = requests + [Request(-1, 0)] * padding
        fields = {
            "block_table": [(r.pages + [0] * MAX_LENGTH)[: MAX_LENGTH // PAGE_SIZE + 3] for r in rows],
            "prefix_lens": [len(r.tokens) for r in rows],
            "query_starts": [0, *itertools.accumulate(lengths)],
            "history": [(r.tokens + [7] * 2 * MAX_LENGTH)[: 2 * MAX_LENGTH] for r in rows],
            "request_ids": [r.id for r in rows],
            "identities": [r.identity for r in rows],
        } | {name: [token[i] for token in new] for i, name in enumerate(("tokens", "positions", "slots"))}
        if self.rng.random() < 0.5:
            fields["rows"] = self.rng.sample(range(len(rows) + 2), len(rows))
            for name in ("block_table", "history", "identities"):
                by_row = dict(zip(fields["rows"], fields[name], strict=True))
                fields[name] = [by_row.get(row, fields[name][-1]) for row in range(len(rows) + 2)]
        for name, values in overrides.items():
            fields[name] = values + fields.get(name, [-1] * len(new))[len(values) :]
        return calls.batch(self.device, self.rng.choice([torch.int32, torch.int64]), **fields)

    def fresh_bytes(self, slots):
        """Returns the work that writes them."""
        index = self.indices(slots)
        fresh = torch.empty(len(slots), 72, dtype=torch.uint8, device=self.device)
        for slot in slots:
            self.damage.pop(slot, None)
        # Under 127, every pair of bytes is a finite bf16.
        return lambda: self.bytes.index_copy_(0, index, fresh.random_(127))

    def guarded_forward(self, work, **overrides):
        """Inside `guard.step` or, now and then, between `verify` and `record`."""
        batch = self.batch(work, **overrides)
        slots = [r.slot(len(r.tokens) + j) for r, tokens in work.items() for j in range(len(tokens))]
        forward = self.fresh_bytes(slots)
        self.steps += 1
        if self.rng.random() < 0.25:
            self.run(lambda: self.guard.verify(batch))
            self.run(forward)
            self.after_verify(list(work))
            self.run(lambda: self.guard.record(batch))
            return
        flags = [self.rng.random() < 0.1 for _ in range(len(batch.prefix_lens))]
        audit = torch.tensor(flags, device=self.device)

        def step():
            with self.guard.step(batch, audit=audit) as step:
                forward()
            step.done()
            self.after_step(work, list(itertools.compress(work, flags)), step)

        self.run(step)

    def append(self, request, tokens):
        for token in tokens:
            request.tokens.append(token)
            length = len(request.tokens)
            self.content[request.slot(length - 1)] = request.content(length)
            if length % PAGE_SIZE == 0:
                self.prefixes.setdefault(request.content(length), request.pages[length // PAGE_SIZE - 1])

    def move(self, source, target, records):
        """Copies these slots' bytes, and has `records()` copy their records."""
        source_index, target_index = self.indices(source), self.indices(target)
        self.run(lambda: self.bytes.index_copy_(0, target_index, self.bytes[source_index]))
        self.run(records)
        moved = [(self.content.get(slot), self.damage.get(slot)) for slot in source]
        for slot, (content, damage) in zip(target, moved, strict=True):
            self.content[slot] = content
            self.damage.pop(slot, None)
            if damage:
                self.damage[slot] = Damage(damage.sources, damage.last_good_step)

    def copy_page(self, source, target, *, through_host=False):
        pages = self.indices([source]), self.indices([target])

        def records():
            if through_host:
                self.guard.restore_pages([target], self.guard.export_pages([source]))
            else:
                self.guard.copy_pages(*pages)

        self.move(
            *(list(range(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)) for page in (source, target)), records
        )

    def random_tokens(self, count):
        return [self.rng.choice([0, 1, 1, 1, 1, 1]) for _ in range(count)]

    def admit(self):
        if len(self.requests) >= MAX_REQUESTS:
            return
        request = Request(
            next(self.ids), self.rng.choice([0, 0, -5]), waiting=self.random_tokens(self.rng.randint(1, 24))
        )
        self.requests.append(request)
        while page := self.prefixes.get(
            (request.identity, tuple(request.tokens + request.waiting[:PAGE_SIZE]))
        ):
            if len(request.waiting) < PAGE_SIZE:
                break
            request.pages.append(page)
            request.tokens += request.waiting[:PAGE_SIZE]
            del request.waiting[:PAGE_SIZE]

    def step(self):
        """Some requests, in any order, each with a chunk, one token or nothing."""
        work = {}
        for request in self.rng.sample(self.requests, self.rng.randint(0, len(self.requests))):
            size = min(self.rng.choice([0, 1, 1, 3, 35]), MAX_LENGTH - len(request.tokens))
            work[request] = request.waiting[:size] or self.random_tokens(min(size, 1))
            del request.waiting[:size]
            self.make_room(request, len(request.tokens) + len(work[request]))
        for leader in list(work):
            self.maybe_follow(leader, work)
        if work:
            work = dict(self.rng.sample(list(work.items()), len(work)))
            self.guarded_forward(work)
            for request, tokens in work.items():
                self.append(request, tokens)

    def maybe_follow(self, leader, work):
        """A newcomer that shares pages which `leader` fills in this very step, and maybe one that follows it."""
        known = leader.tokens + work[leader]
        shared = len(known) // PAGE_SIZE * PAGE_SIZE
        if (
            len(leader.tokens) < shared <= MAX_LENGTH - 6
            and len(self.requests) < MAX_REQUESTS + 2
            and self.rng.random() < 0.5
        ):
            follower = Request(
                next(self.ids), leader.identity, known[:shared], pages=leader.pages[: shared // PAGE_SIZE]
            )
            self.requests.append(follower)
            work[follower] = self.random_tokens(self.rng.randint(1, 6))
            self.make_room(follower, shared + len(work[follower]))
            self.maybe_follow(follower, work)

    def fork(self):
        if (parent := self.pick()) and len(self.requests) < MAX_REQUESTS:
            full, rest = divmod(len(parent.tokens), PAGE_SIZE)
            child = Request(next(self.ids), parent.identity, list(parent.tokens), pages=parent.pages[:full])
            self.requests.append(child)
            if rest:
                self.make_room(child, len(child.tokens))
                self.copy_page(parent.pages[full], child.pages[full])

    def finish(self):
        if request := self.pick(lambda request: True):
            self.requests.remove(request)

    def preempt(self):
        if request := self.pick():
            request.waiting, request.tokens, request.pages = request.tokens + request.waiting, [], []

    def evict(self):
        page = self.new_page()
        index = self.indices([page])
        self.run(lambda: self.guard.free_pages(index))
        self.run(self.bytes[page * PAGE_SIZE :][:PAGE_SIZE].zero_)

    def relocate(self, through_host=False):
        if request := self.pick():
            index, target = self.rng.randrange(-(-len(request.tokens) // PAGE_SIZE)), self.new_page()
            self.copy_page(request.pages[index], target, through_host=through_host)
            request.pages[index] = target

    def merge(self):
        """Swaps a page for the prefix cache's, which has equal tokens and other bytes."""
        if request := self.pick():
            for index in range(len(request.tokens) // PAGE_SIZE):
                request.pages[index] = self.prefixes.get(
                    request.content((index + 1) * PAGE_SIZE), request.pages[index]
                )

    def speculate(self):
        """Writes a tree of drafts, keeps one path, and rolls the rest back."""
        if not (request := self.pick(lambda r: not r.waiting and len(r.tokens) <= MAX_LENGTH - 8)):
            return
        start, count = len(request.tokens), self.rng.randint(1, 8)
        parents, paths = [self.rng.randrange(-1, node) for node in range(count)], []
        for node, parent in enumerate(parents):
            paths.append([*(paths[parent] if parent >= 0 else []), node])
        drafts = self.random_tokens(count)
        self.make_room(request, start + count)
        self.guarded_forward(
            {request: drafts}, parents=parents, positions=[start + len(path) - 1 for path in paths]
        )
        kept = self.rng.choice([[], *paths])
        source, target = (
            [request.slot(start + node) for node in kept],
            [request.slot(start + j) for j in range(len(kept))],
        )
        slots = self.indices(source), self.indices(target)
        self.move(source, target, lambda: self.guard.copy_slots(*slots))
        self.append(request, [drafts[node] for node in kept])
