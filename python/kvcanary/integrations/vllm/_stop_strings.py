"""Foresees the requests that the front end will finish on a stop string, which the scheduler never hears of."""

import functools
from collections.abc import Sequence
from typing import Any

# A character may be spread over this many tokens.
_BYTES_PER_CHARACTER = 4


class StopStrings:
    """It may say yes wrongly, which costs an audit."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._text_of = functools.cache(lambda token: self._decode([token], skip_special_tokens=False))

    def reached(self, request: Any, new_tokens: Sequence[int]) -> bool:
        params = request.sampling_params
        if self._tokenizer is None or not params.stop:
            return False
        text = "".join(map(self._text_of, new_tokens))
        # A token on its own may lose its leading space, or be part of a character.
        if "\ufffd" not in text and not any(stop[-1] in text or stop[-1] == " " for stop in params.stop):
            return False
        count = len(new_tokens)
        tail = request.output_token_ids[-(count + _BYTES_PER_CHARACTER * max(map(len, params.stop)) + 1) :]
        before, after = (self._decode(tokens, params.skip_special_tokens) for tokens in (tail[:-count], tail))
        known = len(before.rstrip("\ufffd"))
        return any(stop in after[max(known - len(stop) + 1, 0) :] for stop in params.stop)

    def _decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        text: str = self._tokenizer.decode(list(tokens), skip_special_tokens=skip_special_tokens)
        return text
