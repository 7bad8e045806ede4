"""Bad arguments raise, name themselves, and launch nothing."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import canary_calls as calls
from kvcanary import ops


def with_source(context, **changes):
    return replace(context, real_kv_sources=(replace(context.real_kv_sources[0], **changes),))


def fake(tensor):
    return FakeTensorMode().from_tensor(tensor)


BAD_CONTEXTS = [
    (
        TypeError,
        "canary_buf: expected dtype uint8, got torch.int8",
        lambda c: replace(c, canary_buf=c.canary_buf.char()),
    ),
    (TypeError, "canary_buf: expected a torch.Tensor, got NoneType", lambda c: replace(c, canary_buf=None)),
    (ValueError, "canary_buf: expected rows of 32", lambda c: replace(c, canary_buf=c.canary_buf[:, :24])),
    (ValueError, "canary_buf: expected separate rows", lambda c: replace(c, canary_buf=c.canary_buf[:, 1:])),
    (
        ValueError,
        "canary_buf: expected separate rows",
        lambda c: replace(c, canary_buf=c.canary_buf[:1].expand(8, -1)),
    ),
    (
        ValueError,
        "canary_buf: expected a .*, got .*meta",
        lambda c: replace(c, canary_buf=c.canary_buf.to("meta")),
    ),
    (ValueError, "canary_buf: expected a", lambda c: replace(c, canary_buf=fake(c.canary_buf))),
    (
        ValueError,
        "violation_ring: expected shape",
        lambda c: replace(c, violation_ring=c.violation_ring[:, :7]),
    ),
    (
        TypeError,
        "violation_write_index: expected dtype int32",
        lambda c: replace(c, violation_write_index=c.slot_run_counter),
    ),
    (
        ValueError,
        "slot_run_counter: expected shape",
        lambda c: replace(c, slot_run_counter=c.slot_run_counter[:0]),
    ),
    (ValueError, "real_kv_hash_mode", lambda c: replace(c, real_kv_hash_mode=3)),
    (TypeError, "kernel_kind: expected an integer", lambda c: replace(c, kernel_kind="tail")),
    (ValueError, "page_size", lambda c: with_source(c, page_size=0)),
    (ValueError, "num_bytes_per_token", lambda c: with_source(c, page_size=2)),
    (ValueError, "num_bytes_per_token", lambda c: with_source(c, page_size=2**62, num_bytes_per_token=4)),
    (ValueError, "read_bytes", lambda c: with_source(c, read_bytes=0)),
    (ValueError, "read_bytes", lambda c: with_source(c, read_bytes=33)),
    (ValueError, "tensor: expected stride 1", lambda c: with_source(c, tensor=c.canary_buf.t())),
    (ValueError, "tensor: .*negated", lambda c: with_source(c, tensor=torch._neg_view(c.canary_buf.float()))),
]


@pytest.fixture
def context(device):
    return calls.make_context(device, 8, [calls.source(calls.random_bytes(8, 32, device=device))], width=40)


@pytest.mark.parametrize(("error", "message", "spoil"), BAD_CONTEXTS)
def test_a_bad_context(context, device, error, message, spoil):
    with pytest.raises(error, match=message):
        ops.launch_canary_write_kernel(
            context=spoil(context), **calls.write_arguments([calls.sequence([1])], device)
        )
    with pytest.raises(error, match=message):
        ops.launch_canary_verify_kernel(
            context=spoil(context), plan=calls.verify_plan([], device), check_verify_expected_token=True
        )
    assert context.kernel_run_counter.item() == 0


@pytest.mark.parametrize(
    ("error", "name", "spoil"),
    [
        (TypeError, "input_ids", lambda t: t.int()),
        (ValueError, "positions", lambda t: t[:1]),
        (ValueError, "out_cache_loc", lambda t: t.repeat(2)[::2]),
        (ValueError, "expected_input_tokens", lambda t: None),
        (ValueError, "enable_write_input_assert", lambda t: False),
    ],
)
def test_bad_write_inputs(context, device, error, name, spoil):
    arguments = calls.write_arguments([calls.sequence([1, 2])], device, assert_inputs=True)
    arguments[name] = spoil(arguments[name])
    with pytest.raises(error, match=name):
        ops.launch_canary_write_kernel(context=context, **arguments)
    assert not context.canary_buf.any()


def test_plans_need_a_capacity():
    with pytest.raises(ValueError, match="verify_capacity"):
        ops.VerifyPlan.allocate(verify_capacity=0, device="cpu")
    with pytest.raises(ValueError, match="write_req_capacity"):
        ops.WritePlan.allocate(write_req_capacity=-1, device="cpu")


@pytest.mark.cuda
def test_tensors_on_two_devices():
    with pytest.raises(
        ValueError, match="verify_slot_indices: expected device cuda:0, like canary_buf, got cpu"
    ):
        ops.launch_canary_verify_kernel(
            context=calls.make_context("cuda", 8),
            plan=calls.verify_plan([], "cpu"),
            check_verify_expected_token=True,
        )
