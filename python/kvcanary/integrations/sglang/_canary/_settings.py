"""The environment variables. A value that is not understood is an error: a typo must not switch checks off."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvcanary.engine._settings import read_period


def _choice(environment: Mapping[str, str], name: str, default: str, other: str) -> str:
    value = environment.get(name) or default
    if value not in (default, other):
        raise ValueError(f"{name}: expected {default} or {other}, got {value!r}")
    return value


def is_enabled(environment: Mapping[str, str]) -> bool:
    return _choice(environment, "KVCANARY_SGLANG", "0", "1") == "1"


@dataclass(frozen=True)
class Settings:
    stock_sources: bool
    scrub_period: int

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> "Settings":
        period = read_period(environment, "KVCANARY_SGLANG_SCRUB_PERIOD") or 128
        sources = _choice(environment, "KVCANARY_SGLANG_SOURCES", "all", "stock")
        return cls(stock_sources=sources == "stock", scrub_period=period)
