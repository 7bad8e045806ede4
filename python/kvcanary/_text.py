def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal or forge a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
