"""Start-up. Three classes are patched; all else is hooked on each scheduler's own objects."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kvcanary.engine._events import show_logs
from kvcanary.engine._settings import Settings, read_settings
from kvcanary.integrations.sglang._healing._health import hook_front_end
from kvcanary.integrations.sglang._healing._support import (
    HISTORY_SHARE,
    METHODS,
    SUPPORT,
    check_options,
    check_scheduler,
)

_RECORDS_SHARE = {1: 0.02, 2: 0.01}
"""Of the cache's bytes, by the size of its elements."""
_LEAST_BYTES_PER_SLOT, _LEAST_BYTES_PER_LAYER = 96, 4
"""They are the larger share where a model's slots are very small."""


def install() -> None:
    show_logs()
    SUPPORT.check_methods(METHODS)
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

    if not hasattr(Scheduler, "kvcanary"):
        Scheduler.kvcanary = None
        Scheduler.__init__ = _starting(Scheduler.__init__)
        KVCacheConfigurator.config_from_budget = _leaving_room(KVCacheConfigurator.config_from_budget)
        hook_front_end()


def _leaving_room(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def config_from_budget(configurator: Any, budget_bytes: int, **options: Any) -> Any:
        if read_settings() is not None:
            sizes = original(configurator, budget_bytes, **options)
            slots = sizes.max_total_num_tokens + (sizes.swa_max_total_num_tokens or 0)
            layers = configurator.model_config.num_hidden_layers
            dtype = configurator.kv_cache_dtype
            per_layer = _LEAST_BYTES_PER_LAYER * (3 if dtype == torch.float4_e2m1fn_x2 else 1)  # with scales
            records = max(
                _RECORDS_SHARE[min(dtype.itemsize, 2)],
                slots * (_LEAST_BYTES_PER_SLOT + per_layer * layers) / max(budget_bytes, 1),
            )
            budget_bytes = int(budget_bytes / (1 + records + HISTORY_SHARE))
        return original(configurator, budget_bytes, **options)

    return config_from_budget


def _starting(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def initialize(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        if (settings := read_settings()) is None:
            original(scheduler, *args, **kwargs)
            return
        with SUPPORT.refusing_moved_names():
            check_options()
        original(scheduler, *args, **kwargs)
        with SUPPORT.refusing_moved_names():
            check_scheduler(scheduler)
            _start(scheduler, settings)

    return initialize


def _start(scheduler: Any, settings: Settings) -> None:
    from kvcanary.integrations.sglang._healing._checks import Checks
    from kvcanary.integrations.sglang._healing._monitoring import export_metrics, make_events
    from kvcanary.integrations.sglang._healing._ranks import Ranks
    from kvcanary.integrations.sglang._healing._scheduler import SchedulerGuard

    ranks = Ranks(scheduler.tp_cpu_group)
    events = make_events(settings, speaks=ranks.own == 0)
    checks = Checks(scheduler, settings, ranks.own)
    scheduler.kvcanary = SchedulerGuard(scheduler, checks, ranks, settings.mode, events)
    unguarded = list(checks.unguarded)
    if scheduler.enable_hicache_storage:
        unguarded.append("pages on their way through HiCache's storage, which are taken as they come")
    layers = sorted({layer for group in checks.rank.groups for layer in group.layers})
    state_layers = sorted({layer for group in checks.states for layer in group.layers})
    events.started(
        settings.mode,
        layers,
        unguarded,
        checks.nbytes,
        ranks.count,
        state_layers=state_layers,
        sealed=checks.sealed,
    )
    if ranks.own == 0:
        export_metrics(events, scheduler.kvcanary.findings)
