"""What the scenarios need from a server, whatever its dialect."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from ._errors import ServerError
from ._http import Http
from ._rules import LooseRule, Rule

_Self = TypeVar("_Self", bound="Server")

Ids = tuple[int, ...]

# A field that is left out takes the default of the server or its model, and may then change logprobs.
NEUTRAL_SAMPLING = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "ignore_eos": True,
}
# OpenAI's API writes this for minus infinity.
_CLAMPED = -9999.0


@dataclass(frozen=True)
class Generation:
    output_ids: Ids
    logprobs: tuple[float, ...]
    cached_tokens: int | None
    retried: bool
    drafted: bool = False
    """Speculative decoding left some tokens unscored, and `logprobs` ends before the first of them."""


class Server(ABC):
    """A connection from `connect`. Close it, or use it in a `with` block.

    `url`, `dialect`, `model`, `page_size` and `rule` say what was detected.
    """

    dialect: ClassVar[str]
    _replays_by_token: ClassVar[bool] = False
    _needs_flush: ClassVar[bool] = True
    _no_hit_advice: ClassVar[str]

    def __init__(self, http: Http, model: str) -> None:
        self._http = http
        self._model_id = model
        self._capacity: int | None = None  # tokens that the cache is known to hold without evicting
        self.url = http.url
        self.model = http.quote(model)
        self.page_size = 1
        self.rule: Rule = LooseRule()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def tokenize(self, text: str, *, special_tokens: bool = True) -> Ids:
        """The server's token ids for `text`. Leave out the special tokens for a suffix."""
        reply = self._http.post("/tokenize", self._tokenize_request(text, special_tokens))
        with self._reading("/tokenize"):
            return token_ids(reply.body["tokens"])

    @abstractmethod
    def _inspect(self, card: dict[str, Any], page_size: int | None) -> None:
        """Set the page size, rule and capacity. `card` is the model's entry in /v1/models."""

    @abstractmethod
    def _tokenize_request(self, text: str, special_tokens: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _flush(self) -> None: ...

    @abstractmethod
    def _seed(self, ids: Ids) -> None:
        """Put `ids` in the cache, with no output."""

    @abstractmethod
    def _generate(self, ids: Ids, new_tokens: int, temperature: float, *, cold: bool) -> Generation:
        """`cold` says that nothing of `ids` should be cached, for a server that cannot be flushed."""

    @abstractmethod
    def _replay(self, ids: Ids, positions: Sequence[int]) -> dict[int, float]:
        """The logprobs of the tokens at `positions`, computed without the cache. Omits those not sent."""

    def _generate_batch(self, inputs: Sequence[Ids], new_tokens: int, temperature: float) -> list[Generation]:
        """As `_generate`, for many inputs in one request."""
        raise ValueError(
            f"batched: only SGLang gives a cached count for each input of a request, got {self.dialect}"
        )

    def _check_temperature(self, temperature: float, ids: Ids) -> None:  # noqa: B027
        """Raise ValueError if generation and replay are not comparable at this temperature."""

    def _check_token_id(self, token: int) -> None:  # noqa: B027
        """Raise ValueError if the model lacks this token and the server would not refuse it itself."""

    def _reading(self, path: str) -> contextlib.AbstractContextManager[None]:
        return reading(self._http, path, self.dialect)


@contextlib.contextmanager
def reading(http: Http, path: str, dialect: str) -> Iterator[None]:
    """Turns whatever goes wrong in taking a reply apart into a ServerError."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"no field {error}" if isinstance(error, KeyError) else error
        raise ServerError(
            f"{http.url}{path}: not a reply of the {dialect} dialect: {http.quote(cause)}"
        ) from None


def scaled_logprobs(temperature: float, advice: str) -> ValueError:
    return ValueError(
        f"temperature: expected 0 or 1, got {temperature:g}: this server scales output logprobs by "
        f"the temperature and prompt logprobs not. Start it with {advice}"
    )


def count(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise ValueError(f"expected an integer of at least 0, got {value!r}")
    return value


def optional_count(value: object) -> int | None:
    return None if value is None else count(value)


def token_ids(values: object) -> Ids:
    if not isinstance(values, list):
        raise ValueError(f"expected a list of token ids, got {values!r}")
    return tuple(map(count, values))


def logprob(value: object) -> float:
    if value is None:
        return math.nan  # how JSON encoders write NaN and infinity
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"expected a logprob, got {value!r}")
    return -math.inf if value <= _CLAMPED else float(value)
