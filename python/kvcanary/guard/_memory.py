import torch


def allocate(device: torch.device, state_bytes: int, log_bytes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A Guard's two blocks of memory: its tables on the device, and its log on the host."""
    state = torch.empty(state_bytes, dtype=torch.uint8, device=device)
    log = torch.empty(log_bytes, dtype=torch.uint8, device="cpu", pin_memory=state.is_cuda)
    # A copy ties the log to this stream in torch's allocator, so that it is not reused while a kernel may
    # still write to it.
    state[:1].copy_(log[:1], non_blocking=True)
    return state, log
