"""The one call, and what it returns."""

import types
import weakref
from importlib import import_module
from typing import Any, Literal

from kvcanary._arguments import INT32_MAX, expect_integer
from kvcanary.engine._events import Events
from kvcanary.engine._hooks import Hooks
from kvcanary.engine._results import EngineStats, EngineViolation, Findings
from kvcanary.engine._settings import MODES, ScrubPeriod, Settings, read_log_path
from kvcanary.guard._alerts import OnViolation, logger
from kvcanary.integrations.transformers._guards import GuardedCache
from kvcanary.integrations.transformers._layout import engine_class, find_layout, refusal
from kvcanary.integrations.transformers._logits import factory_name, remove_tap, with_tap
from kvcanary.integrations.transformers._session import Original, Session
from kvcanary.integrations.transformers._weights import find_driver

_DETACHED: weakref.WeakSet[Original] = weakref.WeakSet()


def attach(
    engine: Any,
    *,
    on_violation: OnViolation | Literal["heal", "fail"] = "log",
    scrub_period: ScrubPeriod = "auto",
) -> "EngineGuard":
    """Guard every layer of the KV cache in transformers' continuous batching.

    Args:
        engine: a model, for all that `generate_batch`, `init_continuous_batching` and
            `continuous_batching_context_manager` start from now on; or one manager that is not running.
        on_violation: "heal", which recomputes the requests concerned; "fail", which ends them with an error; "log";
            "raise", which stops the engine and fails all its requests; or a callable that takes an
            EngineViolation, on the engine's thread. Each acts before the request's final result leaves.
        scrub_period: as for `kvcanary.Guard`. "auto" is 128, or less to heal or fail on a model of under 8 layers.
    """
    if not callable(on_violation) and on_violation not in MODES:
        raise ValueError(
            f"on_violation: expected {', '.join(map(repr, MODES))} or a callable, got {on_violation!r}"
        )
    if scrub_period is not None and scrub_period != "auto":
        expect_integer(scrub_period, "scrub_period", 1, INT32_MAX)
    if on_violation == "heal" or on_violation == "fail":
        return EngineGuard(engine, Settings(on_violation, scrub_period, read_log_path()))
    period = 128 if scrub_period == "auto" else scrub_period
    if on_violation == "raise":
        return EngineGuard(engine, Settings("raise", period, read_log_path()), lambda _: None)
    return EngineGuard(engine, Settings("log", period, read_log_path()), on_violation)


class EngineGuard:
    """What `attach` returns. As a context manager it detaches at the end. Its results suit any thread."""

    def __init__(self, engine: Any, settings: Settings, handler: OnViolation | None = None) -> None:
        """A `handler` gets each violation, in place of the log's line for each page.

        Those are the modes that only watch the cache. Programs use them on weights that change at any time.
        """
        self._seals_weights = handler is None
        self._layout, self._settings = find_layout(), settings
        self._findings = Findings((lambda _: None) if handler is None else handler)
        self._logs_damage = handler is None
        self._attached = True
        self._model: Any = None
        self._managers: weakref.WeakSet[Any] = weakref.WeakSet()
        if isinstance(engine, engine_class("continuous_api.ContinuousBatchingManager")):
            self._attach_to_manager(engine)
        elif hasattr(engine, "init_continuous_batching"):
            # A wrapper, such as PEFT's or torch.compile's, passes the call on to the model inside it.
            self._attach_to_model(engine.init_continuous_batching.__self__)
        else:
            raise TypeError(
                "engine: expected a model with continuous batching or a ContinuousBatchingManager, "
                f"got {type(engine).__name__}"
            )

    @property
    def violations(self) -> list[EngineViolation]:
        """The first 1,024 different violations, oldest first."""
        return self._findings.violations()

    def stats(self, *, wait: bool = False) -> EngineStats:
        """Totals over all engines. They lag by up to 64 steps while one is busy.

        `wait` is there for code that takes a Guard, such as PrometheusCollector, and must be False.
        """
        if wait:
            raise ValueError(
                "wait: expected False, since only an engine's own thread may wait for its device"
            )
        return self._findings.stats()

    def detach(self) -> None:
        """Guard no further engines; a running one stays guarded until it stops.

        Raises the error that the guard stopped an engine with, if there was one.
        """
        if not self._attached:
            return
        self._attached = False
        if self._model is not None:
            _DETACHED.add(vars(self._model).pop("init_continuous_batching").__func__)
        running = any(manager.is_running() for manager in self._managers)
        for manager in self._managers:
            # One that stops at this moment removes its hooks itself.
            if not manager.is_running() and hasattr(manager, "_kvcanary"):
                manager._kvcanary.remove()
        if self._findings.error is not None:
            raise self._findings.error
        if not running and not self.stats().slots_checked:
            logger.warning("nothing was checked: only continuous batching is guarded, not `generate`")

    def __enter__(self) -> "EngineGuard":
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def _attach_to_model(self, model: Any) -> None:
        # A deep copy of a guarded model keeps its hook, which does nothing once that guard is detached.
        if (hook := vars(model).get("init_continuous_batching")) and hook.__func__ not in _DETACHED:
            raise RuntimeError("engine: this model is guarded already")
        _check_device(model)
        if (kept := getattr(model, "_cached_continuous_batching_manager", None)) is not None:
            self._attach_to_manager(kept)

        def init_continuous_batching(model: Any, *args: Any, **kwargs: Any) -> Any:
            manager = type(model).init_continuous_batching(model, *args, **kwargs)
            if self._attached and manager not in self._managers:
                self._attach_to_manager(manager)
            return manager

        # A method, not a closure over the model, so that a deep copy of the model serves its own weights.
        model.init_continuous_batching = types.MethodType(init_continuous_batching, model)
        self._model = model

    def _attach_to_manager(self, manager: Any) -> None:
        if hasattr(manager, "_kvcanary"):
            raise RuntimeError("engine: this manager is guarded already")
        if manager.is_running():
            raise RuntimeError("engine: this manager is running; attach before `start`")
        if manager.batch_processor and self._layout.has_cached_prefixes(manager.batch_processor.cache):
            raise RuntimeError(
                "engine: this manager keeps prefixes that were cached unguarded, or under a guard since detached; "
                "attach to a new one, after "
                "`model.destroy_cached_continuous_batching_manager()` if it is persistent"
            )
        _check_device(manager.model)
        events = Events(
            "transformers",
            self._settings.log_path,
            version=import_module("transformers").__version__,
            model=manager.model.config.name_or_path or None,
            speaks=manager.is_tp_driver,
            logs_damage=self._logs_damage,
        )
        manager._kvcanary = _LoopHooks(self, manager, events)
        self._managers.add(manager)


def _check_device(model: Any) -> None:
    if model.device.type not in ("cpu", "cuda"):
        raise refusal(f"the model is on {model.device}, and only CPU and CUDA are supported")


class _LoopHooks:
    """Gives each run of a manager's loop a Session. Warm-up runs outside the loop, and so is never seen."""

    def __init__(self, owner: EngineGuard, manager: Any, events: Events) -> None:
        self._owner, self._manager, self._events = owner, weakref.ref(manager), events
        self._session: Session | None = None
        self._hooks = Hooks()
        self._driver = find_driver()  # under `kvcanary run`, the manager is starting already
        self._hooks.wrap(manager, "start", self._start)
        self._hooks.wrap(manager, factory_name(manager), lambda original: with_tap(self._manager(), original))
        self._hooks.wrap(manager, "_run_generation_loop", self._run)
        self._hooks.wrap(manager, "_generation_loop_body", self._turn)

    def _start(self, original: Original) -> Any:
        manager: Any = self._manager()
        if not manager.is_running():
            self._driver = find_driver()
        return original()

    def _run(self, original: Original, *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        finally:
            self._session = None
            if not self._owner._attached:
                self.remove()

    def _turn(self, original: Original, processor: Any, bootstrapping: bool) -> bool:
        if self._session is None:
            owner, manager = self._owner, self._manager()
            assert manager is not None
            driver = self._driver if owner._seals_weights else None
            try:
                if not hasattr(processor, "_kvcanary_guards"):
                    processor._kvcanary_guards = GuardedCache(
                        processor,
                        manager.model,
                        owner._layout,
                        owner._settings,
                        owner._findings,
                        self._events,
                        driver,
                    )
                self._session = Session(processor, processor._kvcanary_guards, driver)
            except Exception as error:
                owner._findings.error = owner._findings.error or error
                raise
        return self._session.turn(original, bootstrapping)

    def remove(self) -> None:
        self._hooks.remove()
        manager: Any = self._manager()
        vars(manager).pop("_kvcanary", None)
        if manager.batch_processor is not None:
            vars(manager.batch_processor).pop("_kvcanary_guards", None)
            remove_tap(manager.batch_processor)
