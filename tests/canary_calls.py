"""Builds the arguments of kvcanary.ops from lists, and compares the outcome with the oracle's."""

import itertools

import torch

from kvcanary import ops


def longs(values, device):
    return torch.tensor(values, dtype=torch.int64, device=device)


def random_bytes(*shape, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(device)


def source(tensor, page_size=1, read_bytes=None):
    slot_bytes = tensor.shape[1] * tensor.element_size() // page_size
    return ops.RealKvSource(
        tensor=tensor,
        page_size=page_size,
        num_bytes_per_token=slot_bytes,
        read_bytes=read_bytes or slot_bytes,
    )


def make_context(
    device, slots, sources=(), *, mode=ops.RealKvHashMode.ALL, width=32, ring=4096, assert_chain=True
):
    return ops.VerifyOrWriteContext(
        canary_buf=torch.zeros(slots, width, dtype=torch.uint8, device=device),
        kernel_kind=ops.CanaryLaunchTag.TAIL_V_FULL,
        violation_ring=torch.zeros(ring, 8, dtype=torch.int64, device=device),
        violation_write_index=torch.zeros(1, dtype=torch.int32, device=device),
        slot_run_counter=longs([0], device),
        kernel_run_counter=longs([0], device),
        real_kv_sources=tuple(sources),
        real_kv_hash_mode=mode,
        enable_chain_position_assert=torch.tensor([assert_chain], dtype=torch.int32, device=device),
    )


def verify_plan(entries, device, spare=3):
    """Entries are as for oracle.Canary.verify."""
    plan = ops.VerifyPlan.allocate(verify_capacity=len(entries) + spare, device=device)
    plan.verify_slot_indices.fill_(2**40)
    columns = (
        plan.verify_slot_indices,
        plan.verify_expected_tokens,
        plan.verify_expected_positions,
        plan.verify_prev_slot_indices,
    )
    for index, column in enumerate(columns):
        column[: len(entries)] = longs([entry[index] for entry in entries], device)
    plan.verify_num_valid.fill_(len(entries))
    return plan


def write_arguments(requests, device, *, assert_inputs=False):
    """Requests are as for oracle.Canary.write."""
    plan = ops.WritePlan.allocate(write_req_capacity=len(requests) + 2, device=device)
    offsets = [0, *itertools.accumulate(len(tokens) for _, tokens in requests)]
    plan.write_offsets[: len(offsets)] = longs(offsets, device)
    plan.write_seed_slot_indices[: len(requests)] = longs([seed for seed, _ in requests], device)
    plan.write_num_valid_reqs.fill_(len(requests))
    flat = [token for _, tokens in requests for token in tokens]
    slots, tokens, positions, *expected = (longs([token[i] for token in flat], device) for i in range(5))
    return {
        "plan": plan,
        "input_ids": tokens,
        "positions": positions,
        "out_cache_loc": slots,
        "enable_write_input_assert": assert_inputs,
        "expected_input_tokens": expected[0] if assert_inputs else None,
        "expected_input_positions": expected[1] if assert_inputs else None,
    }


def sequence(slots, *, start=0, seed=-1):
    """A healthy request whose token at position p is 100 + p."""
    return seed, [(slot, 100 + p, p, 100 + p, p) for p, slot in enumerate(slots, start)]


def entries_of(slots):
    """The entries that check `sequence(slots)`."""
    return [(slot, 100 + p, p, slots[p - 1] if p else -1) for p, slot in enumerate(slots)]


def write(context, requests, **options):
    arguments = write_arguments(requests, context.canary_buf.device, **options)
    ops.launch_canary_write_kernel(context=context, **arguments)


def verify(context, entries, check_tokens=True):
    plan = verify_plan(entries, context.canary_buf.device)
    ops.launch_canary_verify_kernel(context=context, plan=plan, check_verify_expected_token=check_tokens)


def records(context):
    return context.canary_buf[:, :32].cpu().contiguous().view(torch.int64).tolist()


def rows(context):
    return context.violation_ring[: context.violation_write_index.item()].tolist()


def assert_matches(context, model):
    assert records(context) == model.records
    assert context.slot_run_counter.item() == model.slots_run
    assert context.kernel_run_counter.item() == model.kernels_run
    in_order = sorted if context.canary_buf.is_cuda else list
    assert in_order(rows(context)) == in_order(model.rows)


def entries_in(plan, count=None):
    """A VerifyPlan's valid entries, or its first `count`, as for oracle.Canary.verify."""
    count = plan.verify_num_valid.item() if count is None else count
    names = ("slot_indices", "expected_tokens", "expected_positions", "prev_slot_indices")
    return list(zip(*(getattr(plan, f"verify_{name}")[:count].tolist() for name in names), strict=True))
