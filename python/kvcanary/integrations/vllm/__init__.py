"""The vLLM plugin. vLLM finds it by its entry point; `KVCANARY` switches it on. See docs/vllm.md."""

from kvcanary.engine._settings import read_settings
from kvcanary.integrations._call_sites import kernels_are_enabled

__all__ = ["register"]


def register() -> None:
    """vLLM calls this once in each of its processes."""
    if kernels_are_enabled():
        from kvcanary.integrations.vllm._kernels import install as install_kernels

        install_kernels()
    if read_settings() is None:
        return
    from kvcanary.integrations.vllm._start import install

    install()
