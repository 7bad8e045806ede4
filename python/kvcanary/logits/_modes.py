"""The kinds of forward step, and the rows of the hidden states that each one needs."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate

import torch
from torch import Tensor

from kvcanary._arguments import expect_integer, expect_shape, integers
from kvcanary.logits._logprobs import LogprobRequest, Scorer, scored_rows


@dataclass(frozen=True)
class Decode:
    """Every row predicts a next token: decode, and the verify step of speculative decoding."""


@dataclass(frozen=True)
class FullLogits:
    """Logits at every position, for diffusion language models."""


@dataclass(frozen=True, eq=False)
class Prefill:
    """Requests laid end to end. Each one's last token predicts its next."""

    extend_lens: Tensor | Sequence[int]
    _: KW_ONLY
    padded_len: int | None = None
    """In a statically padded batch, request i starts at row i * padded_len."""
    logprobs: Sequence[LogprobRequest | None] | None = None
    """One entry for each request."""


@dataclass(frozen=True, eq=False)
class ItemScoring:
    """Each request is a query and items split by `delimiter`: logprobs just before each delimiter."""

    input_ids: Tensor | Sequence[int]
    delimiter: int
    logprobs: LogprobRequest | Sequence[LogprobRequest | None]
    """One for all the requests, or an entry for each."""
    _: KW_ONLY
    extend_lens: Tensor | Sequence[int] | None = None
    """The requests' lengths, laid end to end. None for a single request."""


Mode = Decode | FullLogits | Prefill | ItemScoring


@dataclass(frozen=True, eq=False)
class Selection:
    last_rows: Tensor | None
    """Indices into the hidden states; None for all of them."""
    scorers: list[Scorer | None] | None = None

    def last(self, states: Tensor) -> Tensor:
        return states if self.last_rows is None else states[self.last_rows]


def select(mode: Mode, hidden_states: Tensor, vocab: int) -> Selection:
    if isinstance(mode, (Decode, FullLogits)):
        return Selection(None)
    if isinstance(mode, Prefill):
        return _prefill(mode, hidden_states.shape[0], vocab, hidden_states.device)
    if isinstance(mode, ItemScoring):
        return _items(mode, hidden_states.shape[0], vocab, hidden_states.device)
    raise TypeError(f"mode: expected Decode(), Prefill(...), ItemScoring(...) or FullLogits(), got {mode!r}")


def _prefill(mode: Prefill, tokens: int, vocab: int, device: torch.device) -> Selection:
    lengths = integers(mode.extend_lens, "extend_lens")
    requests, padded_len = lengths.shape[0], mode.padded_len
    if requests and not tokens:
        raise ValueError(f"hidden_states: expected rows for {requests} requests, got none")
    if mode.logprobs is not None:
        lengths = lengths.cpu()
    if padded_len is None:
        starts = lengths.cumsum(0) - lengths
    else:
        expect_integer(padded_len, "padded_len", 1)
        starts = torch.arange(requests, device=lengths.device) * padded_len
    # Lengths on a GPU or in a compiled graph cannot be read without a wait, so they are only kept in bounds.
    if lengths.is_cpu and not torch.compiler.is_compiling():
        _check_lengths(starts.tolist(), lengths.tolist(), padded_len, tokens)
    last_rows = (starts + lengths - 1).clamp(0, tokens - 1).to(device)
    if mode.logprobs is None:
        return Selection(last_rows)

    _expect_entries(mode.logprobs, requests)
    rows = torch.arange(tokens, device=device)
    spans = zip(mode.logprobs, starts.tolist(), lengths.tolist(), strict=True)
    scorers = [
        None if request is None else Scorer(request, f"logprobs[{i}]", rows[start:][:length], vocab, device)
        for i, (request, start, length) in enumerate(spans)
    ]
    return Selection(last_rows, scorers)


def _expect_entries(logprobs: object, requests: int) -> None:
    if not isinstance(logprobs, Sequence):
        raise TypeError(f"logprobs: expected a list with an entry for each request, got {logprobs!r}")
    if len(logprobs) != requests:
        raise ValueError(f"logprobs: expected an entry for each of {requests} requests, got {len(logprobs)}")


def _check_lengths(starts: list[int], lengths: list[int], padded_len: int | None, tokens: int) -> None:
    for i, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        expect_integer(length, f"extend_lens[{i}]", 0, padded_len or tokens)
        if length and not 0 <= start <= tokens - length:
            raise ValueError(
                f"extend_lens: expected requests within the {tokens} rows of hidden_states, "
                f"got request {i} ending at row {start + length}"
            )


def _items(mode: ItemScoring, tokens: int, vocab: int, device: torch.device) -> Selection:
    input_ids = integers(mode.input_ids, "input_ids")
    expect_shape(input_ids, "input_ids", tokens)
    expect_integer(mode.delimiter, "delimiter", 0)
    lengths = [tokens] if mode.extend_lens is None else integers(mode.extend_lens, "extend_lens").tolist()
    starts = [0, *accumulate(lengths)][:-1]
    _check_lengths(starts, lengths, None, tokens)
    requests: list[tuple[LogprobRequest | None, str]]
    if isinstance(mode.logprobs, Sequence):
        _expect_entries(mode.logprobs, len(lengths))
        requests = [(request, f"logprobs[{i}]") for i, request in enumerate(mode.logprobs)]
    elif isinstance(mode.logprobs, LogprobRequest):
        requests = [(mode.logprobs, "logprobs")] * len(lengths)
    else:
        raise TypeError(
            f"logprobs: expected a LogprobRequest or a list of them, got {type(mode.logprobs).__name__}"
        )

    is_delimiter = input_ids.cpu() == mode.delimiter
    scorers: list[Scorer | None] = []
    for i, ((request, name), start, length) in enumerate(zip(requests, starts, lengths, strict=True)):
        if request is None:
            scorers.append(None)
            continue
        places = is_delimiter[start : start + length].nonzero()[:, 0]
        is_padding = mode.extend_lens is not None and not length
        if not is_padding and (not len(places) or places[0] == 0):
            found = "it as the first token" if len(places) else "none"
            raise ValueError(
                f"input_ids: expected a query and then the delimiter {mode.delimiter}, got {found} in request {i}"
            )
        scorers.append(Scorer(request, name, (start + places - 1).to(device), vocab, device))
    return Selection(scored_rows(scorers, device), scorers)
