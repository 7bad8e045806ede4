"""SGLang's native API."""

from collections.abc import Sequence
from typing import Any

from ._errors import ServerError
from ._http import Http, Reply
from ._rules import RadixRule
from ._server import (
    NEUTRAL_SAMPLING,
    Generation,
    Ids,
    Server,
    count,
    logprob,
    optional_count,
    scaled_logprobs,
    token_ids,
)

_FLUSH_WAIT = 10.0


class SGLang(Server):
    dialect = "sglang"
    _no_hit_advice = "start SGLang without --disable-radix-cache"

    def _inspect(self, card: dict[str, Any], page_size: int | None) -> None:
        # /generate has no model field, and answers from the base model unless it is told the adapter.
        self._adapter = {"lora_path": self._model_id} if card.get("parent") else {}
        info = self._http.get("/server_info")
        with self._reading("/server_info"):
            self.page_size = page_size or optional_count(info.get("page_size")) or 1
            self._capacity = optional_count(info.get("max_total_num_tokens"))
            self._has_tokenizer = not info.get("skip_tokenizer_init")
            # Each of these changes what is cached, or where a request lands. So does a router, which
            # reports no page size.
            plain = "page_size" in info and not (
                (info.get("dp_size") or 1) > 1
                or (info.get("attn_dp_size") or 1) > 1
                or info.get("speculative_algorithm")
                or info.get("uses_mamba_radix_cache")
                or info.get("disaggregation_mode") not in (None, "null")
            )
        if plain:
            self.rule = RadixRule(self.page_size)

    def _tokenize_request(self, text: str, special_tokens: bool) -> dict[str, Any]:
        if not self._has_tokenizer:
            raise ServerError("SGLang cannot tokenize text: start it without --skip-tokenizer-init")
        return {"model": self._model_id, "prompt": text, "add_special_tokens": special_tokens}

    def _flush(self) -> None:
        try:
            wait = min(_FLUSH_WAIT, self._http.timeout / 2)
            self._http.post(f"/flush_cache?timeout={wait:g}", parse=False, admin=True)
        except ServerError as error:
            if error.status == 400:
                raise ServerError(f"{error}. SGLang flushes only while no request is running", 400) from None
            raise

    def _seed(self, ids: Ids) -> None:
        self._post(ids, max_new_tokens=0)

    def _generate(self, ids: Ids, new_tokens: int, temperature: float, *, cold: bool) -> Generation:
        reply = self._post(ids, {"return_logprob": True}, max_new_tokens=new_tokens, temperature=temperature)
        with self._reading("/generate"):
            return _generation(reply.body, reply.retried)

    def _generate_batch(self, inputs: Sequence[Ids], new_tokens: int, temperature: float) -> list[Generation]:
        reply = self._post(
            inputs, {"return_logprob": True}, max_new_tokens=new_tokens, temperature=temperature
        )
        with self._reading("/generate"):
            if not isinstance(reply.body, list) or len(reply.body) != len(inputs):
                raise ValueError(f"expected a list of {len(inputs)} results")
            return [_generation(result, reply.retried) for result in reply.body]

    def _replay(self, ids: Ids, positions: Sequence[int]) -> dict[int, float]:
        reply = self._post(ids, {"return_logprob": True, "logprob_start_len": 0}, max_new_tokens=0)
        with self._reading("/generate"):
            logprobs = _logprobs(reply.body["meta_info"].get("input_token_logprobs"), ids)
        return {position: logprobs[position] for position in positions if position < len(logprobs)}

    def _check_temperature(self, temperature: float, ids: Ids) -> None:
        if temperature in (0, 1):
            return
        # At this temperature a scaled logprob is about -log(vocabulary size) whatever the token, while
        # the true logprobs of such random tokens are far apart.
        probe = self._generate(ids[:8], 4, 100.0, cold=True)
        start = len(ids[:8])
        replay = self._replay(ids[:8] + probe.output_ids, range(start, start + len(probe.logprobs)))
        if any(abs(value - probe.logprobs[position - start]) > 1 for position, value in replay.items()):
            raise scaled_logprobs(temperature, "SGLANG_RETURN_ORIGINAL_LOGPROB=1")

    def _check_token_id(self, token: int) -> None:
        if self._has_tokenizer:
            require_in_vocabulary(self._http, self._model_id, token)

    def _post(
        self, ids: Ids | Sequence[Ids], extra: dict[str, Any] | None = None, **sampling: float
    ) -> Reply:
        request = {"input_ids": ids, "sampling_params": {**NEUTRAL_SAMPLING, **sampling}, **(extra or {})}
        return self._http.post("/generate", request | self._adapter)


def require_in_vocabulary(http: Http, model: str, token: int) -> None:
    """SGLang does not check the ids of a request, and one past the vocabulary takes the whole server down."""
    try:
        http.post("/detokenize", {"model": model, "tokens": [token], "skip_special_tokens": False})
    except ServerError as error:
        if error.status == 400:
            raise ValueError(f"token id {token} is not in the model's vocabulary ({error})") from None
        raise


def _generation(result: Any, retried: bool) -> Generation:
    meta = result["meta_info"]
    output = token_ids(result["output_ids"])
    logprobs = _logprobs(meta.get("output_token_logprobs"), output)
    return Generation(output, logprobs, optional_count(meta.get("cached_tokens")), retried)


def _logprobs(entries: Any, ids: Ids) -> tuple[float, ...]:
    """The values of [logprob, id, text] entries, or none unless they are for exactly these tokens."""
    if tuple(count(entry[1]) for entry in entries or ()) != ids:
        return ()
    return tuple(logprob(entry[0]) for entry in entries or ())
