"""NaN or Inf in one request's logits, with a clean cache."""

import copy
import json
import math

import pytest
import torch

from integrations.transformers.harness import Run, prompt, spy, tiny_model
from kvcanary import Reason
from kvcanary.integrations.transformers import attach

PROMPTS = {"ann": prompt(6, 0), "bob": prompt(9, 1), "cat": prompt(30, 2)}
pytestmark = pytest.mark.usefixtures("graphs_freed")


@pytest.fixture(params=[False, True], ids=["eager", "graphs"])
def graphs(request, any_device):
    if request.param and any_device.type != "cuda":
        pytest.skip("needs CUDA graphs")
    return request.param


def serve(device, mode, fault, *, times=1, **options):
    """`fault(entries)` gives the row that is spoilt in a step, if any. It works in a graph too."""
    model = copy.deepcopy(tiny_model("llama", device))
    added, rows = torch.zeros(1024, 1, device=device), []
    model.lm_head.register_forward_hook(
        lambda module, inputs, logits: torch.cat(
            [logits[..., :-1], logits[..., -1:] + added[: logits.shape[-2]]], -1
        )
    )
    model._supports_logits_to_keep = lambda: True
    run = Run(model, PROMPTS, streaming=True, max_batch_tokens=16, **options)
    guard = attach(run.manager, on_violation=mode) if mode else None
    run.watch()

    def compute(original, *arguments):
        io = run.processor.inputs_and_outputs
        io = io.io_pairs[io.current_pair].host_io if hasattr(io, "io_pairs") else io
        row = fault([entry for entry in io.requests_in_batch if entry.has_new_token])
        run.synchronized(added.zero_)
        if row is not None and len(rows) < times:
            rows.append(row)
            run.synchronized(lambda: added[row].fill_(math.nan))
        original(*arguments)

    spy(run.processor.model_runner, "compute_batch", compute)
    run.guard = guard
    run.finish()
    assert rows or not times
    return run


def bob_from(length):
    def fault(entries):
        states = [entry.state for entry in entries]
        rows = [n for n, state in enumerate(states) if state.request_id == "bob"]
        return rows[0] if rows and states[rows[0]].position_offset >= length else None

    return fault


@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("length", [9, 12, 20], ids=["first", "full page", "last"])
def test_only_that_request_is_recomputed(any_device, graphs, overlap, length):
    options = {"use_async_batching": overlap, "use_cuda_graph": graphs}
    right = serve(any_device, None, bob_from(length), times=0, **options).tokens
    wrong = serve(any_device, None, bob_from(length), **options).tokens
    assert [name for name in right if wrong[name] != right[name]] == ["bob"]
    run = serve(any_device, "heal", bob_from(length), **options)
    assert run.tokens == right
    assert bool(run.seen["replay"]) == graphs
    seen = [(each.request_id, each.position, each.reasons, each.sources) for each in run.guard.violations]
    assert seen == [("bob", length, Reason.NON_FINITE, ("logits",))]
    assert (run.guard.stats().requests_healed, run.guard.stats().faults) == (1, 0)


@pytest.mark.parametrize(("mode", "healed"), [("heal", 2), ("fail", 0)])
def test_nan_that_stays_fails_the_request_and_no_other(any_device, mode, healed):
    run = serve(any_device, mode, bob_from(12), times=99, use_async_batching=True)
    errors = {name: result.error for name, result in run.results.items() if result.error}
    assert list(errors) == ["bob"]
    assert errors["bob"].startswith("NaN or Inf in the logits from position 12")
    assert (run.guard.stats().requests_healed, len(run.guard.violations)) == (healed, healed + 1)


def test_rows_of_padding_and_unfinished_prefills_raise_no_alarm(any_device, graphs):
    run = serve(
        any_device, "raise", lambda entries: slice(len(entries), None), times=99, use_cuda_graph=graphs
    )
    assert run.seen["chunk"]
    assert (len(run.tokens), run.guard.violations) == (3, [])


def unguarded(run, folder, monkeypatch):
    monkeypatch.setenv("KVCANARY_LOG", str(folder / "events"))
    assert run.guarded(on_violation="heal").guard.stats().faults == 0
    return json.loads((folder / "events").read_text().splitlines()[0])["unguarded"]


def test_with_sampling_the_logits_are_named_as_unguarded(device, tmp_path, monkeypatch):
    run = Run(tiny_model("llama", device), PROMPTS, copies=2)
    assert unguarded(run, tmp_path, monkeypatch)[0].startswith("logits (with do_sample")


def test_so_are_those_in_graphs_from_before(any_device, graphs, tmp_path, monkeypatch):
    run = Run(tiny_model("llama", any_device), PROMPTS, use_cuda_graph=graphs).watch()
    assert any("logits" in each for each in unguarded(run, tmp_path, monkeypatch)) == graphs
