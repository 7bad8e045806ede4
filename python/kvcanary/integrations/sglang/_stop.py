"""Stops a server that would otherwise run without the checks that its operator asked for."""

import contextlib
import sys
from collections.abc import Iterator

TESTED_VERSION = "1.0.1"


class Stop(SystemExit):
    """SGLang logs a plugin's `Exception` and carries on, so this is not one."""


def sglang_version() -> str:
    return str(getattr(sys.modules.get("sglang"), "__version__", "of unknown version"))


def failure_message(activity: str, error: Exception, switch: str = "KVCANARY_SGLANG") -> str:
    return (
        f"kvcanary stopped SGLang {sglang_version()} while {activity}: {type(error).__name__}: {error}. "
        f"The plugin is tested with SGLang {TESTED_VERSION}. Unset {switch} to run without it."
    )


@contextlib.contextmanager
def stop_on_failure(activity: str, switch: str = "KVCANARY_SGLANG") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Stop(failure_message(activity, error, switch)) from error
