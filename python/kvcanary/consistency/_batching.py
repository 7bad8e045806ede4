"""Requests in flight together."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def batches(items: list[_Item], size: int) -> list[list[_Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def concurrently(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Daemon threads rather than an executor, which would hold up Ctrl-C until every reply is in."""
    results: dict[int, _Result] = {}
    errors: list[BaseException] = []

    def call(index: int) -> None:
        try:
            results[index] = function(items[index])
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=call, args=(index,), daemon=True) for index in range(len(items))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
