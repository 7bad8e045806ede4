"""Requests of equal length in 16-slot pages of random order, with page 0 reserved."""

import torch

import kvcanary

PAGE_SIZE = 16
SOURCE_BYTES = 2048


class Workload:
    """Each request has `length` tokens, and room for one more."""

    def __init__(self, requests: int, length: int, device: str = "cuda") -> None:
        generator = torch.Generator().manual_seed(0)
        width = length // PAGE_SIZE + 1
        self.requests, self.length, self.device = requests, length, device
        self.num_pages = requests * width + 1
        pages = torch.randperm(requests * width, generator=generator) + 1
        self.table = pages.view(requests, width).to(device, torch.int32)
        self.positions = torch.arange(length + 1, device=device).expand(requests, -1)
        self.slots = self.table[:, self.positions[0] // PAGE_SIZE] * PAGE_SIZE + self.positions % PAGE_SIZE
        self.tokens = torch.randint(128_000, (requests, length + 1), generator=generator).to(device)

    def step(self, start: int, end: int, *, history: bool = True) -> kvcanary.Batch:
        """The batch that writes positions [start, end) of every request."""
        return kvcanary.Batch(
            block_table=self.table,
            prefix_lens=torch.full((self.requests,), start, device=self.device),
            query_starts=torch.arange(self.requests + 1, device=self.device) * (end - start),
            tokens=self.tokens[:, start:end].flatten().contiguous(),
            positions=self.positions[:, start:end].flatten().contiguous(),
            slots=self.slots[:, start:end].flatten().contiguous(),
            history=self.tokens if history else None,
        )

    def prefill(self) -> kvcanary.Batch:
        return self.step(0, self.length)

    def decode(self, *, history: bool = True) -> kvcanary.Batch:
        return self.step(self.length, self.length + 1, history=history)


def require_clean(guard: kvcanary.Guard) -> None:
    """A time is worth nothing if the Guard checked nothing, or spent it on violations."""
    stats = guard.stats()
    if stats.violations_found or not stats.slots_checked:
        raise RuntimeError(f"expected a healthy cache to be checked, got {stats} and {guard.drain()[:3]}")
