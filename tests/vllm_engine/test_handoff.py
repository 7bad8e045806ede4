"""From prefill to decode, with a connector that stands in for NIXL's. test_two_servers.py has the real one."""

import contextlib
import math
from unittest import mock

import pytest
import torch

from kvcanary.engine._manifest import decode
from promises import LONGER, NEW, PAGE, PAIR, SHARED, prompt
from vllm_engine.connector import PARKED
from vllm_engine.harness import Engine

PAGES = -(-len(LONGER) // PAGE)


@contextlib.contextmanager
def start(model, mode, *, known=True, **options):
    from vllm.config import KVTransferConfig

    config = KVTransferConfig(
        kv_connector="PeerConnector",
        kv_connector_module_path="vllm_engine.connector",
        kv_role="kv_both",
        kv_connector_extra_config={"beside_steps": True, "can_reset": False},
        kv_load_failure_policy="recompute",
    )
    kinds = {"vllm_engine.connector.PeerConnector"} if known else set()
    with (
        mock.patch("kvcanary.integrations.vllm._connector._FROM_A_PEER", kinds),
        Engine(model, mode, kv_transfer_config=config, **options) as engine,
    ):
        yield engine


def prefill(engine, tokens=LONGER):
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": {"do_remote_decode": True}})
    (output,) = engine.llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
    return output.kv_transfer_params


def go_on(engine, params, tokens=LONGER, *, flush=True, new_tokens=NEW, **options):
    if flush:
        engine.flush()
    extra_args = {"kv_transfer_params": dict(params)}
    return engine.generate({"a": tokens}, new_tokens, extra_args=extra_args, **options)["a"]


def spoil(params, block=3, group=-1, change=torch.neg):
    pages = PARKED[params["parked"]][group]
    pages[block] = [change(page) for page in pages[block]]
    return params


@pytest.fixture(scope="module")
def right(models):
    with start(models["llama"], "off") as engine:
        answer = go_on(engine, prefill(engine))
        assert answer != go_on(engine, spoil(prefill(engine)))
    return answer


@pytest.mark.parametrize("async_scheduling", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("kind", ["llama", "windows"])
def test_damage_on_the_way_is_healed_before_anything_reads_it(models, kind, async_scheduling):
    def serve(engine):
        groups = range(len(engine.scheduler.kv_cache_config.kv_cache_groups))
        answers = [engine.generate({"a": LONGER}, NEW)["a"], go_on(engine, prefill(engine))]
        for group in groups:
            engine.flush()
            answers.append(go_on(engine, spoil(prefill(engine), group=group)))
        return [*answers, engine.generate({"a": LONGER}, NEW)["a"]]

    with start(models[kind], "off", async_scheduling=async_scheduling) as engine:
        cold, loaded, *damaged = serve(engine)
    assert cold == loaded
    assert cold not in damaged
    with start(models[kind], "heal", async_scheduling=async_scheduling) as engine:
        assert serve(engine) == [cold] * (2 + len(damaged))
        stats = engine.stats()
        assert (stats.requests_healed, stats.pages_unverified, stats.faults) == (len(damaged) - 1, 0, 0)
        found = {(each["position"], each["origin"], *each["reasons"]) for each in engine.events("damage")}
        assert found == {(3 * PAGE, "transferred", "bytes")}
        assert not engine.events("kept_outside")


@pytest.mark.parametrize("change", [torch.zeros_like, lambda page: page * math.nan], ids=["zeros", "NaN"])
def test_a_last_page_is_checked_behind_a_local_hit(models, right, change):
    with start(models["llama"], "heal") as engine:
        for healed, params in enumerate([prefill(engine), spoil(prefill(engine), PAGES - 1, change=change)]):
            engine.flush()
            engine.generate({"first": [*SHARED, 7]}, 1)
            assert go_on(engine, params, flush=False) == right
            assert (engine.stats().requests_healed, engine.stats().pages_unverified) == (healed, 0)


def test_the_pages_of_another_prompt_are_a_finding(models, right):
    other = prompt(len(LONGER), 9)
    with start(models["llama"], "off") as engine:
        assert go_on(engine, prefill(engine, other)) != right
    with start(models["llama"], "heal") as engine:
        assert go_on(engine, prefill(engine, other)) == right
        assert [event["reasons"] for event in engine.events("damage")] == [["token"]]


def test_log_only_reports(models, right):
    with start(models["llama"], "log") as engine:
        answer = go_on(engine, spoil(prefill(engine)))
        assert answer != right
        assert not answer.failed
        assert len(engine.events("damage")) == 1


def test_pages_that_were_found_damaged_leave_with_no_manifest(models):
    with start(models["llama"], "log") as engine:
        engine.generate({"first": LONGER}, 3)
        assert "kvcanary" in prefill(engine)
        engine.overwrite(engine.page("first", 0))
        assert "kvcanary" not in prefill(engine)


def forged(engine, params):
    """Well formed, and wrong."""
    transfer = f"P\0{params['remote_request_id']}".encode()
    layout = engine.scheduler.kvcanary.connector._handoffs._ranks[0].layout
    manifest = decode(params["kvcanary"], transfer, layout=layout, groups=1, length=len(LONGER))
    return params | {"kvcanary": manifest._replace(digests=manifest.digests + 1).encode(transfer)}


@pytest.mark.parametrize("mode", ["heal", "fail", "raise"])
def test_a_forged_manifest_costs_only_its_own_request(models, right, mode):
    from vllm import SamplingParams

    with start(models["llama"], mode, async_scheduling=True, num_gpu_blocks_override=12) as engine:
        params = forged(engine, prefill(engine))
        for _ in range(4):
            engine.flush()
            extra_args = {"kv_transfer_params": dict(params)}
            requests = [
                SamplingParams(temperature=0, ignore_eos=True, max_tokens=NEW, extra_args=each)
                for each in (extra_args, None)
            ]
            outputs = engine.llm.generate([{"prompt_token_ids": LONGER}] * 2, requests, use_tqdm=False)
            forger, twin = (each.outputs[0] for each in outputs)
            assert list(twin.token_ids) == right.tokens
            assert list(forger.token_ids) == (right.tokens if mode == "heal" else [])
        stats = engine.stats()
        assert (stats.requests_healed + stats.requests_failed, stats.faults) == (4, 0)
        assert not engine.events("worn_out") + engine.events("kept_outside")


def test_anything_else_in_the_params_leaves_the_pages_unverified(models, right):
    with start(models["llama"], "raise") as engine:
        earlier, params = prefill(engine), prefill(engine)
        text = params["kvcanary"]
        changes = [
            *({"kvcanary": each} for each in (None, 7, [text], {"a": 1}, "", "é", text[:-4], "A" * 10**6)),
            {"kvcanary": earlier["kvcanary"]},
            {"remote_engine_id": ["P"]},
            {"remote_request_id": None},
        ]
        for count, change in enumerate(changes, 1):
            assert go_on(engine, params | change, new_tokens=1).tokens == right.tokens[:1]
            assert engine.stats().pages_unverified == count * PAGES
        assert go_on(engine, params) == right
        assert (engine.stats().pages_unverified, engine.stats().faults) == (len(changes) * PAGES, 0)


def test_a_load_that_fails_or_is_aborted_is_no_finding(models, right):
    with start(models["llama"], "raise", async_scheduling=True) as engine:
        params = prefill(engine)
        assert go_on(engine, params | {"fails": True}) == right
        exits = engine.scheduler.kvcanary._exits
        send = exits.send_digests

        def abort_while_it_is_checked(*args):
            send(*args)
            engine.abort("a")

        with mock.patch.object(exits, "send_digests", abort_while_it_is_checked):
            assert go_on(engine, spoil(params)).tokens == []
        assert not engine.generate(PAIR, 2)["a"].failed
        assert (engine.events("damage"), engine.stats().faults) == ([], 0)


def test_a_request_does_not_wait_for_a_guard_that_has_switched_itself_off(models, right):
    with start(models["llama"], "heal") as engine:
        params = prefill(engine)
        with engine.break_guard():
            assert go_on(engine, params) == right
        assert engine.stats().faults == 1


def test_an_unknown_connector_gets_no_manifest(models):
    with start(models["llama"], "raise", known=False) as engine:
        params = prefill(engine)
        assert "kvcanary" not in params
        go_on(engine, params)
        assert engine.stats().pages_unverified == PAGES
