"""Start-up. EngineCore's class is patched, and hooks its own scheduler, and each worker by a remote call."""

import functools
from collections.abc import Callable
from typing import Any

from kvcanary.engine._events import Events, show_logs
from kvcanary.engine._hooks import Hooks
from kvcanary.engine._settings import Settings, read_settings
from kvcanary.integrations.vllm import _metrics
from kvcanary.integrations.vllm._support import METHODS, SUPPORT, check_config, check_scheduler

_READ_ONLY_CALLS = (
    "checkpoint_prepare",
    "checkpoint_restore",
    "compute_weight_checksums",
    "get_model_inspection",
    "has_incomplete_weight_update",
    "release_late_interaction_query_cache",
    "synchronize_device",
)


def install() -> None:
    show_logs()
    SUPPORT.check_methods(METHODS)
    from vllm.v1.engine.core import EngineCore

    # A spawned engine loads its plugins inside EngineCore.__init__, so that itself cannot be wrapped.
    if not hasattr(EngineCore, "_kvcanary_settings"):
        EngineCore._kvcanary_settings = None
        EngineCore._initialize_kv_caches = _leaving_room(EngineCore._initialize_kv_caches)
        EngineCore._set_kv_connector_handshake_metadata = _starting(
            EngineCore._set_kv_connector_handshake_metadata
        )
        EngineCore._kvcanary_unseal = None
        EngineCore.collective_rpc = _unsealing(EngineCore.collective_rpc)
        EngineCore.kvcanary_totals = _metrics.totals
        _metrics.hook_front_end()


def _leaving_room(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def initialize_kv_caches(core: Any, config: Any) -> Any:
        core._kvcanary_settings = settings = read_settings()
        if settings is None:
            return original(core, config)
        with SUPPORT.refusing_moved_names():
            check_config(config)
            from kvcanary.integrations.vllm._worker import reserve_memory

        def warm_up(original: Callable[[], Any]) -> Any:
            # Such a cache takes all the memory that is free after the warm-up.
            if config.cache_config.enable_extensible_kv_cache:
                core.collective_rpc(reserve_memory, args=(settings,))
            return original()

        hooks = Hooks()
        hooks.wrap(core.model_executor, "compile_or_warm_up_model", warm_up)
        try:
            return original(core, config)
        finally:
            hooks.remove()

    return initialize_kv_caches


def _starting(original: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(original)
    def set_handshake_metadata(core: Any) -> None:
        """Its first call comes once the cache is final and the scheduler exists, and before any request."""
        settings, core._kvcanary_settings = core._kvcanary_settings, None
        if settings is not None:
            with SUPPORT.refusing_moved_names():
                _start(core, settings)
        original(core)

    return set_handshake_metadata


def _unsealing(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)  # the engine's process reads a remote call's signature
    def collective_rpc(core: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainers update weights through remote calls of their own, which may do anything."""
        if core._kvcanary_unseal is not None and method not in _READ_ONLY_CALLS:
            original(core, core._kvcanary_unseal)
        return original(core, method, *args, **kwargs)

    return collective_rpc


def _start(core: Any, settings: Settings) -> None:
    from kvcanary.integrations.vllm._scheduler import SchedulerGuard
    from kvcanary.integrations.vllm._wire import gather_from_all_ranks
    from kvcanary.integrations.vllm._worker import start_worker, unseal

    check_scheduler(core.scheduler)
    model = core.vllm_config.model_config.served_model_name
    events = Events("vLLM", settings.log_path, version=SUPPORT.version, model=model)
    ranks = core.collective_rpc(start_worker, args=(settings,))
    if len(ranks) > 1:
        gather_from_all_ranks(core.model_executor)
    coverage = ranks[0]
    core.scheduler.kvcanary = guard = SchedulerGuard(
        core.scheduler, core.model_executor, settings.mode, events, coverage.groups
    )
    core._kvcanary_unseal = unseal if coverage.sealed else None
    unguarded, nbytes = coverage.unguarded, coverage.nbytes
    if guard.connector:
        unguarded, nbytes = unguarded + guard.connector.unguarded, nbytes + guard.connector.nbytes
    events.started(
        settings.mode,
        coverage.layers,
        unguarded,
        nbytes,
        len(ranks),
        state_layers=coverage.state_layers,
        sealed=coverage.sealed,
    )
