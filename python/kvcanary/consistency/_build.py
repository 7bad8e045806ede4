"""Turns prompts into the four standard scenarios, with prefixes that end on and beside page boundaries."""

import itertools
import random
from collections.abc import Iterator, Sequence

from . import _text
from ._errors import require_count
from ._scenarios import DECODE_HIT, KINDS, Sample, Scenario, as_ids, groups_of
from ._server import Ids, Server

_BESIDE = (0, -1, 1)
_SUFFIX_TOKENS = 8
_ROOM_FOR_OUTPUT = 16
_FILLER_WORDS = 600
_DEFAULT_GROUPS = 4


def build_scenarios(
    server: Server,
    prompts: Sequence[str | Sequence[int]] | None = None,
    *,
    groups: int | None = None,
    branches: int = 2,
    turns: int = 2,
    prompt_tokens: int = 256,
    seed: int = 0,
) -> list[Scenario]:
    """One scenario of each kind, over the same samples.

    Each prompt, text or token ids, is sent whole as the first branch of a group. Built-in prompts, with
    prefixes of about `prompt_tokens` drawn from `seed`, make up the number to `groups`: by default 4, or
    as many as there are prompts, and never under 2. decode-hit has two turns even if `turns` is 1.
    """
    if isinstance(prompts, str) or (prompts is not None and not len(prompts)):
        raise ValueError(f"prompts: expected a list of one or more prompts, got {prompts!r:.80}")
    if groups is None:
        groups = _DEFAULT_GROUPS if prompts is None else max(len(prompts), 2)
    require_count("groups", groups, 2)
    require_count("branches", branches)
    require_count("turns", turns)
    require_count("prompt_tokens", prompt_tokens, 2)

    builder = _Builder(server, branches, max(turns, 2) - 1, seed)
    given = [] if prompts is None else list(prompts)[:groups]
    samples: list[Sample] = []
    for number, prompt in enumerate(given):
        samples += builder.from_prompt(number, prompt)
    for number in range(len(given), groups):
        samples += builder.built_in(number, prompt_tokens)
    if len(groups_of(samples)) < 2 or not any(sample.prefix_len for sample in samples):
        samples += builder.built_in(groups, prompt_tokens)
    asked = [Sample(s.input_ids, s.prefix_len, s.suffixes[: turns - 1]) for s in samples]
    return [Scenario(kind, samples if kind == DECODE_HIT else asked) for kind in KINDS]


class _Builder:
    def __init__(self, server: Server, branches: int, suffixes: int, seed: int) -> None:
        self._server = server
        self._branches = branches
        self._suffixes = suffixes
        self._rng = random.Random(seed)
        filler = self._tokenize(_text.journal(self._rng, _FILLER_WORDS), "the built-in text", special=False)
        self._filler: Iterator[int] = itertools.cycle(filler)
        self._filler_length = len(filler)

    def built_in(self, number: int, prompt_tokens: int) -> list[Sample]:
        page = self._server.page_size
        # With two pages or more, a prefix that ends just short of a boundary still has a page to hit.
        prefix_len = max(round(prompt_tokens / page), 2) * page + _BESIDE[number % 3]
        # A large page is left unfinished, so that a short output completes it and can be hit.
        body = page - _ROOM_FOR_OUTPUT if page >= 2 * _ROOM_FOR_OUTPUT else -(-_SUFFIX_TOKENS // page) * page
        length = prefix_len + body
        text = _text.title(number) + _text.journal(self._rng, length)
        ids = self._tokenize(text, "the built-in text")
        return self._group((ids + self._take(max(length - len(ids), 0)))[:length], prefix_len)

    def from_prompt(self, number: int, prompt: str | Sequence[int]) -> list[Sample]:
        name = f"prompt {number + 1}"
        if isinstance(prompt, str):
            ids = self._tokenize(prompt, name)
        elif not (ids := as_ids(name, prompt)):
            raise ValueError(f"{name}: expected at least one token, got none")
        else:
            self._check_ids(name, ids)
        page = self._server.page_size
        boundary = (len(ids) - 2) // page * page
        return self._group(ids, boundary + _BESIDE[number % 3] if boundary > 1 else len(ids) - 1)

    def _check_ids(self, name: str, ids: Ids) -> None:
        try:
            self._server._check_token_id(max(ids))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    def _group(self, ids: Ids, prefix_len: int) -> list[Sample]:
        tails = [ids[prefix_len:]]
        while len(tails) < self._branches:
            # Branches part right after the prefix, so that a hit ends exactly there.
            used = {tail[0] for tail in tails}
            candidates = itertools.islice(self._filler, self._filler_length)
            first = next((token for token in candidates if token not in used), tails[0][0])
            tails.append((first, *self._take(max(len(tails[0]), _SUFFIX_TOKENS) - 1)))
        return [
            Sample(
                ids[:prefix_len] + tail,
                prefix_len,
                [self._take(_SUFFIX_TOKENS) for _ in range(self._suffixes)],
            )
            for tail in tails
        ]

    def _take(self, tokens: int) -> Ids:
        return tuple(itertools.islice(self._filler, tokens))

    def _tokenize(self, text: str, name: str, *, special: bool = True) -> Ids:
        ids = self._server.tokenize(text, special_tokens=special)
        if not ids:
            raise ValueError(f"{name}: expected at least one token, and the server's tokenizer gave none")
        return ids
