"""The engine's block-table path, with a stand-in for flash attention's kernel."""

import pytest
import torch

from integrations.transformers.harness import PAGE, Run, prompt, spy, spy_on_inputs, tiny_model
from kvcanary import Reason

PROMPTS = {"alice": prompt(13, 1), "bob": prompt(6, 2)}


def index_like_flash(inputs):
    """That kernel finds a position's slot through the table alone, and appends after `cu_seq_lens_k`."""
    starts = inputs["cu_seq_lens_k"]
    lengths = (starts["full_attention"] if isinstance(starts, dict) else starts).diff().tolist()
    rows = zip(inputs["block_table"][0].tolist(), lengths, strict=True)
    slots = [[table[p // PAGE] * PAGE + p % PAGE for p in range(length)] for table, length in rows]
    device = inputs["input_ids"].device
    visible = torch.block_diag(*(torch.ones(1, length, device=device) for length in lengths))
    return inputs | {
        "block_table": None,
        "read_index": [torch.tensor([slot for row in slots for slot in row], device=device)],
        "write_index": [torch.tensor([row[-1] for row in slots], device=device)],
        "attention_mask": visible.log()[None, None],
    }


def flash_run(device, change=None, **options):
    run = Run(tiny_model("llama", device), PROMPTS, **options)
    run.manager.continuous_batching_config.max_blocks_per_request = 16

    def forward(original, model, inputs):
        converted = dict(inputs)
        if inputs["block_table"] is not None:
            run.seen["flash"] += 1
            run.synchronized(lambda: converted.update(index_like_flash(inputs)))
        original(model, converted)

    spy(run.watch().processor.model_runner, "compute_batch", forward)
    if change:
        spy_on_inputs(run, lambda inputs: inputs["block_table"] is None or change(run, inputs))
    return run


@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
def test_healthy(any_device, overlap):
    run = flash_run(any_device, use_async_batching=overlap).guarded(scrub_period=2)
    assert run.seen["flash"] >= 11
    assert run.guard.violations == []
    assert run.guard.stats().slots_recorded == 13 + 6 + 2 * run.seen["flash"]
    assert run.tokens == Run(run.model, PROMPTS).finish().tokens


def test_the_kernel_gets_a_wrong_table(device):
    def change(run, inputs):
        if run.seen["flash"] == 0:
            inputs["block_table"][0, 1, 1] = inputs["block_table"][0, 1, 0]

    violations = flash_run(device, change).guarded().guard.violations
    first_step = {(v.request_id, v.position, v.reasons) for v in violations if v.step == violations[0].step}
    assert first_step == {("bob", 2, Reason.COLLISION), ("bob", 6, Reason.MAPPING)}
