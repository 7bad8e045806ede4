"""Asks a server for the likeliest first tokens of an answer, over OpenAI's chat or completions route."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._connect import model_card
from ._errors import NonFinite, ServerError
from ._http import Http
from ._llama_cpp import ASCII_ONLY
from ._server import NEUTRAL_SAMPLING, Ids, logprob, optional_count, reading
from ._sglang import require_in_vocabulary

Prompt = str | Ids

CHAT, COMPLETIONS = "chat", "completions"
_PATHS = {CHAT: "/v1/chat/completions", COMPLETIONS: "/v1/completions"}
_TOP = 10
# How a server answers when it lacks the chat route, or its model a template.
_NO_CHAT = (400, 404, 405, 501)

# By the `owned_by` of the model in /v1/models. Any other owner may be a gateway in front of any of these.
_OWN_FIELDS: dict[str, dict[str, object]] = {
    "vllm": {"return_tokens_as_token_ids": True},
    "sglang": {"return_cached_tokens_details": True},
    "llamacpp": {"grammar": ASCII_ONLY},
}
_COUNT_ADVICE = {"vllm": "start vLLM with --enable-prompt-tokens-details"}


@dataclass(frozen=True)
class Reading:
    top: Mapping[object, float]
    """The logprobs of the likeliest tokens. Empty if the server gave none."""
    prompt_tokens: int | None
    cached_tokens: int | None
    retried: bool


def new_salt() -> str:
    return f"kvcanary-{secrets.token_hex(16)}"


class FirstToken:
    def __init__(self, http: Http, model: str | None, route: str | None) -> None:
        """Without a `route`, text goes to the chat route unless the first request shows that there is none."""
        self._http, self._route = http, route
        try:
            card = model_card(http, model)
        except ServerError as error:
            if error.status not in (404, 405):
                raise
            if model is None:
                raise ServerError(f"{error}; name the model with --model", error.status) from None
            card = {"id": model}
        self._model, self._owner = card["id"], str(card.get("owned_by"))
        self.url, self.model = http.url, http.quote(self._model)
        self.count_advice = _COUNT_ADVICE.get(self._owner, "its prefix cache may be off")
        # llama.cpp has no salt: it recomputes a prompt in the slot that held it, and so erases any damage.
        self.may_overwrite = self._owner not in ("vllm", "sglang")

    def route_for(self, prompt: Prompt) -> str:
        return (self._route or CHAT) if isinstance(prompt, str) else COMPLETIONS

    def require_sendable(self, ids: Ids) -> None:
        if self._route == CHAT:
            raise ValueError("the chat route takes text, got token ids")
        if self._owner in ("vllm", "llamacpp"):
            return  # they refuse a bad id themselves
        try:
            require_in_vocabulary(self._http, self._model, max(ids))
        except ServerError as error:
            raise ValueError(
                f"a wrong token id can stop SGLang, and these cannot be checked ({error}); send text"
            ) from None

    def read(
        self, prompt: Prompt, question: Prompt, salt: str | None = None, *, cold: bool = False
    ) -> Reading:
        """`cold` says that the salt is new, for a server that knows no salt. Raises NonFinite for a NaN."""
        fields: dict[str, object] = {"cache_salt": salt} if salt else {}
        if self.may_overwrite and cold:
            fields["cache_prompt"] = False
        if not isinstance(prompt, str) or self._route:
            return self._ask(self.route_for(prompt), prompt, question, fields)
        try:
            result, self._route = self._ask(CHAT, prompt, question, fields), CHAT
        except ServerError as error:
            if isinstance(error, NonFinite) or error.status not in _NO_CHAT:
                raise
            try:
                result, self._route = self._ask(COMPLETIONS, prompt, question, fields), COMPLETIONS
            except ServerError as second:
                raise type(second)(f"{error}; {second}", second.status) from None
        return result

    def _ask(self, route: str, prompt: Prompt, question: Prompt, fields: Mapping[str, object]) -> Reading:
        request = {"model": self._model, "max_tokens": 1, "temperature": 0.0, **NEUTRAL_SAMPLING, **fields}
        request |= _OWN_FIELDS.get(self._owner, _OWN_FIELDS["sglang"])
        if route == CHAT:
            messages = [{"role": "system", "content": prompt}, {"role": "user", "content": question}]
            request |= {"messages": messages, "logprobs": True, "top_logprobs": _TOP}
        else:
            joined = f"{prompt}\n\n{question}" if isinstance(prompt, str) else (*prompt, *question)
            request |= {"prompt": joined, "logprobs": _TOP}
        reply = self._http.post(_PATHS[route], request)
        with reading(self._http, _PATHS[route], "OpenAI"):
            entries = _entries(reply.body["choices"][0].get("logprobs") or {})
            sent = optional_count((reply.body.get("usage") or {}).get("prompt_tokens"))
            cached = _cached_tokens(reply.body)
        # Minus infinity is the logprob of a masked token. A NaN in the cache leaves no finite one at all.
        finite = sorted((entry for entry in entries if math.isfinite(entry[1])), key=lambda entry: -entry[1])
        if entries and not finite:
            raise NonFinite("no logprob of the first token is finite")
        # Pieces of different characters can have the same text. The likeliest is written last, and stays.
        return Reading(dict(reversed(finite[:_TOP])), sent, cached, reply.retried)


def _entries(logprobs: Any) -> list[tuple[object, float]]:
    """(token, logprob) from the chat route's form, which llama.cpp uses on both routes, or the older one."""
    if logprobs.get("content"):
        top = logprobs["content"][0].get("top_logprobs") or ()
        return [
            ((each["token"], each.get("id"), str(each.get("bytes"))), logprob(each["logprob"]))
            for each in top
        ]
    by_token = (logprobs.get("top_logprobs") or [None])[0] or {}
    return [(token, logprob(value)) for token, value in by_token.items()]


def _cached_tokens(body: Any) -> int | None:
    # SGLang gives the first on request, and the second only if it was started with a flag.
    if tiers := (body.get("sglext") or {}).get("cached_tokens_details"):
        return sum(optional_count(tiers.get(tier)) or 0 for tier in ("device", "host", "storage"))
    details = (body.get("usage") or {}).get("prompt_tokens_details") or {}
    return optional_count(details.get("cached_tokens", (body.get("timings") or {}).get("cache_n")))
