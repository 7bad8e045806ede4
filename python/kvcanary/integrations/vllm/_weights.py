"""Which of a worker's weights are sealed, and the calls that change them or take their memory away."""

import weakref
from collections.abc import Callable
from typing import Any

from kvcanary.engine._fuse import Fuse
from kvcanary.engine._hooks import Hooks
from kvcanary.engine._settings import Settings
from kvcanary.engine._weights import RankWeights, Sealed, Selection, seal, select

_SCALES = ("_q_scale", "_k_scale", "_v_scale", "_prob_scale")
_UPDATES = (
    "apply_model",
    "load_model",
    "reload_weights",
    "reset_weights",
    "start_weight_update",
    "update_weights",
    "finish_weight_update",
)


def _obstacle(runner: Any) -> str | None:
    config = runner.vllm_config
    if config.parallel_config.enable_eplb:
        return "experts are rebalanced"
    if config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size:
        return "some are offloaded"
    return None


def seal_weights(worker: Any, settings: Settings) -> Sealed:
    runner = weakref.proxy(worker.model_runner)  # which will hold the seal

    def find() -> Selection:
        return select(runner.get_model(), runner.device, _SCALES)

    others = ["LoRA adapters"] if runner.lora_config is not None else []
    if runner.speculator is not None:
        others.append("the drafter's weights")
    return seal(find, worker.rank, settings.scrub_period, _obstacle(runner), others)


def follow_weights(worker: Any, weights: RankWeights, hooks: Hooks, fuse: Fuse) -> None:
    def update(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        fuse.run(weights.unseal)
        return original(*args, **kwargs)

    def sleep(original: Callable[..., Any], level: int = 1) -> Any:
        fuse.run(weights.sleep, discards=level != 1)
        return original(level)

    def discard(original: Callable[..., Any], tags: tuple[str, ...]) -> Any:
        if "weights" in tags:
            fuse.run(weights.sleep, discards=True)
        return original(tags)

    def wake_up(original: Callable[..., Any], tags: list[str] | None = None) -> Any:
        result = original(tags)
        if tags is None or "weights" in tags:
            fuse.run(weights.wake_up)
        return result

    worker = getattr(worker, "worker", worker)  # a remote call gets a wrapper
    for hook in (sleep, discard, wake_up):
        hooks.wrap(worker, hook.__name__, hook)
    for owner, names in (
        (worker, _UPDATES),
        # A trainer in the engine's process calls these itself.
        (worker.model_runner, ("reload_weights",)),
        (worker.model_runner.get_model(), ("load_weights",)),
    ):
        for name in names:
            if hasattr(owner, name):
                hooks.wrap(owner, name, update)
