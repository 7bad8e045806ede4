"""Guards every engine of this process as `KVCANARY` says. `kvcanary run` calls it as transformers is imported."""

import functools
from typing import Any

from kvcanary.engine._events import show_logs
from kvcanary.engine._hooks import Hooks
from kvcanary.engine._settings import read_settings
from kvcanary.integrations.transformers import _serve
from kvcanary.integrations.transformers._attach import EngineGuard
from kvcanary.integrations.transformers._logits import factory_name, with_tap


def guard_engines(continuous_api: Any) -> None:
    if (settings := read_settings()) is None:
        return
    managers = continuous_api.ContinuousBatchingManager
    original, factory = managers.start, getattr(managers, factory_name(managers))

    @functools.wraps(original)
    def start(manager: Any) -> Any:
        # As late as this, so that a program's own `attach` comes first.
        if not hasattr(manager, "_kvcanary") and not manager.is_running():
            show_logs()
            EngineGuard(manager, settings)
            Hooks().wrap(manager, "add_request", _serve.add_request)
        return original(manager)

    @functools.wraps(factory)
    def make_processor(manager: Any) -> Any:
        """A warm-up captures its graphs before the start."""
        return with_tap(manager, functools.partial(factory, manager))

    managers.start = start
    setattr(managers, factory_name(managers), make_processor)


def guard_server(utils: Any) -> None:
    if read_settings() is not None:
        show_logs()
        _serve.hook_server(utils)
