"""How results reach the host while no thread waits for the device."""

import torch


class HostResults:
    """Memory on the host that the device's kernels write to themselves, which saves a copy and its launch."""

    @torch.inference_mode(False)  # so that it can be used in either mode
    def __init__(self, count: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.zeros(count, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
        self.values = memoryview(self.tensor.numpy().data)
        # From now on, torch hands the memory to nobody else while this stream has work left.
        self.tensor[:1].to(device, non_blocking=True)


class Milestone:
    """The work that the current stream has been given so far, such as a copy to the host."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def is_reached(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()
