import torch

Memory = tuple[torch.Tensor, torch.Tensor]


def allocate(device: torch.device, state_bytes: int, log_bytes: int) -> Memory:
    """A Guard's two blocks of memory: its tables on the device, and its log on the host."""
    state = torch.empty(state_bytes, dtype=torch.uint8, device=device)
    memory = state, torch.empty(log_bytes, dtype=torch.uint8, device="cpu", pin_memory=state.is_cuda)
    if state.is_cuda and not use_on_current_stream(memory, []):
        raise RuntimeError("a Guard cannot be made during a graph capture, nor can a Seal or a StateGuard")
    return memory


def use_on_current_stream(memory: Memory, views: list[torch.Tensor]) -> bool:
    """Keeps torch from reusing the memory while this stream has work on it. Returns False in a capture."""
    state, log = memory
    with torch.cuda.device(state.device):
        if torch.cuda.is_current_stream_capturing():
            return False
        for tensor in (state, *views):
            tensor.record_stream(torch.cuda.current_stream())
        # Pinned memory has no record_stream. A copy from it does the same.
        log[:1].to(state.device, non_blocking=True)
    return True
