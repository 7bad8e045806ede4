import pytest
import torch

from canary_calls import longs, random_bytes
from kvcanary import Reason, StateGuard
from regions.state_model import SLOTS, Pool, Request


@pytest.fixture
def pool(device):
    return Pool(device)


def test_every_piece_of_a_live_state_is_sampled_once_a_period_when_requests_take_turns(pool):
    a, b, sampled = pool.admit(1, 1), pool.admit(2, 2), []
    row = pool.views["2"]
    for _ in range(4):
        # Each copy has one piece changed, of the first four and the last four.
        pieces = [0, 1, 2, 3, 75, 76, 77, 78]
        pool.copy([1] * 8, list(range(10, 18)))
        for slot, piece in enumerate(pieces, 10):
            row[slot, min(piece * 512 + 511, 39999)] ^= 1
        pool.guard.audit_slots(range(10, 18))
        sampled += [pieces[violation.slot - 10] for violation in pool.guard.drain()]
        assert pool.step((a, [7])) + pool.step((b, [7])) == []
    assert sorted(sampled) == pieces


@pytest.mark.parametrize("steps_before", range(4))
def test_a_long_run_is_found_at_once_and_stays_with_what_is_computed_from_it(pool, steps_before):
    a, b = pool.admit(1, 1), pool.admit(2, 2)
    for _ in range(steps_before):
        pool.step((a, [7]))
    pool.views["2"][1, 777 : 777 + 4 * 512] ^= 1
    assert pool.step((b, [7]), (a, [7, 8]), also={(1, 1): 9}) == [1]
    (found,) = pool.guard.drain()
    assert (found.reasons, found.sources, found.last_good_step) == (Reason.BYTES, ("2",), found.step - 1)
    assert pool.step((Request(3, 3, a.tokens[:-1]), [1]), reads=[9]) == [3]
    assert pool.found() == [(Reason.CHAIN, 3, 9, ())]
    assert pool.admit(1, 1).tokens


def test_a_checkpoint_does_not_launder_damage(pool):
    a = pool.admit(1, 1)
    pool.views["1"][1] = 0
    pool.guard.checkpoint([1, -1])
    assert pool.found() == [(Reason.BYTES, None, 1, ("1",))]
    assert pool.step((a, [7])) == [1]


@pytest.mark.parametrize("byte", [0, 16383, 16384, 39999])
def test_one_bit_is_found_in_a_checkpoint_and_in_a_cleared_slot(pool, byte):
    a = pool.admit(1, 1)
    pool.guard.checkpoint([1])
    for view in pool.views.values():
        view[2] = 0
    pool.views["2"][1:3, byte] ^= 128
    assert pool.step((a, [7]), (Request(2, 2), [7]), reads=[1, 2]) == [1, 2]
    assert pool.found() == [(Reason.BYTES, 1, 1, ("2",)), (Reason.STALE_BYTES, 2, 2, ("2",))]


def test_strided_sources_and_more_than_64_are_named(device):
    memory = random_bytes(70, 6, SLOTS, 10, device=device).view(torch.bfloat16)
    pool = Pool(device)
    pool.guard = StateGuard({str(i): layer.permute(1, 2, 0) for i, layer in enumerate(memory)})
    a = pool.admit(1, 4)
    memory[:, :, [3, 5]] = 0
    assert pool.step((a, [7])) == []
    memory.view(torch.int16)[[2, 69], 5, 4, 4] ^= 1
    assert pool.step((a, [7])) == [1]
    assert pool.found() == [(Reason.BYTES, 1, 4, ("2", "69"))]


@pytest.mark.parametrize("position", [0, 1023, 1024, 19999])
def test_any_token_of_a_long_history_counts(pool, position):
    a = pool.admit(1, 1, 20000)
    assert pool.step((a, [7])) == []
    a.tokens[position] += 1
    assert (pool.step((a, [7])), pool.found()) == ([1], [(Reason.CHAIN, 1, 1, ())])


@pytest.mark.parametrize("history", [None, [[100]], [[100, -1, 102, 103, 104]]])
def test_a_history_with_gaps_is_counted_and_not_compared(pool, history):
    assert pool.step((pool.admit(1, 1), [7]), history=history) == []
    stats = pool.guard.stats()
    assert (stats.steps, stats.slots_recorded, stats.slots_checked, stats.slots_without_history) == (
        2,
        2,
        1,
        1,
    )
    assert (stats.bytes_checked, stats.bytes_skipped) == (40 + 512 + 20 * 512, 1024 + 40000 - 20 * 512)


def test_persistent_tables_and_padding(pool):
    a, b = pool.admit(1, 1, 2), pool.admit(2, 2, 2)
    tables = {"block_table": [[]] * 3, "history": [b.tokens[:], [0, 0], a.tokens[:]], "identities": [0, 9, 0]}
    work = (a, [7]), (b, [7]), (Request(-1, 0), [0]), (Request(-1, 0), [0]), (Request(-1, 0), [])
    assert pool.step(*work, reads=[1, 2, 0, -1, 5], rows=[2, 0, -1, -1, -1], **tables) == []
    assert (pool.found(), pool.guard.stats().slots_without_history) == ([], 0)


def test_each_node_of_a_tree_stands_for_its_own_path(pool):
    a, parents = pool.admit(1, 1), [-1, 0, 0, 2, -1]
    prefix = a.tokens[:]
    a.slot = 14
    pool.step(
        (a, [50, 51, 52, 53, 54]), reads=[1], also={(1, n): 9 + n for n in range(1, 5)}, parents=parents
    )
    paths = [[50], [50, 51], [50, 52], [50, 52, 53], [54]]
    work = [(Request(node, 10 + node, prefix + path), []) for node, path in enumerate(paths)]
    assert pool.step(*work) == []
    assert pool.step(*work, reads=[14, 12, 11, 13, 10]) == [0, 1, 2, 4]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"reads": [-1]}, Reason.UNWRITTEN),
        ({"reads": [7]}, Reason.UNWRITTEN),
        ({"reads": [0]}, Reason.RESERVED_PAGE),
        ({"reads": [SLOTS]}, Reason.RANGE),
        ({"reads": [-(2**63)]}, Reason.RANGE),
        ({"prefix_lens": [2**63 - 1]}, Reason.RANGE),
        ({"query_starts": [0, 2]}, Reason.RANGE),
        ({"rows": [1]}, Reason.RANGE),
    ],
)
def test_wild_values_drop_their_request(pool, overrides, reason):
    assert pool.step((pool.admit(1, 1), [7]), **overrides) == [1]
    assert [found[:2] for found in pool.found()] == [(reason, 1)]
    assert pool.guard.stats().slots_skipped == 1


def test_bad_writes_are_reported_and_drop_their_requests_next(pool):
    a, b, c, d = Request(1, 1), Request(2, 1), Request(3, SLOTS), Request(4, 4)
    pool.step((a, [7]), (b, [7]), (c, [7]))
    assert sorted(found[0] for found in pool.found()) == [Reason.RANGE, Reason.COLLISION]
    pool.step((d, [7]), parents=[0])
    assert pool.found() == [(Reason.RANGE, 4, None, ())]
    assert pool.step((a, []), (b, []), (c, []), (d, [])) == [1, 2, 3, 4]


def test_bad_lists_on_the_device(pool, device):
    a, _, _ = pool.admit(1, 1), pool.admit(2, 2), pool.admit(3, 3)
    pool.guard.copy_slots(longs([1, 2, SLOTS, -1, 1], device), longs([5, 5, 3, 1, 0], device))
    assert sorted(found[0] for found in pool.found()) == [Reason.RANGE, Reason.COLLISION]
    assert pool.step((a, []), (Request(8, 5, a.tokens), []), (Request(9, 0, a.tokens), [])) == [8, 9]
    pool.found()
    pool.guard.free_slots([2])
    pool.guard.audit_slots([1, 2, 3])
    assert [(found[0], found[2]) for found in pool.found()] == [(Reason.FREED, 2), (Reason.UNWRITTEN, 3)]


def test_a_record_without_its_verify_is_reported(pool, device):
    a, b = pool.admit(1, 1), pool.admit(2, 2)
    pool.guard.record(pool.batch([(a, [7]), (b, [7])]), longs([1, 2], device))
    pool.guard.record(pool.batch([(b, [7])]), longs([2], device))
    assert [found[0] for found in pool.found()] == [Reason.RANGE, Reason.POSITION]


def test_the_result_loses_no_request_when_the_log_is_full(pool):
    crowd = [(Request(id, -1, [1]), []) for id in range(2500)]
    assert pool.step(*crowd) == list(range(2500))
    assert pool.guard.stats().violations_dropped == 2500 - len(pool.found()) > 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda p, b, i: StateGuard({"a": i, "b": i.repeat(2)}),
            ValueError,
            r"'b': expected a non-empty \[1,",
        ),
        (lambda p, b, i: StateGuard({"a": i[0]}), ValueError, "'a': expected a non-empty"),
        (
            lambda p, b, i: StateGuard({"a": i}, reserved_slots=[1]),
            ValueError,
            "reserved_slots: expected 0 to 0",
        ),
        (lambda p, b, i: StateGuard({"a": i}, scrub_period=0), ValueError, "scrub_period"),
        (lambda p, b, i: p.guard.verify(None, i), TypeError, "block_table"),
        (lambda p, b, i: p.guard.verify(b, [1]), TypeError, "reads: expected a torch.Tensor"),
        (lambda p, b, i: p.guard.verify(b, i.float()), TypeError, "reads: expected dtype"),
        (lambda p, b, i: p.guard.record(b, i), ValueError, r"writes: expected shape \[2\]"),
        (lambda p, b, i: p.step((Request(1, 1), [1]), tokens=None), ValueError, "tokens: expected both"),
        (lambda p, b, i: p.step(*[(Request(1, 1), [])] * 16385), ValueError, "requests: expected 0 to 16384"),
        (lambda p, b, i: p.guard.checkpoint([SLOTS]), ValueError, "slots: expected indices"),
        (lambda p, b, i: p.guard.copy_slots([1], [2, 3]), ValueError, r"target: expected shape \[1\]"),
        (lambda p, b, i: p.guard.copy_slots([1, 2], [3, 3]), ValueError, "target: expected each index once"),
        (lambda p, b, i: (p.views["0"].resize_(10**6), p.guard.verify(b, i)), RuntimeError, "has moved"),
    ],
)
def test_bad_input(pool, device, call, error, message):
    with pytest.raises(error, match=message):
        call(pool, pool.batch([(Request(1, 1), [7, 8])]), longs([1], device))


@pytest.mark.cuda
def test_a_graph_of_a_step_reads_its_tensors_afresh():
    pool, graph = Pool(torch.device("cuda")), torch.cuda.CUDAGraph()
    batch = pool.batch([(pool.admit(1, 1), [7])], history=[[100, 101, 102, 103, 104] + [7] * 20])
    slot = longs([1], "cuda")
    with torch.cuda.graph(graph):
        damaged = pool.guard.verify(batch, slot)
        for view in pool.views.values():
            view[1].add_(1)
        pool.guard.record(batch, slot)
        batch.prefix_lens += 1
    for _ in range(10):
        graph.replay()
    assert (damaged.tolist(), pool.found()) == ([False], [])
    pool.scramble(1)
    graph.replay()
    assert (damaged.tolist(), pool.found()) == ([True], [(Reason.BYTES, 1, 1, ("0", "1", "2"))])
