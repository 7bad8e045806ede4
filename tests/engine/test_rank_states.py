"""Recurrent states in a rank's checks, for more groups of layers than one launch takes."""

import pytest
import torch

from kvcanary import Batch, Reason
from kvcanary.engine._groups import Block, LayerGroup
from kvcanary.engine._prefixes import Prefix
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._states import StateAccess, StateGroup

NAMES, SLOTS = ["a", "b", "c"], 9


class Hybrid:
    """Each step gives every request a token. Group g keeps request r's state in block `tables[g, r]`."""

    def __init__(self, device, groups, by_cell):
        self.device, self.by_cell, self.length = device, by_cell, 0
        self.cache = torch.zeros(4, 16, 8, device=device)
        self.pools = [torch.zeros(SLOTS, 3 + 5000 * (group % 2), device=device) for group in range(groups)]
        self.tables = self.tensor([[1 + (row + group) % 4 for row in range(3)] for group in range(groups)])
        states = [
            StateGroup({group: {f"state{group}": pool}}, [0], pool=group)
            for group, pool in enumerate(self.pools)
        ]
        attention = LayerGroup(layers={99: {"kv": self.cache}}, reserved_pages=[0])
        self.rank = RankGuard([attention], rank=0, scrub_period=None, twins=None, states=states)

    def tensor(self, values):
        return torch.tensor(values, device=self.device)

    def access(self, group, **cells):
        """Each keyword has cells of the group's table, which goes on with the blocks 5 to 8."""
        table = torch.cat([self.tables[group], self.tensor([5, 6, 7, 8])]).int()
        given = {
            "reads": [0, 1, 2] if self.length else [-1] * 3,
            "writes": [0, 1, 2],
            "copied_from": None,
        } | cells
        fields = {name: each and self.tensor(each) for name, each in given.items()}
        if self.by_cell:
            return StateAccess(**fields, table=table)
        return StateAccess(
            **{
                name: None if each is None else table[each].where(each >= 0, -1)
                for name, each in fields.items()
            }
        )

    def step(self, special=None, then=lambda: None, late=False, **cells):
        """`cells` are for the group `special` alone, and `then` is the end of the forward."""
        positions, pages = self.tensor([self.length] * 3), self.tensor([[1], [2], [3]])
        batch = Batch(
            block_table=pages,
            prefix_lens=positions,
            query_starts=self.tensor([0, 1, 2, 3]),
            tokens=self.tensor([7, 8, 9]),
            positions=positions,
            slots=pages[:, 0] * 16 + positions,
        )
        check = self.rank.begin(NAMES, [batch], None)
        groups = range(len(self.pools))
        self.cache[1:, self.length].normal_()
        accesses = tuple(self.access(each, **cells if each == special else {}) for each in groups)
        check.verify_states(tuple(each._replace(writes=None) for each in accesses) if late else accesses)
        if late:
            check.end()
        for pool, table in zip(self.pools, self.tables, strict=True):
            pool[table] = torch.randn(3, pool.shape[1], device=self.device)
        then()
        self.length += 1
        if not late:
            return check.end().done()
        check.record_states(accesses)
        return check.done()


forms = pytest.mark.parametrize("by_cell", [False, True], ids=["blocks", "cells"])


@forms
@pytest.mark.parametrize(("groups", "bad"), [(1, 0), (3, 1), (4, 3), (5, 4), (6, 5), (6, 0)])
def test_each_group_names_its_own_request_block_and_layer(device, groups, bad, by_cell):
    toy = Hybrid(device, groups, by_cell)
    healthy = [toy.step() for _ in range(4)]
    block = int(toy.tables[bad, 1])
    toy.pools[bad][block] += 1
    assert [check.report() for check in healthy] == [None] * 4
    report = toy.step().report()
    assert report.requests == {"b": (3, 4)}
    seen = [(where, found.request_id, found.layers, found.reasons) for _, where, found in report.violations]
    assert seen == [(Block(bad, block), "b", (bad,), Reason.BYTES)]


@forms
def test_steps_in_flight_keep_their_own_verdicts(device, by_cell):
    toy = Hybrid(device, 3, by_cell)
    checks = [toy.step(), toy.step(), toy.step(2, reads=[0, 1, -1])]
    reports = [check.report() for check in checks]
    assert [list(report.requests) if report else [] for report in reports] == [[], [], ["c"]]


@forms
@pytest.mark.parametrize("is_spoilt", [False, True])
def test_a_checkpoint_that_one_group_copies_away_and_back_is_compared_whole(device, by_cell, is_spoilt):
    toy = Hybrid(device, 3, by_cell)
    pool, live = toy.pools[1], int(toy.tables[1, 2])
    assert toy.step(1, lambda: pool[5].copy_(pool[live]), checkpoints=[2], copied_to=[3]).report() is None
    pool[5, 4321] += is_spoilt
    pool[live] = pool[5]
    report = toy.step(1, copied_from=[0, 1, 3]).report()
    assert (list(report.requests) if report else []) == ["c"] * is_spoilt


@forms
def test_states_that_are_written_after_the_check_has_ended_and_an_audit_has_run(device, by_cell):
    toy = Hybrid(device, 5, by_cell)

    def audit():
        assert toy.rank.audit([Prefix("a", [[1]], toy.length + 1)]).report() is None

    assert [toy.step(then=audit, late=True).report() for _ in range(3)] == [None] * 3
    toy.pools[4][int(toy.tables[4, 1])] += 1
    check = toy.step(late=True)
    assert list(check.report().requests) == ["b"]
    with pytest.raises(RuntimeError, match="this step is done"):
        check.record_states(())


def test_a_cell_outside_the_table_is_a_finding(device):
    toy = Hybrid(device, 2, by_cell=True)
    assert toy.step().report() is None
    report = toy.step(1, reads=[7, 1, 2]).report()
    assert (list(report.requests), report.violations[0][2].reasons) == (["a"], Reason.RANGE)
