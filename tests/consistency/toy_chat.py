"""A make-believe server with OpenAI's routes, whose cache is kept by salt and can be poisoned. A word is a token."""

import random
from dataclasses import dataclass

PAGE = 4
VOCABULARY = 5000
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@dataclass
class ToyChat:
    owner: str = "vllm"
    noise: float = 0.03
    caching: bool = True
    counts: bool = True
    knows_salt: bool = True
    has_chat: bool = True
    hit_error: float = 0.0
    """Nats by which every hit moves the logprobs."""
    intercept: object = None
    """(request, answer) -> a reply, in place of answer(request)."""

    def __post_init__(self):
        self.requests = []
        self._pages = {}  # (salt, tokens up to the page's end) -> nats by which reading it moves the logprobs
        self._rng = random.Random(0)

    def __call__(self, request):
        self.requests.append(request)
        return self.intercept(request, self.answer) if self.intercept else self.answer(request)

    @property
    def asked(self):
        return [request.body for request in self.requests if request.path in (CHAT, COMPLETIONS)]

    def hold(self, prompt, damage=0.0, *, chat=True):
        """Cache a prompt as traffic would, with `damage` in its second page."""
        tokens = ("<system>",) * chat + _tokens(prompt)
        self._pages |= {(None, tokens[:end]): 0.0 for end in range(PAGE, len(tokens) + 1, PAGE)}
        self._pages[None, tokens[: 2 * PAGE]] = damage
        return self

    def answer(self, request):
        body = request.body
        if request.path == "/v1/models":
            return {"data": [{"id": "toy", "owned_by": self.owner}]}
        if request.path == "/detokenize" and self.owner == "sglang":
            return {"text": "x"} if max(body["tokens"]) < VOCABULARY else (400, "out of vocabulary")
        if request.path == COMPLETIONS:
            return self._complete(body, _tokens(body["prompt"]), chat=False)
        if request.path == CHAT and self.has_chat:
            text = " ".join(f"<{message['role']}> {message['content']}" for message in body["messages"])
            return self._complete(body, _tokens(text), chat=True)
        return 404, "Not Found"

    def _complete(self, body, tokens, chat):
        cached, damage = self._use_cache(body, tokens)
        model = random.Random(str(tokens))
        top = {
            f"word{rank}": -5 - rank - model.random() + self._rng.gauss(0, self.noise) + damage * (-1) ** rank
            for rank in range(body["top_logprobs" if chat else "logprobs"])
        }
        if chat or self.owner == "llamacpp":
            logprobs = {"content": [{"top_logprobs": [{"token": t, "logprob": v} for t, v in top.items()]}]}
        else:
            logprobs = {"top_logprobs": [top]}
        reply = {"choices": [{"logprobs": logprobs}], "usage": {"prompt_tokens": len(tokens)}}
        if self.owner == "llamacpp":
            reply["timings"] = {"cache_n": cached}
        elif self.owner == "sglang" and body.get("return_cached_tokens_details") and cached:
            reply["sglext"] = {"cached_tokens_details": {"device": cached - PAGE, "host": PAGE}}
        elif self.owner != "sglang" and self.counts:
            reply["usage"]["prompt_tokens_details"] = {"cached_tokens": cached}
        return reply

    def _use_cache(self, body, tokens):
        salt = body.get("cache_salt") if self.knows_salt and self.owner != "llamacpp" else None
        keys = [(salt, tokens[:end]) for end in range(PAGE, len(tokens), PAGE)] if self.caching else []
        if self.owner == "llamacpp" and body.get("cache_prompt") is False:
            self._pages |= dict.fromkeys(keys, 0.0)
            return 0, 0.0
        hits = [self._pages[key] for key in keys if key in self._pages]
        self._pages = dict.fromkeys(keys, 0.0) | self._pages
        return PAGE * len(hits), sum(hits) + self.hit_error * bool(hits)


def _tokens(prompt):
    return tuple(prompt.split() if isinstance(prompt, str) else prompt)
