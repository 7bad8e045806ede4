"""The SGLang plugin. SGLang finds it by its entry point; `KVCANARY_SGLANG=1` switches it on."""

import os

from kvcanary.integrations.sglang._settings import Settings, is_enabled
from kvcanary.integrations.sglang._stop import stop_on_failure

__all__ = ["register"]


def register() -> None:
    """SGLang calls this once in each of its processes."""
    with stop_on_failure("reading its settings"):
        if not is_enabled(os.environ):
            return
        settings = Settings.read(os.environ)
    with stop_on_failure("registering its hooks"):
        from kvcanary.integrations.sglang._install import install

        install(settings)
