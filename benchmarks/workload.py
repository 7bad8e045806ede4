"""Requests of equal length in pages of random order, with page 0 reserved."""

import torch

import kvcanary

PAGE_SIZE = 16
SOURCE_BYTES = 2048


class Workload:
    """Each request has `length` tokens, and room for one more. With `shared`, they are the same tokens and pages."""

    def __init__(
        self,
        requests: int,
        length: int,
        device: str = "cuda",
        *,
        page_size: int = PAGE_SIZE,
        shared: bool = False,
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        width = length // page_size + 1
        self.requests, self.length, self.device, self.shared = requests, length, device, shared
        self.num_pages = width + requests if shared else requests * width + 1
        pages = torch.randperm(self.num_pages - 1, generator=generator) + 1
        if shared:
            pages = torch.cat([pages[requests:].expand(requests, -1), pages[:requests, None]], dim=1)
        self.table = pages.view(requests, width).to(device, torch.int32)
        self.positions = torch.arange(length + 1, device=device).expand(requests, -1)
        self.slots = self.table[:, self.positions[0] // page_size] * page_size + self.positions % page_size
        self.tokens = torch.randint(128_000, (requests, length + 1), generator=generator).to(device)
        if shared:
            self.tokens[:, :length] = self.tokens[0, :length].clone()

    def step(
        self, start: int, end: int, *, history: bool = True, requests: int | None = None
    ) -> kvcanary.Batch:
        """The batch that writes positions [start, end) of every request, or of the first `requests`."""
        count = requests or self.requests
        return kvcanary.Batch(
            block_table=self.table[:count],
            prefix_lens=torch.full((count,), start, device=self.device),
            query_starts=torch.arange(count + 1, device=self.device) * (end - start),
            tokens=self.tokens[:count, start:end].flatten().contiguous(),
            positions=self.positions[:count, start:end].flatten().contiguous(),
            slots=self.slots[:count, start:end].flatten().contiguous(),
            history=self.tokens[:count] if history else None,
        )

    def prefill(self) -> kvcanary.Batch:
        return self.step(0, self.length, requests=1 if self.shared else None)

    def decode(self, *, history: bool = True) -> kvcanary.Batch:
        return self.step(self.length, self.length + 1, history=history)


def require_clean(guard: kvcanary.Guard) -> None:
    """A time is worth nothing if the Guard checked nothing, or spent it on violations."""
    stats = guard.stats()
    if stats.violations_found or not stats.slots_checked:
        raise RuntimeError(f"expected a healthy cache to be checked, got {stats} and {guard.drain()[:3]}")
