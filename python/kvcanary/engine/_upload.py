from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike


def upload(parts: Sequence[ArrayLike], device: torch.device) -> Sequence[torch.Tensor]:
    """Flat int64 tensors, in one copy that does not wait for the device."""
    arrays = [np.asarray(part, dtype=np.int64).reshape(-1) for part in parts]
    packed = torch.from_numpy(np.concatenate(arrays))
    if device.type == "cuda":
        packed = packed.pin_memory().to(device, non_blocking=True)
    return packed.split_with_sizes([len(array) for array in arrays])
