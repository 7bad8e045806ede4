"""Ways in which the plugin could end up checking nothing. Each must stop SGLang, and name its version."""

import multiprocessing
import os

import pytest

from engines.servers import ServerDidNotStart, sglang_server

VERIFY = "sglang.kernels.ops.kv_canary.verify.launch_canary_verify_kernel"


def nothing(*_, **__):
    return None


def healthy(_registry):
    pass


def target_is_gone(_registry):
    from sglang.kernels.ops.activation import softcap

    del softcap.gathered_softcap_logits


def target_has_a_new_parameter(_registry):
    from sglang.kernels.ops.kv_canary import verify

    verify.launch_canary_verify_kernel = lambda *, context, plan, check_verify_expected_token, novelty: None


def hook_fails_to_apply(registry):
    # A malformed hook of another plugin, which SGLang only logs, takes ours on the same target with it.
    registry._hooks[VERIFY].append((None, nothing, None))


def aliases_are_not_rebound(_registry):
    from sglang.srt.plugins import hook_registry

    hook_registry._propagate_patch = nothing


def another_plugin_takes_the_call(registry):
    from sglang.srt.plugins.hook_registry import HookType

    def stock(original, **arguments):
        return original.__wrapped__(**arguments)

    registry.register(
        "sglang.kernels.ops.kv_canary.plan.api.launch_canary_plan_kernels", stock, HookType.AROUND
    )


def verify_is_blind(_registry):
    from kvcanary import _native

    _native.canary_verify = nothing


def load(sabotage, answer):
    from sglang.srt import plugins

    os.environ["KVCANARY_SGLANG"] = "1"
    sabotage(plugins.HookRegistry)
    try:
        plugins.load_plugins()
    except SystemExit as stop:
        answer.send(str(stop))
    else:
        answer.send("started")


def outcome(sabotage):
    """In a process of its own, forked from one that has imported SGLang but loaded no plugin."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sglang.srt.kv_canary.api"])
    ours, theirs = context.Pipe()
    process = context.Process(target=load, args=(sabotage, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        process.join()


def test_it_starts_when_nothing_is_wrong():
    assert outcome(healthy) == "started"


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        (target_is_gone, "gathered_softcap_logits"),
        (target_has_a_new_parameter, "novelty"),
        (hook_fails_to_apply, f"the hook on {VERIFY} did not take effect"),
        (aliases_are_not_rebound, "did not take effect in sglang."),
        (another_plugin_takes_the_call, "launch_canary_plan_kernels did not reach kvcanary"),
        (verify_is_blind, "a wrong token gave the violations []"),
    ],
)
def test_it_stops(sabotage, cause):
    message = outcome(sabotage)
    assert message.startswith("kvcanary stopped SGLang 1.0.1 while")
    assert cause in message


def test_a_stop_ends_the_real_server():
    environment = {"KVCANARY_SGLANG": "1", "KVCANARY_SGLANG_SOURCES": "layer0"}
    stopped = pytest.raises(ServerDidNotStart, match=r"(?s)exit status 1:.*kvcanary stopped SGLang 1\.0\.1")
    with stopped, sglang_server(env=environment):
        pass
