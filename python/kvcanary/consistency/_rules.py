"""Rules for how many tokens of a request a healthy server takes from its cache."""

from collections.abc import Callable
from dataclasses import dataclass

from ._errors import require_count


@dataclass(frozen=True, kw_only=True)
class Reuse:
    """What a request could have found in the cache, in tokens."""

    sent: int
    """The length of its input."""
    history: int = 0
    """Its leading tokens that were sent before: the seeded prefix, or the previous turn's input."""
    output: int = 0
    """The previous turn's output, which follows the history. 0 for a prefill hit."""
    shared: int = 0
    """The longest prefix in common with another conversation, which may or may not be cached yet."""


Rule = Callable[[Reuse], tuple[int, int]]
"""Gives the least and the greatest healthy count."""


def _round_down(tokens: int, unit: int) -> int:
    return max(tokens, 0) // unit * unit


def _least(reuse: Reuse, stored: int) -> int:
    # A server recomputes the last input token, even when it is cached, to get its logits.
    return min(stored, reuse.sent - 1)


@dataclass(frozen=True)
class RadixRule:
    """Everything that was computed before is reused, in whole pages.

    An output's last token is cached only if the server ran a step ahead, as overlap scheduling does.
    `last_token_cached` says whether it is; None accepts both.
    """

    page_size: int = 1
    last_token_cached: bool | None = None

    def __post_init__(self) -> None:
        require_count("page_size", self.page_size)

    def __call__(self, reuse: Reuse) -> tuple[int, int]:
        fewest = most = reuse.history + reuse.output
        if reuse.output:
            fewest -= self.last_token_cached is not True
            most -= self.last_token_cached is False
        most = min(max(most, reuse.shared), reuse.sent)
        return _round_down(_least(reuse, fewest), self.page_size), _round_down(most, self.page_size)


@dataclass(frozen=True)
class MambaRule:
    """A recurrent state is saved only at the edges of prefill chunks and every few decode steps."""

    chunk_size: int = 64
    track_interval: int = 16

    def __post_init__(self) -> None:
        require_count("chunk_size", self.chunk_size)
        require_count("track_interval", self.track_interval)

    def __call__(self, reuse: Reuse) -> tuple[int, int]:
        if reuse.output:
            return _round_down(reuse.history + reuse.output - 1, self.track_interval), reuse.sent
        fewest = _round_down(reuse.history - self.chunk_size, self.chunk_size)
        return fewest, _round_down(max(reuse.history, reuse.shared), self.chunk_size)


@dataclass(frozen=True)
class LooseRule:
    """Any count up to what was sent: for a server that does not promise a hit."""

    def __call__(self, reuse: Reuse) -> tuple[int, int]:
        return 0, reuse.sent
