"""vLLM's OpenAI-compatible API, with its extensions for token ids and prompt logprobs."""

import json
from collections.abc import Sequence
from typing import Any

from ._errors import ServerError
from ._http import Reply
from ._rules import RadixRule
from ._server import (
    NEUTRAL_SAMPLING,
    Generation,
    Ids,
    Server,
    logprob,
    optional_count,
    scaled_logprobs,
    token_ids,
)

_COMPLETIONS = "/v1/completions"
_LONGEST_PROBE = 8192
_USUAL_PAGE_SIZE = 16


class VLLM(Server):
    dialect = "vllm"
    _no_hit_advice = "start vLLM with --enable-prefix-caching and --enable-prompt-tokens-details"

    def _inspect(self, card: dict[str, Any], page_size: int | None) -> None:
        with self._reading("/v1/models"):
            # vLLM does not start unless its cache holds one request of the greatest length.
            self._capacity = optional_count(card.get("max_model_len"))
        token = self.tokenize("page", special_tokens=False)[:1]
        stored, hit = self._first_hit(token)
        self.page_size = page_size or hit or _USUAL_PAGE_SIZE
        self._settings = self._read_settings()
        # Each data-parallel rank has a cache of its own, which requests sent one at a time would not show.
        one_cache = self._settings.get("data_parallel_size", 1) == 1
        # Speculative decoding, for one, leaves out the last page of a hit.
        if hit and stored - hit < self.page_size and one_cache and self._keeps_output(token, hit):
            self.rule = RadixRule(self.page_size)

    def _first_hit(self, token: Ids) -> tuple[int, int]:
        """Send a prefix of doubling length until it hits: (tokens sent before, tokens cached).

        Less than two pages were sent before, so the hit is exactly one page.
        """
        self._flush()
        length = 1
        while length <= _LONGEST_PROBE and length < (self._capacity or _LONGEST_PROBE):
            probe = self._unscored(token * length, 1)
            if probe.retried:
                break  # it may have hit its own first attempt
            if probe.cached_tokens:
                return length // 2, probe.cached_tokens
            length *= 2
        return 0, 0

    def _keeps_output(self, token: Ids, page: int) -> bool:
        """Whether a page that a generated token completes can be hit.

        For sliding-window and recurrent layers, vLLM by default keeps only what a prompt's end needs.
        """
        if self._capacity and 2 * page + 2 > self._capacity:
            return False
        self._flush()
        prompt = token * (2 * page - 1)
        output = self._unscored(prompt, 2).output_ids
        again = self._unscored(prompt + output, 1)
        return not again.retried and (again.cached_tokens or 0) >= 2 * page

    def _unscored(self, ids: Ids, new_tokens: int) -> Generation:
        """Without logprobs, so that a NaN does not fail `connect` but is left for the check to report."""
        return self._read(self._post(ids, max_tokens=new_tokens, temperature=0.0))

    def _read_settings(self) -> dict[str, Any]:
        """The settings of the model and of parallelism. Older versions do not give them."""
        try:
            config = self._http.get("/server_info?config_format=json")["vllm_config"]
            return {**config["model_config"], **config["parallel_config"]}
        except (ServerError, LookupError, TypeError):
            return {}

    def _check_temperature(self, temperature: float, ids: Ids) -> None:
        if temperature not in (0, 1) and str(self._settings.get("logprobs_mode")).startswith("processed"):
            raise scaled_logprobs(temperature, "--logprobs-mode raw_logprobs")

    def _tokenize_request(self, text: str, special_tokens: bool) -> dict[str, Any]:
        return {"model": self._model_id, "prompt": text, "add_special_tokens": special_tokens}

    def _flush(self) -> None:
        for attempt in range(self._http.retries + 1):
            if attempt:
                self._http.pause(attempt - 1)
            try:
                text = self._http.post("/reset_prefix_cache?reset_external=true", parse=False).body
            except ServerError as error:
                if error.status == 404:
                    advice = "vLLM can flush only when started with VLLM_SERVER_DEV_MODE=1"
                    raise ServerError(f"{error}. {advice}", 404) from None
                raise
            with self._reading("/reset_prefix_cache"):
                # Older versions answer with no body. The cold scenario shows whether those did flush.
                if not text.strip() or json.loads(text)["success"] is True:
                    return
        raise ServerError(
            f"{self.url}/reset_prefix_cache failed: vLLM flushes only while no request is running"
        )

    def _seed(self, ids: Ids) -> None:
        self._post(ids, max_tokens=0, echo=True)

    def _generate(self, ids: Ids, new_tokens: int, temperature: float, *, cold: bool) -> Generation:
        return self._read(self._post(ids, max_tokens=new_tokens, temperature=temperature, logprobs=0))

    def _read(self, reply: Reply) -> Generation:
        with self._reading(_COMPLETIONS):
            choice = reply.body["choices"][0]
            if choice.get("token_ids") is None:
                raise ValueError("no token_ids; this version of vLLM may not know return_token_ids")
            logprobs = tuple(map(logprob, (choice.get("logprobs") or {}).get("token_logprobs") or ()))
            details = (reply.body.get("usage") or {}).get("prompt_tokens_details") or {}
            cached = optional_count(details.get("cached_tokens"))
            return Generation(token_ids(choice["token_ids"]), logprobs, cached, reply.retried)

    def _replay(self, ids: Ids, positions: Sequence[int]) -> dict[int, float]:
        reply = self._post(ids, max_tokens=0, echo=True, prompt_logprobs=0)
        with self._reading(_COMPLETIONS):
            entries = reply.body["choices"][0].get("prompt_logprobs") or ()
            if len(entries) != len(ids):
                return {}
            found = {position: (entries[position] or {}).get(str(ids[position])) for position in positions}
            return {position: logprob(entry["logprob"]) for position, entry in found.items() if entry}

    def _post(self, ids: Ids, **fields: float) -> Reply:
        request = {"model": self._model_id, "prompt": ids, "return_token_ids": True}
        return self._http.post(_COMPLETIONS, {**request, **NEUTRAL_SAMPLING, **fields})
