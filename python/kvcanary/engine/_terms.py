"""How an engine's users know its requests and steps."""

from kvcanary.engine._groups import Block
from kvcanary.engine._results import EngineViolation


class Terms:
    """Applied to what people are told, never to a decision. An adapter overrides what its engine calls otherwise."""

    def name(self, request_id: str) -> str:
        return request_id

    def step(self, check: int) -> int:
        return check

    def violation(self, block: Block | None, violation: EngineViolation) -> EngineViolation:
        return violation
