"""Softcap and token_logprobs on the CPU, beside torch's own ops on the same threads."""

from collections.abc import Iterator

import torch

from benchmarks import timing
from benchmarks.logits import CAP, VOCAB, random_logits
from benchmarks.report import Row
from kvcanary.logits import softcap, softcap_, token_logprobs


def _rows_for(count: int, name: str, dtype: torch.dtype) -> Iterator[Row]:
    x, targets = random_logits(count, dtype, "cpu"), torch.randint(VOCAB, (count, 1))
    mine, other = x.clone(), x.clone()
    out, wide = torch.empty(2, count, VOCAB)
    # Logits come from a matrix product, which leaves torch's threads spinning.
    square = torch.rand(512, 512)

    def torch_softcap() -> torch.Tensor:
        return torch.div(x if dtype == wide.dtype else wide.copy_(x), CAP, out=wide).tanh_().mul_(CAP)

    cases = {
        "softcap_": (lambda: softcap_(mine, CAP), lambda: other.div_(CAP).tanh_().mul_(CAP)),
        "softcap to fp32": (lambda: softcap(x, CAP, out=out), torch_softcap),
        "token_logprobs": (
            lambda: token_logprobs(x, targets, cap=CAP),
            lambda: torch_softcap().log_softmax(1).gather(1, targets),
        ),
        "token_logprobs, no cap": (
            lambda: token_logprobs(x, targets),
            lambda: x.log_softmax(1, dtype=torch.float32).gather(1, targets),
        ),
    }
    for case, (ours, theirs) in cases.items():
        # In place, torch rounds to bf16 three times.
        got = ours()
        torch.testing.assert_close(got, theirs(), rtol=3 * torch.finfo(got.dtype).eps, atol=1e-3)
        times = (timing.host_time(work, 1, 51, before=lambda: square.mm(square)) for work in (ours, theirs))
        yield Row(f"{case}, {count} x {VOCAB} {name}", *times, 1, note=f"{torch.get_num_threads()} threads")


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    for count in (1, 32):
        for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
            yield from _rows_for(count, name, dtype)
