"""Which of a worker's weights are sealed, and the calls that change them or take their memory away."""

import weakref
from collections.abc import Callable
from typing import Any

from kvcanary.engine._fuse import Fuse
from kvcanary.engine._hooks import Hooks
from kvcanary.engine._settings import Settings
from kvcanary.engine._weights import RankWeights, Selection, select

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
        return "weights and scales, since experts are rebalanced"
    if config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size:
        return "weights and scales, since some are offloaded"
    return None


def seal_weights(worker: Any, settings: Settings) -> tuple[RankWeights | None, int, list[str]]:
    """Also returns how many tensors are sealed, and what is not."""
    runner = weakref.proxy(worker.model_runner)  # which will hold the seal
    if obstacle := _obstacle(runner):
        return None, 0, [obstacle]

    def find() -> Selection:
        return select(runner.get_model(), runner.device, _SCALES)

    tensors, left_out = find()
    try:
        weights = RankWeights(lambda: find().tensors, worker.rank, settings.scrub_period)
    except (
        TypeError,
        ValueError,
    ) as error:  # a tensor that no Seal takes is no reason to leave the cache unguarded
        return None, 0, [f"weights and scales ({error})"]
    unguarded = ["buffers other than the cache's scales"]
    if left_out:
        unguarded.append(f"{left_out} weights that kernels keep in a form of their own")
    if runner.lora_config is not None:
        unguarded.append("LoRA adapters")
    if runner.speculator is not None:
        unguarded.append("the drafter's weights")
    return weights, len(tensors), unguarded


def follow_weights(worker: Any, weights: RankWeights, hooks: Hooks, fuse: Fuse) -> None:
    def preceded_by(action: Callable[[], None]) -> Callable[..., Any]:
        def hook(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            fuse.run(action)
            return original(*args, **kwargs)

        return hook

    worker = getattr(worker, "worker", worker)  # a remote call gets a wrapper
    for owner, names, action in (
        (worker, _UPDATES, weights.unseal),
        (worker, ("sleep", "discard"), weights.sleep),
        # A trainer in the engine's process calls these itself.
        (worker.model_runner, ("reload_weights",), weights.unseal),
        (worker.model_runner.get_model(), ("load_weights",), weights.unseal),
    ):
        for name in names:
            if hasattr(owner, name):
                hooks.wrap(owner, name, preceded_by(action))
