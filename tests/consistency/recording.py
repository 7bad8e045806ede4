"""A small check whose HTTP exchanges with real servers are kept in recorded/.

After a change to what is sent, record them again with `ci/engines tests/engines/record_replies.py`.
"""

import json
from collections import defaultdict, deque
from pathlib import Path

from kvcanary.consistency import Options, Sample, Scenario, connect, run

FOLDER = Path(__file__).parent / "recorded"
TEXTS = (
    "The miller kept three cats, and the oldest of them, Pepper, slept on the flour sacks. One day",
    "Trains to the coast leave at nine and at four. If you miss the second one, you can always",
)


def small_check(url):
    with connect(url, flush=True) as server:
        suffix = server.tokenize(" And then", special_tokens=False)
        samples = [Sample(server.tokenize(text), 16, [suffix]) for text in TEXTS]
        scenarios = [Scenario(kind, samples) for kind in ("cold", "prefill-hit", "decode-hit", "aba")]
        return run(server, scenarios, Options(max_new_tokens=6))


def play(name):
    """Answers each request with the next reply that the real server gave to that very request."""
    replies = defaultdict(deque)
    for line in (FOLDER / f"{name}.jsonl").read_text().splitlines():
        exchange = json.loads(line)
        key = exchange["path"], json.dumps(exchange["request"], sort_keys=True)
        replies[key].append((exchange["status"], exchange["reply"]))

    def answer(request):
        waiting = replies[request.path, json.dumps(request.body, sort_keys=True)]
        return waiting.popleft() if waiting else (400, "this request was not recorded")

    return answer
