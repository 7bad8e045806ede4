"""Real torch.distributed ranks on loopback must give what one process gives with the whole head."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from kvcanary.logits import Decode, FullLogits, ItemScoring, LogitsProcessor, LogprobRequest, Prefill

WORLD, VOCAB = 3, 112
# Padded to equal shards, with a short last shard, with a long first one, and with a shard of only padding.
SHARD_WIDTHS = [(40, 40, 40), (38, 38, 36), (38, 37, 37), (64, 64, 64)]
ASKING = [LogprobRequest([1] * 8, top_k=2), None, LogprobRequest(start=1, token_ids=[0, 38, 111], top_p=0.9)]
# (tokens, mode)
STEPS = [
    (17, Prefill([9, 2, 6], logprobs=ASKING)),
    (0, Decode()),
    (5, Decode()),
    (6, ItemScoring([1, 1, 7, 1, 7, 7], 7, LogprobRequest(token_ids=[3, 111]))),
    (1, Prefill([1])),
    (9, FullLogits()),
]


def values(output):
    logprobs = [each and (each.next_tokens, each.top, each.chosen) for each in output.logprobs or ()]
    return output.next_token_logits, output.full_logits, output.hidden_states, logprobs


def compare(group, widths, data_parallel, device):
    rank = dist.get_rank(group)
    torch.manual_seed(0)
    # Exact products, so that the results must be equal to the bit.
    weight = (torch.randint(-8, 9, (sum(widths), 16)) / 8).to(device, torch.bfloat16)
    shard = weight.split(widths)[rank]
    settings = {"scale": 0.5, "cap": 30.0, "chunk_rows": 4}
    alone = LogitsProcessor(VOCAB, **settings)
    together = LogitsProcessor(VOCAB, **settings, group=group, data_parallel=data_parallel)
    for step in range(len(STEPS)):
        own = step + rank * data_parallel
        tokens, mode = STEPS[own % len(STEPS)]
        torch.manual_seed(own)
        hidden = torch.randint(-1, 2, (tokens, 16)).to(device, torch.bfloat16)
        got = together(hidden, shard, mode, bias=shard[:, 0], capture="last")
        want = alone(hidden, weight, mode, bias=weight[:, 0], capture="last")
        torch.testing.assert_close(values(got), values(want), rtol=0, atol=0)
    assert together(hidden[:0], shard).next_token_logits.shape == (0, VOCAB)

    # On one rank only, so any collective would hang or spoil the next comparison.
    if rank == 0:
        apart = LogitsProcessor(
            VOCAB, **settings, group=group, data_parallel=data_parallel, skip_all_gather=True
        )
        got, want = apart(weight[:5], shard), alone(weight[:5], weight)
        assert torch.equal(got.next_token_logits, want.next_token_logits[:, : widths[0]])


def run_rank(backend, rank, world, store):
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=60), int(world), int(rank))
    for data_parallel in (False, True):
        if backend == "nccl":
            compare(dist.group.WORLD, (128,), data_parallel, "cuda")
            continue
        for widths in SHARD_WIDTHS:
            compare(dist.group.WORLD, widths, data_parallel, "cpu")
        pair = dist.new_group([1, 2])
        if dist.get_rank() > 0:
            compare(pair, (57, 55), data_parallel, "cpu")
        with pytest.raises(ValueError, match="112 columns in all, got 111"):
            compare(dist.group.WORLD, (37, 37, 37), False, "cpu")
    dist.destroy_process_group()


@pytest.mark.large
@pytest.mark.parametrize(
    ("backend", "world"), [("gloo", WORLD), pytest.param("nccl", 1, marks=pytest.mark.cuda)]
)
def test_ranks_agree_with_one_process(tmp_path, backend, world):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    commands = [
        [sys.executable, __file__, backend, str(i), str(world), tmp_path / "store"] for i in range(world)
    ]
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0] * world
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
