"""Logs written by hand."""

import json

START = 1_800_000_000.0
SERVER = {
    "run": "r1",
    "host": "node1",
    "engine": "vLLM",
    "engine_version": "0.35",
    "model": "m",
    "mode": "heal",
}
BIT = {"source": "layers.3.k", "slot": 37, "byte": 9, "bit": 6, "now": 1}


def event(name, at=0, **fields):
    return {"format_version": 2, "time": START + at, "event": name, **SERVER, **fields}


def damage(at=0, **fields):
    place = {"rank": 0, "gpu": "GPU-1", "step": 5, "request_id": "a", "position": 5, "page": 2, "slots": [37]}
    found = {"reasons": ["bytes"], "layers": [3], "sources": ["layers.3.k"], "last_good_step": 4}
    evidence = {"group_layers": 8, "origin": "computed", "content": "other"}
    return event("damage", at, **place | found | evidence | fields)


def flip(at=0, **fields):
    return damage(at, **{"content": "one_bit", "bit": BIT} | fields)


def text_of(lines, **options):
    return "".join(json.dumps(line, **options) + "\n" for line in lines)


def write(path, *lines):
    path.write_text(text_of(lines))
    return path
