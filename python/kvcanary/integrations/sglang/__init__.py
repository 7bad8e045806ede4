"""The SGLang plugin, which SGLang finds by its entry point. `KVCANARY` or `KVCANARY_SGLANG=1` switches it on."""

import os

from kvcanary.engine._settings import read_settings
from kvcanary.integrations._call_sites import kernels_are_enabled
from kvcanary.integrations.sglang._canary._settings import Settings, is_enabled
from kvcanary.integrations.sglang._stop import Stop, stop_on_failure

__all__ = ["register"]


def register() -> None:
    """SGLang calls this once in each of its processes."""
    with stop_on_failure("replacing its kernels", "KVCANARY_KERNELS"):
        if kernels_are_enabled():
            from kvcanary.integrations.sglang._kernels._install import install as install_kernels

            install_kernels()
    with stop_on_failure("reading its settings"):
        canary = Settings.read(os.environ) if is_enabled(os.environ) else None
    with stop_on_failure("reading its settings", "KVCANARY"):
        guard = read_settings()
    if canary is not None and guard is not None:
        raise Stop(
            "KVCANARY and KVCANARY_SGLANG are both set. Drop KVCANARY_SGLANG and SGLang's --kv-canary flags: "
            "KVCANARY checks all that they do, and more."
        )
    if canary is not None:
        with stop_on_failure("registering its hooks"):
            from kvcanary.integrations.sglang._canary._install import install as install_canary

            install_canary(canary)
    elif guard is not None:
        with stop_on_failure("registering its hooks", "KVCANARY"):
            from kvcanary.integrations.sglang._healing._start import install

            install()
