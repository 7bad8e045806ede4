import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from canary_calls import longs
from kvcanary import ops

UNTOUCHED = -7
MARGIN = 2
WILD = st.sampled_from([-1, -(2**63), 2**63 - 1, 2**32, 2**32 + 1])


def model(tokens, offsets, rows, shape):
    pool = [[UNTOUCHED] * (shape[1] + MARGIN) for _ in range(shape[0] + MARGIN)]
    for row, (begin, end) in zip(rows, itertools.pairwise(offsets), strict=True):
        if 0 <= row < shape[0] and 0 <= begin <= end <= len(tokens):
            kept = tokens[begin:end][: shape[1]]
            pool[row][: len(kept)] = kept
    return pool


def arguments(device, tokens, offsets, rows, shape):
    """`pool_out` is a corner of the second result, so that a stray write shows."""
    around = torch.full([side + MARGIN for side in shape], UNTOUCHED, dtype=torch.int32, device=device)
    return {
        "flat_in": longs(tokens, device),
        "offsets": longs(offsets, device),
        "req_pool_indices": longs(rows, device),
        "pool_out": around[:-MARGIN, :-MARGIN],
    }, around


def scatter(device, *case):
    given, around = arguments(device, *case)
    ops.launch_scatter_req_token_ids_kernel(**given)
    return around.tolist()


def test_ranges_go_to_the_start_of_their_rows_and_are_cut_at_the_end(device):
    pool = scatter(device, [1, 2, 3, 4, 5, 6], [0, 4, 4, 6], [2, 1, 0], (3, 3))
    assert [row[:4] for row in pool[:3]] == [[5, 6, -7, -7], [-7] * 4, [1, 2, 3, -7]]


@given(data=st.data(), width=st.integers(0, 9), total=st.integers(0, 30))
def test_hostile_rows_and_offsets(device, data, width, total):
    rows = data.draw(st.lists(st.integers(-1, 8) | WILD, max_size=6, unique=True))
    edge = st.one_of(*[st.integers(0, total)] * 5, st.just(total + 1), WILD)
    offsets = data.draw(st.lists(edge, min_size=len(rows) + 1, max_size=len(rows) + 1))
    case = (
        list(range(100, 100 + total)),
        data.draw(st.sampled_from([sorted(offsets), offsets])),
        rows,
        (8, width),
    )
    assert scatter(device, *case) == model(*case)


@pytest.mark.parametrize(("count", "width"), [(3, 50_021), (989, 111), (66_000, 2)])
def test_any_batch_size(device, count, width):
    rng = random.Random(count)
    offsets = [0, *itertools.accumulate(rng.randint(width // 2, width + 2) for _ in range(count))]
    case = rng.choices(range(2**31), k=offsets[-1]), offsets, rng.sample(range(count), count), (count, width)
    assert scatter(device, *case) == model(*case)


@pytest.mark.cuda
def test_a_graph_follows_offsets_that_change():
    tokens = list(range(9))
    given, around = arguments("cuda", tokens, [0, 0, 0], [1, 0], (2, 6))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.launch_scatter_req_token_ids_kernel(**given)
    for offsets in ([0, 2, 9], [1, 7, 8]):
        around.fill_(UNTOUCHED)
        given["offsets"].copy_(torch.tensor(offsets))
        graph.replay()
        assert around.tolist() == model(tokens, offsets, [1, 0], (2, 6))


@pytest.mark.parametrize(
    ("error", "name", "change"),
    [
        (TypeError, "flat_in", torch.Tensor.int),
        (ValueError, "flat_in", lambda tokens: tokens[None]),
        (ValueError, "offsets", lambda offsets: offsets[1:]),
        (TypeError, "req_pool_indices", torch.Tensor.tolist),
        (TypeError, "pool_out", torch.Tensor.long),
        (ValueError, "pool_out", torch.Tensor.t),
        (ValueError, "pool_out", lambda pool: pool[:1].expand(2, -1)),
    ],
)
def test_a_bad_argument_is_named(device, error, name, change):
    given, _ = arguments(device, [1, 2], [0, 2], [1], (2, 3))
    with pytest.raises(error, match=f"^{name}: expected"):
        ops.launch_scatter_req_token_ids_kernel(**{**given, name: change(given[name])})
