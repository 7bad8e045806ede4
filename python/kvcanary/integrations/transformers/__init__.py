"""Guards the continuous batching of Hugging Face transformers. See docs/transformers.md."""

from kvcanary.integrations.transformers._attach import EngineGuard, attach
from kvcanary.integrations.transformers._results import EngineStats, EngineViolation

__all__ = ["EngineGuard", "EngineStats", "EngineViolation", "attach"]
