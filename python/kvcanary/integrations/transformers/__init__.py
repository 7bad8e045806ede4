"""Guards the continuous batching of Hugging Face transformers. See docs/transformers.md."""

from kvcanary.engine._results import EngineStats, EngineViolation
from kvcanary.integrations.transformers._attach import EngineGuard, attach

__all__ = ["EngineGuard", "EngineStats", "EngineViolation", "attach"]
