import copy
import itertools
import logging
import random

import pytest
import torch

import oracle
from canary_calls import random_bytes
from kvcanary import CorruptionError, Reason, Seal

CHUNK = 16384


def named(seal):
    return sorted(name for violation in seal.drain() for name in violation.sources)


def audited(seal):
    seal.audit()
    return named(seal)


def odd_views(device):
    data = random_bytes(4 * CHUNK, device=device)
    views = {
        f"{size} at {at}": data[at : at + size] for size in (1, 7, 512, 520, 4700) for at in (0, 1, 2, 8)
    }
    return views | {
        "chunks and a tail": data[: 2 * CHUNK + 9 * 512 + 3],
        "scalar": data.view(torch.float32)[5],
        "empty": data[:0],
        "transposed fp8": data[:6000].view(torch.float8_e4m3fn).view(60, 100).t(),
        "transposed bf16": data[:6000].view(torch.bfloat16).view(30, 100).t(),
        "columns": data.view(torch.int64).view(64, -1)[:, 3:40],
        "repeated": data[:10].expand(7, 10),
        "complex": data[:800].view(torch.complex64)[::3],
        "8 axes": data[: 3**8].view([3] * 8)[(slice(0, 3, 2),) * 8].permute(3, 1, 7, 0, 2, 6, 5, 4),
    }


def test_digests_are_the_specified_ones_for_any_strides(device):
    views = odd_views(device)
    seal = Seal(views)
    assert seal.digests() == {
        name: oracle.tensor_digest(oracle.logical_bytes(v)) for name, v in views.items()
    }
    assert (audited(seal), seal.stats().bytes_checked) == ([], sum(view.nbytes for view in views.values()))


def test_a_bit_counts_only_in_the_tensors_that_hold_it(device):
    views, rng = odd_views(device), random.Random(0)
    data, seal = views["1 at 0"].as_strided([4 * CHUNK], [1]), Seal(views)
    before = {name: oracle.logical_bytes(view) for name, view in views.items()}
    for byte in [0, 511, 512, 4707, 4708, CHUNK, 2 * CHUNK + 9 * 512 + 2, *rng.sample(range(7000), 20)]:
        data[byte] ^= (bit := 1 << rng.randrange(8))
        assert audited(seal) == sorted(n for n, v in views.items() if oracle.logical_bytes(v) != before[n])
        data[byte] ^= bit


@pytest.mark.parametrize("size", [8, 512, CHUNK])
def test_parts_that_change_places_are_found(device, size):
    weight = random_bytes(2, size, device=device)
    seal = Seal({"w": weight})
    before = seal.digests()
    weight.copy_(weight.flip(0))
    assert audited(seal) == ["w"]
    assert seal.digests() != before


@pytest.mark.parametrize("period", [1, 3, 16])
def test_every_chunk_is_checked_once_a_period_and_dated_early(device, period):
    tensors = {"a": random_bytes(5 * CHUNK + 1, device=device), "b": random_bytes(3 * CHUNK, device=device)}
    seal, step = Seal(tensors, scrub_period=period), 0
    for name, tensor in tensors.items():
        for byte in range(0, len(tensor), CHUNK):
            tensor[byte] ^= 1
            for _ in range(period):
                seal.check()
            (found,) = seal.drain()
            assert (found.reasons, found.sources, found.count, found.slot) == (Reason.BYTES, (name,), 1, None)
            assert found.last_good_step == step < found.step
            tensor[byte] ^= 1
            assert audited(seal) == []
            step += period
    stats, total = seal.stats(), 8 * CHUNK + 1
    assert (stats.steps, stats.violations_found) == (step, 9)
    assert (stats.bytes_checked, stats.bytes_skipped) == (18 * total, 9 * (period - 1) * total)


@pytest.mark.parametrize("healthy_steps", range(6, 10))
def test_a_date_is_never_late_and_stays(device, healthy_steps):
    weight = random_bytes(4 * CHUNK, device=device)
    seal, dates = Seal({"w": weight}, scrub_period=4), []
    for step in range(healthy_steps + 8):
        weight[0] ^= step == healthy_steps
        seal.check()
        dates += [violation.last_good_step for violation in seal.drain()]
    assert healthy_steps - 4 < dates[0] == dates[1] <= healthy_steps


@pytest.mark.parametrize("steps_before", range(4))
def test_scales_and_long_runs_are_found_at_once(device, steps_before):
    tensors = {"w": random_bytes(20 * CHUNK, device=device), "scale": torch.full([128], 0.5, device=device)}
    seal = Seal(tensors, scrub_period=4)
    for _ in range(steps_before):
        seal.check()
    tensors["w"][1000 : 1000 + 4 * CHUNK] = 0
    tensors["scale"][127] = 1
    seal.check()
    assert named(seal) == ["scale", "w"]


def test_an_update_accepts_only_the_tensors_that_it_names(device):
    tensors = dict(zip("abc", random_bytes(3, CHUNK + 5, device=device), strict=True))
    seal = Seal(tensors)
    for tensor in tensors.values():
        tensor[-1] ^= 1
    seal.update([])
    seal.update(iter(["b"]))
    assert audited(seal) == ["a", "c"]
    seal.update()
    assert audited(seal) == []
    seal.update({"a": (replacement := torch.zeros_like(tensors["a"]))})
    tensors["a"][0] ^= 1
    assert audited(seal) == []
    replacement[0] = 1
    assert audited(seal) == ["a"]


def test_a_parameter_is_followed_to_other_memory_and_strides(device):
    weight = torch.nn.Parameter(torch.randn(40, 300, device=device).t())
    seal = Seal({"w": weight}, scrub_period=1)
    weight.data = weight.data.contiguous()
    assert audited(seal) == []
    weight.data = weight.data * 2
    seal.check()
    assert named(seal) == ["w"]
    weight.untyped_storage().resize_(0)
    for call in (seal.check, seal.audit, seal.update, seal.digests):
        with pytest.raises(ValueError, match="tensor 'w': expected"):
            call()
    weight.data = torch.zeros(3, device=device)
    with pytest.raises(ValueError, match=r"tensor 'w': expected torch.float32 \[300, 40\]"):
        seal.update()


def test_a_flood_loses_no_name(device):
    scales = torch.zeros(3000, device=device)
    seal = Seal(
        {str(index): scale for index, scale in enumerate(scales)}, on_violation=lambda violation: None
    )
    scales += 1
    for _ in range(2):
        seal.check()
        seal.check()
        assert sorted((int(v.sources[0]), v.count) for v in seal.drain()) == [(i, 2) for i in range(3000)]


def test_it_logs_or_raises_in_its_own_words(device, caplog):
    scale = torch.ones(1, device=device)
    logs, raises = Seal({"s": scale}), Seal({"s": scale}, on_violation="raise")
    scale += 1
    with caplog.at_level(logging.ERROR):
        audited(logs)
    assert "corrupt sealed tensor: bytes in 's'" in caplog.text
    with pytest.raises(CorruptionError, match="corrupt sealed tensor: bytes in 's'"):
        audited(raises)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: Seal([w]), TypeError, "tensors: expected a mapping"),
        (lambda w: Seal({}), ValueError, "tensors: expected at least one"),
        (lambda w: Seal({"w": None}), TypeError, "tensor 'w': expected a torch.Tensor"),
        (lambda w: Seal({"w": w[:0]}), ValueError, "bytes: expected 1 to"),
        (lambda w: Seal({"w": w.to("meta")}), ValueError, "tensor 'w': expected a"),
        (lambda w: Seal({"w": w.to_sparse()}), ValueError, "tensor 'w': expected a dense"),
        (lambda w: Seal({"w": w.expand(2**40, 4)}), ValueError, "tensor 'w': expected memory"),
        (lambda w: Seal({"w": w[(None,) * 8]}), ValueError, "at most 8 axes"),
        (lambda w: Seal({"w": w}, scrub_period=0), ValueError, "scrub_period: expected 1 to"),
        (lambda w: Seal({"w": w}, scrub_period=None), TypeError, "scrub_period: expected an integer"),
        (lambda w: Seal({"w": w}, on_violation="warn"), ValueError, "on_violation"),
        (lambda w: Seal({"w": w}).update("w"), TypeError, "names: expected a collection"),
        (lambda w: Seal({"w": w}).update(["v"]), ValueError, "names: expected those of sealed"),
        (lambda w: Seal({"w": w}).update(itertools.repeat("w")), ValueError, "names: expected at most"),
        (lambda w: Seal({"w": w}).update({"w": w.half()}), ValueError, "as it was sealed"),
        (lambda w: copy.deepcopy(Seal({"w": w})), TypeError, "cannot be pickled"),
    ],
)
def test_bad_input(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, device=device))


@pytest.mark.cuda
def test_a_replayed_check_moves_on():
    weight = random_bytes(8 * CHUNK, device="cuda")
    seal, graph = Seal({"w": weight}, scrub_period=8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        seal.check()
    weight[5 * CHUNK] ^= 1
    for _ in range(8):
        graph.replay()
    assert [(violation.step, violation.count) for violation in seal.drain()] == [(6, 1)]


@pytest.mark.cuda
@pytest.mark.large
def test_a_tensor_past_4_gib():
    weight = torch.zeros(2**32 + CHUNK, dtype=torch.uint8, device="cuda")
    seal = Seal({"w": weight})
    assert audited(seal) == []
    weight[-1] = 1
    assert audited(seal) == ["w"]
