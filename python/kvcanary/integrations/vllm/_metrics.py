"""Metrics and health on vLLM's own pages. The front end asks each engine for its totals, so no step does.

A stat logger plugin would be the usual way, but merely installing one overrides `--disable-log-stats`.
"""

import asyncio
import functools
import weakref
from collections.abc import Callable
from typing import Any

from kvcanary.engine._metrics import SECONDS_BETWEEN_UPDATES, Metrics
from kvcanary.engine._settings import read_settings
from kvcanary.engine._tally import Totals, is_unfit
from kvcanary.guard._alerts import logger


def totals(core: Any) -> Totals:
    """A remote call of the engine."""
    guard = getattr(core.scheduler, "kvcanary", None)
    return [("guard_on", "off", 0)] if guard is None else guard.totals()


def hook_front_end() -> None:
    from vllm.v1.engine.async_llm import AsyncLLM

    if hasattr(AsyncLLM, "_run_output_handler"):
        AsyncLLM._run_output_handler = _exporting(AsyncLLM._run_output_handler)
        AsyncLLM.check_health = _failing_if_unfit(AsyncLLM.check_health)
    else:
        logger.warning("vLLM's front end has changed, so its /metrics will have none of kvcanary's")


def _failing_if_unfit(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    from vllm.v1.engine.exceptions import EngineDeadError

    @functools.wraps(original)
    async def check_health(llm: Any) -> None:
        await original(llm)
        if getattr(llm, "_kvcanary_unfit", False):
            raise EngineDeadError  # the only error that /health answers with 503

    return check_health


def _exporting(original: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(original)
    def run_output_handler(llm: Any) -> None:
        """Each request calls it, and so does start-up."""
        is_first = getattr(llm, "output_handler", True) is None
        original(llm)
        if is_first and read_settings() is not None:
            task = asyncio.create_task(_export(weakref.ref(llm), llm.engine_core, llm.vllm_config))
            llm.output_handler.add_done_callback(lambda _: task.cancel())

    return run_output_handler


async def _export(front_end: Callable[[], Any], client: Any, config: Any) -> None:
    try:
        # Several API servers share one page of metrics, but each answers for its health.
        ranks = () if client.client_index else client.engine_ranks_managed
        engines = [Metrics(config.model_config.served_model_name, rank) for rank in ranks]
        while True:
            answers = await client.call_utility_all_async("kvcanary_totals")
            for metrics, answer in zip(engines, answers, strict=bool(engines)):
                metrics.update(answer)
            if any(map(is_unfit, answers)) and front_end() is not None:
                front_end()._kvcanary_unfit = True
            await asyncio.sleep(SECONDS_BETWEEN_UPDATES)
    except Exception as error:  # as when an engine shuts down
        logger.warning("kvcanary's metrics are no longer updated: %r", error)
