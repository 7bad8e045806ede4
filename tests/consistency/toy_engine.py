"""A make-believe engine with a prefix cache that speaks all three dialects, and can be made faulty."""

import random
import threading
import zlib
from dataclasses import dataclass, field

VOCABULARY = 5000
BOS = 1
GENERATE_PATHS = ("/generate", "/v1/completions", "/completion")


def true_logprob(context, token):
    return -0.1 - hash((*context, token)) % 3000 / 1000


@dataclass
class Generated:
    ids: list
    output: list
    cached: int


@dataclass
class ToyEngine:
    dialect: str = "sglang"
    page_size: int = 4
    noise: float = 0.03
    caching: bool = True
    flushes: bool = True
    last_token_cached: bool = False
    caches_output: bool = True
    bos: bool = False
    scales_by_temperature: bool = False
    info: dict = field(default_factory=dict)
    error: object = None
    """(cached tokens, index of the output token) -> nats to subtract from its logprob."""
    report_count: object = None
    """Cached tokens -> the count to report."""
    intercept: object = None
    """(request, answer) -> a reply, in place of answer(request)."""

    def __post_init__(self):
        self.requests, self.generated, self.events = [], [], []
        self._cache = set()
        self._lock = threading.Lock()

    def __call__(self, request):
        self.requests.append(request)
        return self.intercept(request, self.answer) if self.intercept else self.answer(request)

    def answer(self, request):
        path, body = request.path.partition("?")[0], request.body
        with self._lock:
            if path == "/v1/models":
                owner = self.dialect.replace(".", "")
                return {"data": [{"id": "toy", "owned_by": owner, "max_model_len": 8192}]}
            if path == "/tokenize":
                words = (body.get("prompt") or body["content"]).split()
                special = self.bos and (body.get("add_special_tokens") or body.get("add_special"))
                tokens = [2 + zlib.crc32(word.encode()) % (VOCABULARY - 2) for word in words]
                return {"tokens": [BOS] * bool(special) + tokens}
            routes = {
                ("sglang", "/server_info"): lambda _: {"page_size": self.page_size, **self.info},
                ("sglang", "/detokenize"): self._detokenize,
                ("sglang", "/flush_cache"): lambda _: self._flush("Cache flushed."),
                ("sglang", "/generate"): self._sglang,
                ("vllm", "/server_info"): lambda _: {"vllm_config": self.info},
                ("vllm", "/reset_prefix_cache"): lambda _: self._flush({"success": True}),
                ("vllm", "/v1/completions"): self._vllm,
                ("llama.cpp", "/completion"): self._llama_cpp,
            }
            return routes.get((self.dialect, path), lambda _: (404, {"detail": "Not Found"}))(body)

    def _detokenize(self, body):
        return {"text": "x"} if max(body["tokens"]) < VOCABULARY else (400, {"message": "out of vocabulary"})

    def _flush(self, reply):
        self.events.append("flush")
        if self.flushes:
            self._cache.clear()
        return reply

    def _store(self, ids):
        if self.caching:
            self._cache.update(tuple(ids[:n]) for n in range(self.page_size, len(ids) + 1, self.page_size))

    def _generate(self, ids, new_tokens, use_cache=True, temperature=1):
        ends = range(self.page_size, len(ids), self.page_size) if use_cache else ()
        cached = max((n for n in ends if tuple(ids[:n]) in self._cache), default=0)
        # Seeded by the request, so that the order in which threads arrive changes nothing.
        rng = random.Random(hash((*ids, sum(earlier.ids == ids for earlier in self.generated))))
        output, logprobs = [], []
        for index in range(new_tokens):
            token = rng.randrange(2, VOCABULARY)
            value = true_logprob(ids + output, token) + rng.gauss(0, self.noise)
            value -= self.error(cached, index) if self.error else 0
            logprobs.append(-8.5 if self.scales_by_temperature and temperature > 1 else value)
            output.append(token)
        computed = output if self.last_token_cached else output[:-1]
        self._store(ids + computed if self.caches_output else ids)
        self.events.append("generate" if new_tokens else "seed")
        if new_tokens:
            self.generated.append(Generated(ids, output, cached))
        return output, logprobs, self.report_count(cached) if self.report_count else cached

    def _replay(self, ids):
        self.events.append("replay")
        self._store(ids)
        return [true_logprob(ids[:n], ids[n]) if n else None for n in range(len(ids))]

    def _sglang(self, body):
        ids, sampling = body["input_ids"], body["sampling_params"]
        if isinstance(ids[0], list):
            return [self._sglang({**body, "input_ids": each}) for each in ids]
        if body.get("logprob_start_len") == 0:
            entries = [[value, token, None] for value, token in zip(self._replay(ids), ids, strict=True)]
            return {"output_ids": [], "meta_info": {"input_token_logprobs": entries, "cached_tokens": 0}}
        temperature = sampling.get("temperature", 1)
        output, logprobs, cached = self._generate(ids, sampling["max_new_tokens"], temperature=temperature)
        entries = [[value, token, None] for value, token in zip(logprobs, output, strict=True)]
        return {
            "output_ids": output,
            "meta_info": {"output_token_logprobs": entries, "cached_tokens": cached},
        }

    def _vllm(self, body):
        ids = body["prompt"]
        if body["max_tokens"] == 0 and not body.get("echo"):
            return 400, {"error": {"message": "max_tokens must be at least 1"}}
        if body.get("prompt_logprobs") == 0:
            values = zip(self._replay(ids), ids, strict=True)
            entries = [value and {str(token): {"logprob": value, "rank": 1}} for value, token in values]
            return {"choices": [{"prompt_logprobs": entries}]}
        output, logprobs, cached = self._generate(ids, body["max_tokens"])
        choice = {
            "token_ids": output if body.get("return_token_ids") else None,
            "logprobs": {"token_logprobs": logprobs} if body.get("logprobs") == 0 else None,
        }
        details = {"cached_tokens": cached} if cached else None
        return {"choices": [choice], "usage": {"prompt_tokens_details": details}}

    def _llama_cpp(self, body):
        ids = body["prompt"]
        if "logit_bias" in body:
            assert body["cache_prompt"] is False
            output = [body["logit_bias"][0][0]]
            logprobs, cached = [true_logprob(ids, output[0])], 0
        else:
            output, logprobs, cached = self._generate(ids, body["n_predict"], body["cache_prompt"])
        entries = [{"id": token, "logprob": value} for value, token in zip(logprobs, output, strict=True)]
        return {"tokens": output, "completion_probabilities": entries, "timings": {"cache_n": cached}}
