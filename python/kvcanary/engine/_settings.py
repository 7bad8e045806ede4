"""The environment variables. A value that is not understood is an error: a typo must not switch checks off."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from kvcanary._arguments import INT32_MAX

MODES = ("heal", "fail", "log", "raise")
ScrubPeriod = int | Literal["auto"] | None


@dataclass(frozen=True)
class Settings:
    mode: str
    scrub_period: ScrubPeriod = "auto"
    log_path: str | None = None


def read_period(environment: Mapping[str, str], name: str) -> int | None:
    if not (period := environment.get(name, "").strip()):
        return None
    if not (period.isdecimal() and len(period) <= 10 and 0 < int(period) <= INT32_MAX):
        raise ValueError(f"{name}: expected 1 to 2^31 - 1, got {period!r}")
    return int(period)


def read_log_path(environment: Mapping[str, str] = os.environ) -> str | None:
    path = environment.get("KVCANARY_LOG")
    return os.path.abspath(os.path.expanduser(path)) if path else None


def read_settings(environment: Mapping[str, str] = os.environ) -> Settings | None:
    """None if kvcanary is switched off."""
    given = environment.get("KVCANARY", "")
    if (mode := given.strip().lower()) in ("", "off"):
        return None
    if mode not in MODES:
        raise ValueError(f"KVCANARY: expected {', '.join(MODES)} or off, got {given!r}")
    period = read_period(environment, "KVCANARY_SCRUB_PERIOD")
    return Settings(mode, period or "auto", read_log_path(environment))
