"""What, beside its token ids, decides a request's KV. It draws the distinctions that vLLM's block hashes draw."""

from typing import Any

from kvcanary.guard._identity import identity

_CONTENT_IDS = 2**30


def identity_of(request: Any) -> int:
    lora = request.lora_request
    if lora is None and not request.cache_salt:
        return 0
    return identity(adapter=lora and (lora.lora_name, lora.lora_path), salt=request.cache_salt or None)


def content_of(request: Any) -> list[int] | None:
    """Its tokens, with an id under -1 for each placeholder of an image or the like. None if it has none."""
    if not request.mm_features:
        return None
    tokens = list(request.all_token_ids)
    for feature in request.mm_features:
        key, place = identity(salt=feature.identifier), feature.mm_position
        tokens[place.offset : place.offset + place.length] = [
            -2 - (key + nth) % _CONTENT_IDS for nth in range(place.length)
        ]
    return tokens
