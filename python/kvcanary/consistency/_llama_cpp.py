"""llama.cpp's server. It has no prompt logprobs, and no flush that reaches its cache in host memory."""

import itertools
from collections.abc import Sequence
from typing import Any

from ._http import Reply
from ._server import Generation, Ids, Server, count, logprob, optional_count, token_ids

# The server omits the logprob of a token that ends inside a UTF-8 character, and answers HTTP 500 when the
# output is not UTF-8. Logprobs are taken before the samplers, so the grammar does not change them.
ASCII_ONLY = r"root ::= [ -~\n]*"
_FORCING_BIAS = 1000.0


class LlamaCpp(Server):
    dialect = "llama.cpp"
    _replays_by_token = True
    _needs_flush = False
    _no_hit_advice = "start llama.cpp with its prompt cache on (no --no-cache-prompt or --cache-ram 0)"

    def _inspect(self, card: dict[str, Any], page_size: int | None) -> None:
        # The rule stays loose: a hit depends on which slot is free.
        self.page_size = page_size or 1

    def _tokenize_request(self, text: str, special_tokens: bool) -> dict[str, Any]:
        return {"model": self._model_id, "content": text, "add_special": special_tokens}

    def _flush(self) -> None:
        """Requests that must not use the cache say so themselves, with `cache_prompt`."""

    def _seed(self, ids: Ids) -> None:
        self._post(ids, n_predict=0, cache_prompt=False, grammar=ASCII_ONLY)

    def _generate(self, ids: Ids, new_tokens: int, temperature: float, *, cold: bool) -> Generation:
        fields = {"n_predict": new_tokens, "temperature": temperature, "samplers": ["temperature"]}
        return self._read(self._post(ids, **fields, cache_prompt=not cold, grammar=ASCII_ONLY))

    def _replay(self, ids: Ids, positions: Sequence[int]) -> dict[int, float]:
        found = {}
        for position in positions:
            force = {"logit_bias": [[ids[position], _FORCING_BIAS]], "temperature": 0.0}
            forced = self._read(self._post(ids[:position], **force, n_predict=1, cache_prompt=False))
            if forced.output_ids == (ids[position],) and forced.logprobs and not forced.cached_tokens:
                found[position] = forced.logprobs[0]
        return found

    def _post(self, ids: Ids, **fields: object) -> Reply:
        request = {"model": self._model_id, "prompt": ids, "ignore_eos": True, "return_tokens": True}
        return self._http.post(
            "/completion", {**request, "n_probs": 1, "post_sampling_probs": False, **fields}
        )

    def _read(self, reply: Reply) -> Generation:
        with self._reading("/completion"):
            output = token_ids(reply.body["tokens"])
            entries = reply.body.get("completion_probabilities") or ()
            aligned = tuple(count(entry["id"]) for entry in entries) == output
            # A token from a step with a draft has a logprob of 0 that was never computed, and no top list.
            scored = list(itertools.takewhile(lambda entry: entry.get("top_logprobs") != [], entries))
            logprobs = tuple(logprob(entry["logprob"]) for entry in scored) if aligned else ()
            cached = optional_count((reply.body.get("timings") or {}).get("cache_n"))
            return Generation(
                output, logprobs, cached, reply.retried, drafted=0 < len(logprobs) < len(output)
            )
