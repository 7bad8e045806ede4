"""Which of a rank's weights are sealed, and the calls that change them or take their memory away."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.managers.utils import is_health_check_generate_req
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel

from kvcanary.engine._fuse import Fuse
from kvcanary.engine._settings import Settings
from kvcanary.engine._weights import RankWeights, Sealed, seal, select
from kvcanary.integrations.sglang._healing._slotted import wrap_slotted
from kvcanary.integrations.sglang._healing._support import WEIGHT_UPDATES

Original = Callable[..., Any]
_SCALES = ("q_scale", "k_scale", "v_scale")


def _obstacle() -> str | None:
    moe, offload, parallel = get_exec().moe, get_exec().offload, get_parallel()
    if moe.enable_eplb:
        return "experts are rebalanced"
    if offload.cpu_offload_gb > 0 or offload.offload_group_size > 0 or moe.enable_paged_experts:
        return "some are offloaded"
    if (
        max(parallel.dwdp_size or 1, parallel.dense_dwdp_size or 1, parallel.shared_experts_dwdp_size or 1)
        > 1
    ):
        return "ranks fetch them from each other"
    return None


def seal_weights(scheduler: Any, settings: Settings, rank: int, device: torch.device) -> Sealed:
    runner = scheduler.tp_worker.model_runner
    others = ["LoRA adapters"] if get_lora().enable_lora else []
    if scheduler.draft_worker is not None and not scheduler.spec_algorithm.is_ngram():
        others.append("the drafter's weights")
    return seal(
        lambda: select(runner.model, device, _SCALES), rank, settings.scrub_period, _obstacle(), others
    )


class WeightUpdates:
    """`in_turn` is Streams.in_turn."""

    def __init__(
        self, updater: Any, weights: RankWeights, in_turn: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._updater, self._weights, self._in_turn = updater, weights, in_turn

    def hook(self, fuse: Fuse) -> None:
        def update(original: Original, order: Any) -> Any:
            fuse.run(self._unseal)
            return original(order)

        def check(original: Original, order: Any) -> Any:
            return update(original, order) if order.action == "reset_tensors" else original(order)

        def move_memory(original: Original, order: Any) -> Any:
            were_released = self._are_released()
            outcome = original(order)
            if self._are_released() != were_released:
                fuse.run(self._wake_up if were_released else self._sleep)
            return outcome

        hooks = dict.fromkeys(WEIGHT_UPDATES, update) | {"check_weights": check}
        hooks |= dict.fromkeys(("release_memory_occupation", "resume_memory_occupation"), move_memory)
        wrap_slotted(self._updater, hooks)

    def are_checked_in(self, batch: Any) -> bool:
        """While a session is open, a trainer may write to them at any time, with no call.

        A health check may come between a wake-up and the update that follows it, and its token goes to nobody.
        """
        if self._updater._session is not None or self._are_released():
            return False
        return not (self._weights.are_discarded and all(map(is_health_check_generate_req, batch.reqs)))

    def _are_released(self) -> bool:
        return GPU_MEMORY_TYPE_WEIGHTS in self._updater.offload_tags

    def _unseal(self) -> None:
        with self._in_turn():
            self._weights.unseal()

    def _sleep(self) -> None:
        unmaps = self._updater.memory_saver_adapter.enabled
        self._weights.sleep(discards=unmaps and not get_exec().features.enable_weights_cpu_backup)

    def _wake_up(self) -> None:
        with self._in_turn():
            self._weights.wake_up()
