"""A toy server on the real engine layer: it writes the log that a guarded engine would."""

import itertools
import json
from dataclasses import dataclass

import torch

from kvcanary import Batch
from kvcanary._report.document import describe
from kvcanary._report.incidents import find_incidents
from kvcanary._report.log import read_log
from kvcanary.engine._events import Events
from kvcanary.engine._groups import LayerGroup
from kvcanary.engine._prefixes import Load, Prefix
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._results import Findings
from kvcanary.engine._supervisor import Supervisor
from kvcanary.engine._twins import Twins

SIZE, HEADS = 8, 2


def incidents_in(*paths):
    return list(map(describe, find_incidents(read_log(paths, lambda _: None).events())))


@dataclass
class Request:
    name: str
    tokens: list
    pages: list
    cached: int = 0
    identity: int = 0


class Server:
    def __init__(
        self,
        log,
        mode="heal",
        *,
        tags=False,
        transposed=False,
        layers=4,
        channels=16,
        dtype=torch.bfloat16,
        device="cpu",
    ):
        """With `tags`, the cache is large enough for the Guard to keep no whole digests."""
        self.log, self.layers, self.device = log, layers, torch.device(device)
        count = 2**20 // (16 * layers * SIZE) + 1 if tags else 64
        self.cache = {}
        for layer, half in itertools.product(range(layers), "kv"):
            view = torch.zeros(count, SIZE, HEADS, channels, dtype=dtype, device=device)
            if transposed and half == "k":
                view = view.view(count, HEADS, channels, SIZE).permute(0, 3, 1, 2)
            self.cache[layer, half] = view
        views = {n: {f"layers.{n}.{half}": self.cache[n, half] for half in "kv"} for n in range(layers)}
        group = LayerGroup(layers=views, reserved_pages=[0])
        self.rank = RankGuard([group], rank=0, scrub_period="auto", twins=Twins(lambda: None))
        self.events = Events("toy", str(log), version="1.0", model="tiny")
        self.supervisor = Supervisor(mode, Findings(lambda _: None), self.events)
        self.events.started(mode, range(layers), [], self.rank.nbytes, 1)
        self._free, self._tokens = itertools.count(1), itertools.count(100)
        self.overflows_from, self.stores = layers, True
        """The model computes NaN from this layer on."""

    def allocate(self, count):
        return [next(self._free) for _ in range(count)]

    def start(self, name, length=3 * SIZE, pages=None):
        request = Request(name, list(itertools.islice(self._tokens, length)), pages or self.allocate(5))
        self.supervisor.admit(name, self.rank.steps + 1, 0)
        self.judge(self.step(request), request)
        return request

    def decode(self, request):
        request.tokens.append(next(self._tokens))
        return self.judge(self.step(request), request)

    def step(self, request):
        """Audits what is cached, as at a cache hit, and computes the rest."""
        positions = range(request.cached, len(request.tokens))
        places = [(request.pages[position // SIZE], position % SIZE) for position in positions]
        fields = {
            "block_table": [request.pages],
            "prefix_lens": [request.cached],
            "history": [request.tokens],
            "identities": [request.identity],
            "query_starts": [0, len(positions)],
            "tokens": request.tokens[request.cached :],
            "positions": positions,
            "slots": [page * SIZE + offset for page, offset in places],
        }
        batch = Batch(**{name: torch.tensor(value, device=self.device) for name, value in fields.items()})
        check = self.rank.begin([request.name], [batch], torch.tensor([True], device=self.device))
        if self.stores:
            self._forward(request, *zip(*places, strict=True))
        request.cached = len(request.tokens)
        return check.end().done()

    def audit(self, request):
        return self.rank.audit([Prefix(request.name, [request.pages], request.cached)])

    def judge(self, check, request):
        """Returns whether the check was clean. A healed request is recomputed in its own pages."""
        if (report := check.report()) is None:
            return True
        decision = self.supervisor.judge(report, self.rank.steps, lambda _: ())
        if decision and request.name in decision.heal:
            request.cached, self.stores = 0, True
            request.pages = [page if 0 < page < 64 else self.allocate(1)[0] for page in request.pages]
            self.judge(self.step(request), request)
        return False

    def scribble(self, place, keys=None):
        """Ordinary values that no other slot holds."""
        for key in self.cache if keys is None else keys:
            view = self.cache[key]
            view[place] = torch.randn(view[place].shape).to(view)

    def flip(self, key, page, offset, bit):
        row = self.cache[key][page, offset].contiguous()
        row.view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8
        self.cache[key][page, offset] = row

    def move(self, request, origin, carry):
        """To new pages. `carry(source, target)` moves the bytes, and may do it badly."""
        used = -(-request.cached // SIZE)
        source, target = request.pages[:used], self.allocate(used)
        request.pages[:used] = target
        if origin == "copied":
            self.rank.copy_blocks(0, source, target)
        elif origin == "offloaded":
            old, new = (
                torch.tensor([page * SIZE + at for page in each for at in range(SIZE)])
                for each in (source, target)
            )
            self.rank.restore_records(0, new, self.rank.records(0, old).cpu(), torch.ones(len(old)))
        else:  # what has landed is adopted, and changes afterwards
            self.copy(source, target)
            load = Load(Prefix(request.name, [request.pages], request.cached), 0, request.tokens)
            self.judge(self.rank.adopt(load), request)
        carry(source, target)

    def copy(self, source, target):
        for view in self.cache.values():
            view[target] = view[source]

    def totals(self):
        return self.events.tally.totals(self.supervisor.findings.stats())

    def lines(self, event="damage"):
        return [line for line in map(json.loads, self.log.read_text().splitlines()) if line["event"] == event]

    def _forward(self, request, pages, offsets):
        """NaN that a layer reads comes out in all later ones."""
        read = [page for page in request.pages[: -(-request.cached // SIZE)] if 0 <= page < 64]
        spoiled = [
            layer + 1 for (layer, _), view in self.cache.items() if not view[read].float().isfinite().all()
        ]
        self.scribble((list(pages), list(offsets)))
        for (layer, _), view in self.cache.items():
            if layer >= min([self.overflows_from, *spoiled]):
                view[list(pages), list(offsets)] = torch.nan
