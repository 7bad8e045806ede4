from array import array
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike


def upload(parts: Sequence[ArrayLike], device: torch.device) -> Sequence[torch.Tensor]:
    """Flat int64 tensors, in one copy that does not wait for the device. A list must be flat."""
    values, sizes = array("q"), []
    for part in parts:
        before = len(values)
        # Steps send short lists, for which numpy's set-up costs more than the conversion.
        if isinstance(part, list):
            values.fromlist(part)
        else:
            values.frombytes(np.asarray(part, dtype=np.int64).tobytes())
        sizes.append(len(values) - before)
    packed = torch.frombuffer(values, dtype=torch.int64) if values else torch.empty(0, dtype=torch.int64)
    if device.type == "cuda":
        packed = packed.pin_memory().to(device, non_blocking=True)
    return packed.split_with_sizes(sizes)
