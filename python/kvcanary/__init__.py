"""Catches a corrupt KV cache in an LLM serving engine, and says which request, slot and layer."""

from kvcanary import _native

__version__ = _native.version()
