"""Metrics on vLLM's own page. The front end, which serves it, asks each engine for its totals, so no step does.

A stat logger plugin would be the usual way, but merely installing one overrides `--disable-log-stats`.
"""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from kvcanary.engine._metrics import SECONDS_BETWEEN_UPDATES, Metrics
from kvcanary.engine._settings import read_settings
from kvcanary.engine._tally import Totals
from kvcanary.guard._alerts import logger


def totals(core: Any) -> Totals:
    """A remote call of the engine."""
    guard = getattr(core.scheduler, "kvcanary", None)
    return [("guard_on", "off", 0)] if guard is None else guard.totals()


def hook_front_end() -> None:
    from vllm.v1.engine.async_llm import AsyncLLM

    if hasattr(AsyncLLM, "_run_output_handler"):
        AsyncLLM._run_output_handler = _exporting(AsyncLLM._run_output_handler)
    else:
        logger.warning("vLLM's front end has changed, so its /metrics will have none of kvcanary's")


def _exporting(original: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(original)
    def run_output_handler(llm: Any) -> None:
        """Each request calls it, and so does start-up."""
        is_first = getattr(llm, "output_handler", True) is None
        original(llm)
        if is_first and read_settings() is not None:
            task = asyncio.create_task(_export(llm.engine_core, llm.vllm_config))
            llm.output_handler.add_done_callback(lambda _: task.cancel())

    return run_output_handler


async def _export(client: Any, config: Any) -> None:
    try:
        if client.client_index:  # several API servers share one page
            return
        engines = [
            Metrics(config.model_config.served_model_name, rank) for rank in client.engine_ranks_managed
        ]
        while True:
            answers = await client.call_utility_all_async("kvcanary_totals")
            for metrics, answer in zip(engines, answers, strict=True):
                metrics.update(answer)
            await asyncio.sleep(SECONDS_BETWEEN_UPDATES)
    except Exception as error:  # as when an engine shuts down
        logger.warning("kvcanary's metrics are no longer updated: %r", error)
