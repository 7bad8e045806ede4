"""`transformers serve`: a warning if it serves unguarded, and the client's request id in what we report."""

import functools
from collections.abc import Callable
from typing import Any

from kvcanary.guard._alerts import logger


class _Prompt(list[int]):
    """5.27 sends the model's process a number in place of the client's id. The id travels with the tokens."""

    client_id: str


class _RequestId(str):
    """Equal to the engine's id for the request, which the server needs back."""

    client_id: str


def client_id(request_id: str) -> str:
    return request_id.client_id if isinstance(request_id, _RequestId) else request_id


def add_request(original: Callable[..., Any], input_ids: Any, *args: Any, **kwargs: Any) -> Any:
    """A hook for the manager."""
    if isinstance(input_ids, _Prompt) and "request_id" in kwargs:
        kwargs["request_id"] = _RequestId(kwargs["request_id"])
        kwargs["request_id"].client_id = input_ids.client_id
    return original(input_ids, *args, **kwargs)


@functools.cache
def _warn_once(reason: str) -> None:
    logger.error("this server is UNGUARDED: %s", reason)


def _warn_of_plain_generation(state: Any) -> None:
    create, choose = state.__init__, state.use_continuous_batching

    @functools.wraps(create)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        if not self._continuous_batching:
            _warn_once(
                "only continuous batching is guarded. Pass --continuous-batching to `transformers serve`"
            )

    @functools.wraps(choose)
    def use_continuous_batching(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (uses := choose(self, *args, **kwargs)) and self._continuous_batching:
            _warn_once("transformers serves one of its models without continuous batching")
        return uses

    state.__init__, state.use_continuous_batching = __init__, use_continuous_batching


def _pass_client_ids(handler: Any) -> None:
    original = handler._log_request

    def log_request(request_id: str, engine: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Each endpoint calls it just before it hands `inputs` to the engine."""
        if engine.use_cb and type(inputs["input_ids"]) is list:
            inputs["input_ids"] = prompt = _Prompt(inputs["input_ids"])
            prompt.client_id = request_id
        return original(request_id, engine, inputs, *args, **kwargs)

    handler._log_request = staticmethod(log_request)


def hook_server(utils: Any) -> None:
    """Takes `transformers.cli.serving.utils`. The engine is guarded whether or not this works."""
    try:
        _warn_of_plain_generation(utils.GenerationState)
        if hasattr(utils, "CBGenerateRunner"):
            _pass_client_ids(utils.BaseHandler)
    except AttributeError as error:
        logger.warning("`transformers serve` has changed, so request ids may not be the clients': %s", error)
