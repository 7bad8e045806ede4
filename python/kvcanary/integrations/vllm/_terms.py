"""Findings by the request id that vLLM's client knows."""

import re
from dataclasses import replace

from vllm import envs

from kvcanary.engine._groups import Block
from kvcanary.engine._results import EngineViolation
from kvcanary.engine._terms import Terms

_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")


class ClientTerms(Terms):
    """The front end adds eight random digits to each id, and does not tell the scheduler the original."""

    def __init__(self) -> None:
        self._has_suffix = not getattr(envs, "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", False)

    def name(self, request_id: str) -> str:
        return _RANDOM_SUFFIX.sub("", request_id) if self._has_suffix else request_id

    def violation(self, block: Block | None, violation: EngineViolation) -> EngineViolation:
        request_id = violation.request_id and self.name(violation.request_id)
        return replace(violation, request_id=request_id, affected=tuple(map(self.name, violation.affected)))
