"""Catches a corrupt KV cache in an LLM serving engine, and says which request, slot and layer."""

from kvcanary import _native
from kvcanary.guard._batch import Batch
from kvcanary.guard._guard import Guard
from kvcanary.guard._identity import identity
from kvcanary.guard._results import Affected, CorruptionError, Reason, Stats, Verdict, Violation
from kvcanary.guard._step import Step
from kvcanary.regions._seal import Seal
from kvcanary.regions._state_guard import StateGuard

__all__ = [
    "Affected",
    "Batch",
    "CorruptionError",
    "Guard",
    "Reason",
    "Seal",
    "StateGuard",
    "Stats",
    "Step",
    "Verdict",
    "Violation",
    "identity",
]
__version__ = _native.version()
