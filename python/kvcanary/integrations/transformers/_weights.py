"""Where weights can be sealed.

The model belongs to the program, which may write to it at any time and tell nobody: `.data.copy_` leaves no trace.
So they are sealed only while the thread that started the engine cannot be doing that.
"""

import inspect
from typing import Any, Literal

import torch

from kvcanary.engine._settings import ScrubPeriod
from kvcanary.engine._weights import RankWeights, select
from kvcanary.guard._results import Violation
from kvcanary.regions._seal import Seal

Driver = Literal["serve", "generate_batch"] | None


def find_driver() -> Driver:
    """What is starting an engine on this thread. None if the program drives the manager itself."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("transformers.cli.serving."):
            return "serve"
        if module.startswith("transformers.generation.") and frame.f_code.co_name == "generate_batch":
            return "generate_batch"
        frame = frame.f_back
    return None


class ModelWeights(RankWeights):
    """Unsealed until a forward has run, since a quantised layer may repack itself in its first."""

    def __init__(self, model: Any, device: torch.device, rank: int, scrub_period: ScrubPeriod) -> None:
        self._device = device
        self._versions: list[tuple[torch.Tensor, int]] = []
        super().__init__(lambda: select(model, device, ()).tensors, rank, scrub_period)
        self.release()

    def release(self) -> None:
        """Drops the seal unchecked, and with it our hold on the tensors' memory."""
        seal, self._seal, self._versions = self._seal, None, []
        if seal is not None:
            seal.drain()  # its kernels may still be running

    def _new_seal(self) -> Seal:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # an update may still be running on the program's stream
        self._versions = [(each, each._version) for each in self._find().values() if not each.is_inference()]
        return super()._new_seal()

    def _note(self, violations: list[Violation]) -> None:
        """Another thread may train without a pause. torch counts its writes, and no damage moves that count."""
        if violations and any(tensor._version != version for tensor, version in self._versions):
            self.release()
        else:
            super()._note(violations)


def seal_weights(
    model: Any, device: torch.device, rank: int, scrub_period: ScrubPeriod, driver: Driver
) -> tuple[ModelWeights | None, int, list[str]]:
    """Also returns how many tensors are sealed, and what is not."""
    if driver is None:
        return None, 0, ["weights, which the program may change at any time"]
    if any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules()):
        return None, 0, ["weights, since FSDP moves them"]
    tensors, left_out = select(model, device, ())
    try:
        weights = ModelWeights(model, device, rank, scrub_period)
    except (TypeError, ValueError) as error:
        return None, 0, [f"weights ({error})"]
    unguarded = ["buffers"] if driver == "serve" else ["buffers", "weights outside `generate_batch`"]
    if left_out:
        unguarded.append(f"{left_out} weights that are sharded, offloaded or packed")
    return weights, len(tensors), unguarded
