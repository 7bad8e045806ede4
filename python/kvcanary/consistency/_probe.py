"""Sends one prompt through the cache that traffic shares, and again through caches of its own."""

import random
from collections.abc import Iterator

from . import _text
from ._errors import NonFinite
from ._first_token import FirstToken, Prompt, Reading, new_salt
from ._probe_verdict import Comparison, Outcome, Tolerance, is_suspect, judge, non_finite

_PAIRS = 3
_QUOTED_CHARACTERS = 32
_QUOTED_TOKENS = 6
# Several pages of the usual sizes. The text never changes, so a probe reads what the one before it cached.
BUILT_IN_PROMPT = _text.title(0) + _text.journal(random.Random(0), 200)


def probe_prompt(
    server: FirstToken, prompt: Prompt | None, tolerance: Tolerance, rng: random.Random
) -> Outcome:
    """One pair of questions, and two more pairs if it raises a doubt. None stands for the built-in prompt."""
    sent = prompt or BUILT_IN_PROMPT
    comparisons: list[Comparison] = []
    try:
        if prompt is None:
            # Twice, because some caches keep a window or a state only where two requests have parted.
            for question in _questions(sent, rng)[:2]:
                server.read(sent, question)
        for pair in _compare(server, sent, _questions(sent, rng)):
            comparisons += pair
            if len(comparisons) == len(pair) and not is_suspect(comparisons, tolerance):
                break
    except NonFinite as error:
        return non_finite(server.route_for(sent), error)
    return judge(server.route_for(sent), comparisons, tolerance, server.count_advice)


def _compare(server: FirstToken, prompt: Prompt, questions: list[Prompt]) -> Iterator[list[Comparison]]:
    ahead = [server.read(prompt, question) for question in questions] if server.may_overwrite else []
    for start in range(0, len(questions), 2):
        first, second = questions[start : start + 2]
        shared = ahead[start : start + 2] or [server.read(prompt, first), server.read(prompt, second)]
        first_cold, second_fresh = _under_a_new_salt(server, prompt, first, second)
        second_cold, first_fresh = _under_a_new_salt(server, prompt, second, first)
        yield [
            Comparison(shared[0], first_cold, first_fresh),
            Comparison(shared[1], second_cold, second_fresh),
        ]


def _under_a_new_salt(
    server: FirstToken, prompt: Prompt, first: Prompt, second: Prompt
) -> tuple[Reading, Reading]:
    """The first question computes the prompt, and the second hits what that has just cached."""
    for _ in range(2):
        salt = new_salt()
        cold = server.read(prompt, first, salt, cold=True)
        if not (cold.retried and cold.cached_tokens):  # or it hit its own first attempt
            break
    return cold, server.read(prompt, second, salt)


def _questions(prompt: Prompt, rng: random.Random) -> list[Prompt]:
    """They quote the two halves of the prompt in turn, so that the answer leans on what is cached.

    Each begins with something random, so that it is computed anew and its rounding is its own.
    """
    half = len(prompt) // 2
    ends = [rng.randint(half // 2 + 1, half + 1), rng.randint(half + 1, len(prompt))]
    if isinstance(prompt, str):
        quotes = [_whole_words(prompt[max(end - _QUOTED_CHARACTERS, 0) : end]) for end in ends]
        return [f"{rng.randrange(1000)}. Go on: {quote}" for quote in quotes * _PAIRS]
    spans = [prompt[max(end - _QUOTED_TOKENS, 0) : end] for end in ends]
    return [(*rng.choices(prompt, k=3), *span) for span in spans * _PAIRS]


def _whole_words(text: str) -> str:
    words = text.split()
    return " ".join(words[1:-1] or words)
