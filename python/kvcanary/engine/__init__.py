"""What the integrations of all engines share. docs/healing.md says what it promises."""

from kvcanary.engine._results import EngineStats, EngineViolation

__all__ = ["EngineStats", "EngineViolation"]
