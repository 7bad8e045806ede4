"""How requests are sent."""

from dataclasses import dataclass

from ._errors import require_amount, require_count


@dataclass(frozen=True, kw_only=True)
class Options:
    """The sampling and the batching of a run."""

    max_new_tokens: int = 32
    temperature: float = 1.0
    batch_size: int = 8
    """Requests in flight together."""
    batch_delay: float = 0.0
    """Seconds between one batch of a scenario and the next."""
    replay_batch_size: int = 4
    replay_tokens: int = 4
    """Tokens of each turn to replay where each costs a request of its own (llama.cpp)."""
    interleave: bool = False
    """Send the first branch of each group, then the second, and so on."""
    batched: bool = False
    """Send each batch as one request with many inputs (SGLang)."""

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "batch_size", "replay_batch_size", "replay_tokens"):
            require_count(name, getattr(self, name))
        require_amount("temperature", self.temperature)
        require_amount("batch_delay", self.batch_delay)
