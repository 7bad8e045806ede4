import pytest
import torch

from kvcanary import Batch, Reason
from kvcanary.engine._groups import Block, LayerGroup
from kvcanary.engine._prefixes import Load, Prefix
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._twins import Twins

SIZE, TABLE, TOKENS = 4, [5, 2, 7, 3], list(range(10, 26))


class Toy:
    """One request on one group of two layers."""

    def __init__(self, device, *, twins=None, **options):
        self.cache = torch.randn(2, 16, SIZE, 8, device=device)
        layers = {layer: {f"layer{layer}.k": self.cache[layer]} for layer in range(2)}
        self.group = LayerGroup(layers=layers, reserved_pages=[0], **options)
        self.rank = RankGuard([self.group], rank=1, scrub_period=None, twins=twins)

    def row(self, position, layer=slice(None)):
        cell = position % (self.group.ring_size or 2**30)
        return self.cache[layer, TABLE[cell // SIZE], cell % SIZE]

    def step(self, start, end, tokens=TOKENS, *, stores=None):
        def tensor(values):
            return torch.tensor(values, dtype=torch.int64, device=self.cache.device)

        cells = [position % (self.group.ring_size or 2**30) for position in range(start, end)]
        batch = Batch(
            block_table=tensor([TABLE]),
            prefix_lens=tensor([start]),
            history=tensor([tokens]),
            ring_starts=tensor(self.group.ring_starts([start])) if self.group.ring_size else None,
            query_starts=tensor([0, end - start]),
            tokens=tensor(tokens[start:end]),
            positions=tensor(range(start, end)),
            slots=tensor([TABLE[cell // SIZE] * SIZE + cell % SIZE for cell in cells]),
        )
        check = self.rank.begin(["a"], [batch], None)
        for position in range(start, end):
            if stores is None:
                self.row(position).normal_()
            elif position in stores:
                self.row(position).fill_(stores[position])
        return check.end().done()

    def audit(self, length, **options):
        return self.rank.audit([Prefix("a", [TABLE], length, **options)]).report()


def positions(report):
    return [] if report is None else [violation.position for _, _, violation in report.violations]


def test_an_audit_brings_the_counts_up_to_date(device):
    toy = Toy(device)
    toy.step(0, 11).report()
    counts = toy.rank.audit([Prefix("a", [TABLE], 11)]).report(counts=True).counts
    assert (counts["slots_recorded"], counts["slots_checked"]) == (11, 11)


def test_a_report_is_whole_however_many_checks_have_begun_since(device):
    toy = Toy(device)
    toy.step(0, 11).report()
    toy.row(9, 1).add_(1)
    first, *_ = (toy.rank.audit([Prefix(str(n), [TABLE], 4 if n else 11)]) for n in range(200))
    report = first.report()
    assert (report.requests, report.blocks) == ({"0": (9, 1)}, {Block(0, 7)})


@pytest.mark.parametrize("window", [None, 6])
def test_an_audit_names_the_request_block_and_layer(device, window):
    toy = Toy(device, window=window)
    assert [toy.step(0, 11).report(), toy.audit(11)] == [None, None]
    toy.row(1, 0).add_(1)
    toy.row(9, 1).add_(1)
    report = toy.audit(11)
    assert positions(report) == ([9] if window else [1, 9])
    rank, block, violation = report.violations[-1]
    assert (rank, block, violation.request_id, violation.layers) == (1, Block(0, 7), "a", (1,))
    assert report.requests == {"a": (9 if window else 1, 2)}
    assert Block(0, 7) in report.blocks


@pytest.mark.parametrize(("looks_back", "found"), [(False, [5, 9]), (True, [4, 5])])
def test_an_audit_of_a_ring(device, looks_back, found):
    toy = Toy(device, window=5, ring_size=6)
    assert [toy.step(position, position + 1).report() for position in range(10)] == [None] * 10
    for position in (4, 5, 9):
        toy.row(position).add_(1)
    assert positions(toy.audit(10, looks_back=looks_back)) == found


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("start", [0, 4])
def test_adopted_pages_are_guarded_from_then_on(device, window, start):
    unadopted, toy = Toy(device, window=window), Toy(device, window=window)
    assert unadopted.step(12, 13).report().violations[0][2].reasons == Reason.UNWRITTEN
    if start:
        toy.step(0, start)
    assert toy.rank.adopt(Load(Prefix("a", [TABLE], 12), start, TOKENS)).report() is None
    assert [toy.step(12, 13).report(), toy.audit(13)] == [None, None]
    toy.row(10).add_(1)
    assert positions(toy.audit(13)) == [10]


def test_blocks_of_several_pages_and_their_copies(device):
    toy = Toy(device, pages_per_block=2)
    assert toy.rank.adopt(Load(Prefix("a", [[1]], 8), 0, TOKENS)).report() is None
    toy.cache[:, 8:10] = toy.cache[:, 2:4]
    toy.rank.copy_blocks(0, [1], [4])
    assert toy.rank.audit([Prefix("b", [[4]], 8)]).report() is None
    toy.cache[0, 9, 0] = 0
    report = toy.rank.audit([Prefix("a", [[1]], 8), Prefix("b", [[4]], 8)]).report()
    assert (list(report.requests), report.blocks) == (["b"], {Block(0, 4)})


def test_each_count_is_reported_once(device):
    toy = Toy(device)
    counts = toy.step(0, 5).report(counts=True).counts
    toy.step(5, 6).report()
    counts.update(toy.rank.settle().counts)
    assert (counts["slots_recorded"], counts["slots_checked"]) == (6, 5)
    assert not any(toy.rank.settle().counts.values())


def test_steps_keep_their_numbers_when_the_cache_moves(device):
    toy = Toy(device)
    toy.step(0, 5).report()
    toy.rank.settle()
    toy.cache.untyped_storage().resize_(2 * toy.cache.nbytes)
    toy.rank.follow_memory()
    assert toy.audit(5) is None
    toy.row(2).add_(1)
    report = toy.audit(5)
    assert (report.violations[0][2].step, report.requests) == (3, {"a": (2, 2)})


def twins(device):
    table = torch.nn.Parameter(torch.randn(32, 8, device=device))
    table.data[30] = table.data[10]
    return Twins(lambda: table, placeholders=[0])


@pytest.mark.parametrize(("token", "is_reported"), [(30, False), (0, False), (-5, False), (31, True)])
def test_only_a_twin_may_leave_a_slots_bytes_as_they_were(device, token, is_reported):
    toy = Toy(device, twins=twins(device))
    toy.step(0, 1).report()
    report = toy.step(0, 1, [token], stores={}).report(counts=True)
    assert [bool(part) for part in (report.requests, report.blocks, report.violations)] == [is_reported] * 3
    report.counts.update(toy.rank.settle().counts)
    assert report.counts["violations_found"] == is_reported


def test_a_twin_is_no_finding_though_a_later_audit_reports_first(device):
    toy = Toy(device, twins=twins(device))
    toy.step(0, 1).report()
    step = toy.step(0, 1, [30], stores={})
    toy.rank.audit([Prefix("other", [[9]], 0)]).report(counts=True)
    assert not step.report().has_findings


def test_a_twin_does_not_hide_damage_that_an_earlier_report_has_taken(device):
    toy = Toy(device, twins=twins(device))
    first, second = toy.step(0, 2), toy.step(0, 2, [30, 12], stores={1: torch.nan})
    torch.get_device_module(device).synchronize()
    assert positions(first.report(counts=True)) == [1]
    assert list(second.report().requests) == ["a"]


def test_an_audit_dates_changed_bytes_apart_from_a_wrong_record(device):
    toy = Toy(device)
    toy.step(0, 11).report()
    for _ in range(2):
        assert toy.audit(11) is None
    wrong_table = Prefix("a", [[5, 7, 2]], 11)
    assert toy.rank.audit([wrong_table]).report().changed_bytes == {}
    toy.row(1, 0).add_(1)
    check = toy.rank.audit([wrong_table])
    assert check.changed_bytes().changed_bytes == {"a": (1, 4)}
    report = check.report()
    assert (report.requests, report.changed_bytes) == ({"a": (1, 0)}, {"a": (1, 4)})
