"""Audits of requests that finish or give their blocks up, and the outputs that wait for them."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from kvcanary.engine._prefixes import Load, Prefix
from kvcanary.engine._report import Report, merge
from kvcanary.integrations.vllm._blocks import Tables
from kvcanary.integrations.vllm._carrier import digest
from kvcanary.integrations.vllm._worker import audit


@dataclass
class Exit:
    request: Any
    tables: Tables
    prefix: Prefix


@dataclass
class Audit:
    step: int
    after_step: int
    """The last forward that runs before it."""
    exits: list[Exit]
    future: Any
    then: Callable[[Report], None] | None = None
    """Gets the report once it has been judged."""


@dataclass
class Held:
    request: Any
    outputs: list[tuple[int, Any]] = field(default_factory=list)
    """Each after its step."""


class Exits:
    """An audit is a remote call of its own, so that it runs right after the step in flight and not the next."""

    def __init__(self, executor: Any) -> None:
        self._executor = executor
        self.unsent: list[Exit] = []
        self.running: deque[Audit] = deque()
        self.held: dict[str, Held] = {}

    def __iter__(self) -> Iterator[Exit]:
        for sent in self.running:
            yield from sent.exits
        yield from self.unsent

    def send(self, step: int, after_step: int) -> None:
        exits, self.unsent = self.unsent, []
        future = self._executor.collective_rpc(audit, args=([each.prefix for each in exits],), non_block=True)
        self.running.append(Audit(step, after_step, exits, future))

    def send_digests(
        self, step: int, after_step: int, subject: Prefix | Load, then: Callable[[Report], None]
    ) -> None:
        """They take their turn among the audits."""
        future = self._executor.collective_rpc(digest, args=(subject,), non_block=True)
        self.running.append(Audit(step, after_step, [], future, then))

    def wait(self, sent: Audit) -> Report | None:
        return merge(sent.future.result())
