import hashlib

Part = str | bytes | int | tuple["Part", ...] | None


def _encode(field: str, value: object) -> bytes:
    """A type tag, a length and the content, so that no two values share an encoding."""
    if value is None:
        tag, content = b"n", b""
    elif isinstance(value, str):
        tag, content = b"s", value.encode("utf-8", "surrogatepass")
    elif isinstance(value, bytes):
        tag, content = b"b", value
    elif isinstance(value, int):
        tag, content = b"i", b"%x" % value
    elif isinstance(value, tuple | list):
        tag, content = b"t", b"".join(_encode(field, item) for item in value)
    else:
        raise TypeError(f"{field}: expected str, bytes, int or a tuple of them, got {type(value).__name__}")
    return tag + len(content).to_bytes(8, "little") + content


def identity(*, adapter: Part = None, salt: Part = None, weights: Part = None) -> int:
    """What, beside its tokens, decides a request's KV: a signed 64-bit value for `Batch.identities`.

    It is the same in every process and release. With no field it is 0, the default identity.
    """
    fields = {"adapter": adapter, "salt": salt, "weights": weights}
    encoded = b"".join(_encode(name, (name, value)) for name, value in fields.items() if value is not None)
    if not encoded:
        return 0
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest(), "little", signed=True)
