"""Faults put into a live engine, and where they are said to be."""

import io
import json

import pytest
import torch

from integrations.transformers.harness import (
    LAYERS,
    OLD_LAYOUT,
    PAGE,
    WINDOW,
    Run,
    prompt,
    spy,
    spy_on_inputs,
    tiny_model,
)
from kvcanary import CorruptionError, Reason
from kvcanary.monitor import JsonLines, PrometheusCollector

TWO = {"alice": prompt(13, 1), "bob": prompt(14, 2)}
EVERY_LAYER = tuple(range(LAYERS))

both_modes = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])


def places(run):
    return {(v.request_id, v.position, v.sources, v.layers, v.reasons) for v in run.guard.violations}


def flipped(request_id, position, layer, part="v"):
    return (request_id, position, (f"layer{layer}.{part}",), (layer,), Reason.BYTES)


@both_modes
@pytest.mark.parametrize(("kind", "layer"), [("llama", 2), ("gemma2", 1), ("gemma2", 2), ("mistral", 0)])
def test_the_scrub_finds_a_bit_flip(any_device, kind, layer, overlap):
    run = Run(tiny_model(kind, any_device), TWO, use_async_batching=overlap)
    run.actions[3] = lambda: run.flip("bob", 13, layer)
    run.guarded(scrub_period=4)
    assert places(run) == {flipped("bob", 13, layer)}
    assert 3 < run.guard.violations[0].step <= 3 + 4
    assert run.guard.violations[0].affected == ("bob",)


@pytest.mark.cuda
@pytest.mark.usefixtures("graphs_freed")
@both_modes
def test_a_bit_flip_under_cuda_graphs(overlap):
    options = {"use_cuda_graph": True, "kv_padding_interval_size": 256, "max_requests_per_batch": 2}
    run = Run(tiny_model("llama", "cuda"), TWO, use_async_batching=overlap, **options).watch()
    run.actions[6] = lambda: run.flip("bob", 13, 2)
    assert places(run.guarded(scrub_period=4)) == {flipped("bob", 13, 2)}
    assert run.seen["replay"]


@pytest.mark.skipif(OLD_LAYOUT, reason="5.17 has no cache of latents")
@pytest.mark.parametrize(("part", "name"), [(0, "latent"), (1, "rope")])
def test_a_bit_flip_in_latent_attention(device, part, name):
    run = Run(tiny_model("deepseek_v3", device), TWO)
    run.actions[3] = lambda: run.flip("bob", 5, 1, part)
    assert places(run.guarded()) == {flipped("bob", 5, 1, name)}


def test_a_wrong_table_entry(device):
    run = Run(tiny_model("llama", device), TWO)
    run.actions[3] = lambda: run.table("alice").__setitem__(1, run.table("bob")[1])
    first = run.guarded().guard.violations[0]
    assert (first.request_id, first.position, first.step, first.layers) == ("alice", PAGE, 4, EVERY_LAYER)
    assert first.reasons == Reason.TOKEN | Reason.CHAIN
    assert (first.expected, first.found) == (TWO["alice"][PAGE], TWO["bob"][PAGE])


def tamper_with_inputs(run, turn, change):
    spy_on_inputs(run.watch(), lambda inputs: change(inputs) if run.turns == turn + 1 else None)


def test_a_write_that_disagrees_with_the_table(device):
    run = Run(tiny_model("llama", device), TWO)
    tamper_with_inputs(run, 1, lambda inputs: inputs["write_index"][0][1].add_(1))
    first = run.guarded().guard.violations[0]
    assert (first.request_id, first.position, first.reasons, first.step) == ("bob", 14, Reason.MAPPING, 2)
    assert first.found == first.expected + 1


def test_two_requests_given_one_slot(device):
    run = Run(tiny_model("llama", device), TWO)
    tamper_with_inputs(run, 1, lambda inputs: inputs["write_index"][0][0].copy_(inputs["write_index"][0][1]))
    first = run.guarded().guard.violations[0]
    assert (first.request_id, first.step) == ("alice", 2)
    assert Reason.COLLISION in first.reasons


def test_the_model_gets_another_token_than_the_scheduler_has(device):
    run = Run(tiny_model("llama", device), TWO)
    tamper_with_inputs(run, 0, lambda inputs: inputs["input_ids"][0, 3].fill_(1))
    assert places(run.guarded()) == {("alice", 3, (), EVERY_LAYER, Reason.TOKEN)}


def test_the_model_writes_nan(device):
    model = tiny_model("llama", device)
    run = Run(model, {"alice": TWO["alice"]}, new_tokens=1).watch()
    with model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda _, __, out: out * torch.nan):
        run.guarded()
    assert places(run) == {("alice", p, ("layer1.v",), (1,), Reason.NON_FINITE) for p in range(13)}


def test_a_cache_hit_is_audited_at_once(device):
    run = Run(tiny_model("llama", device), dict.fromkeys(TWO, TWO["alice"]), max_batch_tokens=13).watch()
    run.actions[1] = lambda: run.flip("alice", 6, 1)
    first = run.guarded(scrub_period=None).guard.violations[0]
    assert run.seen["hit"] == 1
    assert (first.request_id, first.position, first.layers, first.step) == ("bob", 6, (1,), 1)
    assert first.affected == ("alice", "bob")


def test_a_fork_that_loses_a_layer(device):
    run = Run(tiny_model("llama", device), {"bob": TWO["bob"]}, copies=2).watch()
    run.actions[1] = lambda: [run.row("bob__child#0", 12, 1, part).zero_() for part in (0, 1)]
    run.guarded(scrub_period=None)
    assert run.seen["fork"] == 1
    assert places(run) == {("bob__child#0", 12, ("layer1.k", "layer1.v"), (1,), Reason.BYTES)}
    assert run.guard.violations[0].step == 1


def test_a_page_is_audited_before_a_merge_drops_it(device):
    run = Run(tiny_model("llama", device), dict.fromkeys(TWO, TWO["alice"])).watch()
    run.actions[2] = lambda: run.flip("bob", 12, 2)
    assert places(run.guarded(scrub_period=None)) == {flipped("bob", 12, 2)}
    assert run.seen["merge"] > 2


CROWD = {name: prompt(5, seed) for seed, name in enumerate("abcdef")}
TIGHT = {"num_blocks": 16, "new_tokens": 22, "safety_margin": 0.0}


def test_a_request_is_audited_before_preemption_drops_its_pages(device):
    run = Run(tiny_model("llama", device), CROWD, **TIGHT).watch()
    run.actions[1] = lambda: [run.flip(name, 2, 0) for name in CROWD]
    assert places(run.guarded(scrub_period=None)) == {flipped(name, 2, 0) for name in CROWD}
    assert run.seen["recompute"]


@both_modes
def test_a_page_that_rots_on_the_cpu(any_device, overlap):
    model = tiny_model("llama", any_device)
    run = Run(model, CROWD, **TIGHT, cpu_offload_space=0.001, use_async_batching=overlap).watch()
    offloader, rotten = run.processor.offloading_manager, []

    def rot(request_id):
        blocks = offloader._request_id_to_cpu_blocks[request_id]
        if OLD_LAYOUT:
            page = offloader._cpu_key_cache[0][blocks[0]]
        else:
            page = offloader._cpu_views["full_attention"][blocks["full_attention"][0]]
        page.view(-1).view(torch.uint8)[0] ^= 1

    def restore(original, scheduled):
        for entry in scheduled:
            if entry.state.is_cpu_offloaded and not rotten:
                rotten.extend([entry.state.request_id, run.manager.current_batch])
                run.synchronized(lambda: rot(rotten[0]))
        original(scheduled)

    spy(offloader, "restore_scheduled_requests", restore)
    assert places(run.guarded(scrub_period=None)) == {flipped(rotten[0], 0, 0, "k")}
    assert run.guard.violations[0].step == rotten[1]


def test_a_ring_with_its_pages_swapped(device):
    run = Run(tiny_model("mistral", device), TWO)
    run.actions[3] = lambda: run.table("bob").reverse()
    first = run.guarded().guard.violations[0]
    assert (first.request_id, first.step) == ("bob", 4)
    assert 16 - WINDOW <= first.position < 16


@both_modes
def test_the_final_result_waits_for_the_audit(any_device, overlap):
    run = Run(tiny_model("llama", any_device), TWO, streaming=True, use_async_batching=overlap)
    run.prompts = TWO | {"late": prompt(100, 3)}  # keeps the engine busy after the others finish
    run.actions[5] = lambda: run.flip("bob", 0, 2)
    left = []
    queue = run.manager.output_router.output_queue.queue
    run.guarded(
        scrub_period=None,
        on_violation=lambda _: left.extend(out.is_finished() for out in queue if out.request_id == "bob"),
    )
    assert left == [False] * 11
    assert len(run.tokens["bob"]) == 12
    finished = [output.request_id for output in run.outputs if output.is_finished()]
    assert finished == ["alice", "bob", "late"]


@both_modes
def test_raise_fails_the_result_and_stops_the_engine(any_device, overlap):
    run = Run(tiny_model("llama", any_device), TWO | {"late": prompt(300, 3)}, use_async_batching=overlap)
    run.actions[5] = lambda: run.flip("bob", 0, 2)
    run.guarded(scrub_period=None, on_violation="raise")
    assert sorted(output.request_id for output in run.outputs) == ["alice", "bob", "late"]
    for result in run.results.values():
        assert result.status.name == "FAILED"
        assert "corrupt KV cache: request 'bob': bytes in 'layer2.v': position 0" in result.error
    with pytest.raises(CorruptionError) as raised:
        run.guard.detach()
    assert raised.value.violations[0].request_id == "bob"


def test_log_names_the_request_as_text(device, caplog):
    name = "evil\n\x1b[2J"
    run = Run(tiny_model("llama", device), {name: TWO["bob"]})
    run.actions[5] = lambda: run.flip(name, 0, 2)
    assert len(run.guarded().tokens[name]) == 12
    assert f"request {name!r}: bytes in 'layer2.v'" in caplog.text


def test_json_lines_and_prometheus_take_an_engine_guard():
    pytest.importorskip("prometheus_client")
    run, lines = Run(tiny_model("llama", "cpu"), TWO), io.StringIO()
    run.actions[5] = lambda: run.flip("bob", 0, 2)
    run.guarded(on_violation=JsonLines(lines), scrub_period=None)
    line = json.loads(lines.getvalue())
    assert (line["request_id"], line["layers"], line["affected"]) == ("bob", [2], ["bob"])
    metrics = {family.name: family.samples[0].value for family in PrometheusCollector(run.guard).collect()}
    assert (metrics["kvcanary_steps"], metrics["kvcanary_violations_found"]) == (12, 1)


@pytest.mark.skipif(not OLD_LAYOUT, reason="a fault of 5.17")
def test_the_engines_own_fault_with_a_cached_prompt_and_async_batching(any_device):
    """It takes a page with one token for a full one, and merges it with another request's."""
    model, tokens = tiny_model("llama", any_device), prompt(4 * PAGE, 0)
    prompts = dict.fromkeys("abcdefghijkl", tokens)
    run = Run(model, prompts, max_batch_tokens=16, use_async_batching=True, return_logprobs=True)
    run.manager.generation_config.do_sample = True
    run.guarded()

    def error(result):
        ids = torch.tensor(tokens + result.generated_tokens, device=any_device)
        true = model(ids[None]).logits[0, len(tokens) - 1 : -1].log_softmax(-1)
        return (
            (true.gather(1, ids[len(tokens) :, None])[:, 0].cpu() - torch.tensor(result.logprobs)).abs().max()
        )

    wrong = {name for name, result in run.results.items() if error(result) > 0.1}
    assert wrong
    assert wrong <= set().union(*(violation.affected for violation in run.guard.violations))
    assert Reason.COLLISION in run.guard.violations[0].reasons


@both_modes
def test_a_cancelled_request_is_audited(any_device, overlap):
    run = Run(tiny_model("llama", any_device), TWO, new_tokens=20, streaming=True, use_async_batching=overlap)
    run.actions[3] = lambda: run.flip("bob", 2, 1)
    run.actions[9] = lambda: run.manager.cancel_request("bob")
    assert places(run.guarded(scrub_period=None)) == {flipped("bob", 2, 1)}
