"""Opens a connection and finds out which kind of server answers."""

from typing import Any

from ._errors import FlushNotAgreed, ServerError, require_count
from ._http import Http
from ._llama_cpp import LlamaCpp
from ._server import Server
from ._sglang import SGLang
from ._vllm import VLLM

# By the `owned_by` of their entries in /v1/models.
_BY_OWNER: dict[str, type[Server]] = {"sglang": SGLang, "vllm": VLLM, "llamacpp": LlamaCpp}
_BY_DIALECT = {kind.dialect: kind for kind in _BY_OWNER.values()}


def connect(
    url: str,
    *,
    flush: bool,
    dialect: str | None = None,
    model: str | None = None,
    page_size: int | None = None,
    api_key: str | None = None,
    timeout: float = 120.0,
    retries: int = 2,
) -> Server:
    """Connect to an SGLang, vLLM or llama.cpp server.

    A check empties the server's cache many times, and `flush=True` agrees to that; only llama.cpp can be
    checked without. `dialect` ("sglang", "vllm" or "llama.cpp"), `model` and `page_size` are detected by
    default. `api_key` defaults to the variable KVCANARY_API_KEY. `timeout` is in seconds, for each attempt
    at a request.
    """
    if dialect is not None and dialect not in _BY_DIALECT:
        raise ValueError(f"dialect: expected one of {', '.join(_BY_DIALECT)}, got {dialect!r}")
    if page_size is not None:
        require_count("page_size", page_size)
    http = Http(url, api_key, timeout, retries)
    try:
        card = model_card(http, model)
        kind = _BY_DIALECT[dialect] if dialect else _BY_OWNER.get(str(card.get("owned_by")))
        if kind is None:
            owner = http.quote(card.get("owned_by"))
            raise ServerError(
                f"{http.url}: cannot tell the kind of server from its model's owner ({owner}); "
                f"name the dialect: {', '.join(_BY_DIALECT)}"
            )
        if kind._needs_flush and flush is not True:
            raise FlushNotAgreed(
                f"flush: expected True, as a check empties the server's cache, got {flush!r}"
            )
        server = kind(http, card["id"])
        server._inspect(card, page_size)
    except BaseException:
        http.close()
        raise
    return server


def model_card(http: Http, model: str | None) -> dict[str, Any]:
    listing = http.get("/v1/models")
    entries = listing.get("data") if isinstance(listing, dict) else None
    if not isinstance(entries, list):
        entries = []
    cards = [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("id"), str)]
    if not cards:
        raise ServerError(f"{http.url}/v1/models lists no model")
    for card in cards:
        if model in (None, card["id"]):
            return card
    raise ValueError(f"model: expected one of {http.quote([card['id'] for card in cards])}, got {model!r}")
