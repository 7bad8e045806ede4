"""The front end's health check. SGLang takes any reply of a scheduler for a sign of health, even an error."""

import functools
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException

UNFIT = "DamagedWeightsError"
"""The `err_type` of a failed request, if all others will fail too. The health check's own request is one."""


def hook_front_end() -> None:
    from sglang.srt.managers.tokenizer_manager import TokenizerManager as Manager

    Manager._kvcanary_unfit = False
    Manager._handle_abort_req = _noticing(Manager._handle_abort_req)
    Manager.create_health_check_rid = _refusing(Manager.create_health_check_rid)
    Manager.finish_health_check = _refusing(Manager.finish_health_check)
    is_healthy = Manager.is_healthy
    Manager.is_healthy = lambda manager: not manager._kvcanary_unfit and is_healthy(manager)


def _noticing(original: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @functools.wraps(original)
    def handle_abort(manager: Any, abort: Any) -> None:
        if abort.finished_reason and abort.finished_reason.get("err_type") == UNFIT:
            manager._kvcanary_unfit = True
        original(manager, abort)

    return handle_abort


def _refusing(original: Callable[..., Any]) -> Callable[..., Any]:
    """For the calls with which /health begins and ends."""

    @functools.wraps(original)
    def call(manager: Any, *args: Any) -> Any:
        if manager._kvcanary_unfit:
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "kvcanary: the weights are damaged")
        return original(manager, *args)

    return call
