"""The demo's model and prompts."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

# Long enough to fill pages that the later requests find in the cache.
_SYSTEM = (
    "You are a careful assistant in a public library. Answer each visitor's question in one plain sentence, "
    "give only facts that you are sure of, and do not repeat the question."
)
_QUESTIONS = (
    "What is the capital of France, and which river flows through that city?",
    "Why did coal miners take a canary with them when they went underground?",
    "Which planet in our solar system is the largest, and what is it made of?",
)


@dataclass(frozen=True)
class Subject:
    model: Any
    questions: tuple[str, ...]
    prompts: list[list[int]]
    decode: Callable[[list[int]], str]


def _tiny(device: torch.device) -> Subject:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
    )
    build: Any = transformers.AutoModelForCausalLM.from_config
    pick = random.Random(0).choices
    shared = pick(range(256), k=48)
    return Subject(
        model=build(config).to(device),
        questions=("(random tokens)",) * len(_QUESTIONS),
        prompts=[shared + pick(range(256), k=20) for _ in _QUESTIONS],
        decode=lambda tokens: " ".join(map(str, tokens)),
    )


def _encode(tokenizer: Any, question: str) -> list[int]:
    text = f"{_SYSTEM}\n\n{question}"
    if tokenizer.chat_template is None:
        return list(tokenizer(f"{text}\nAnswer:")["input_ids"])
    # One user turn, since some templates refuse a system turn.
    chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    return list(chat["input_ids"])


def _pretrained(kind: Any, name: str, **options: Any) -> Any:
    """What was downloaded before needs no network."""
    try:
        return kind.from_pretrained(name, local_files_only=True, trust_remote_code=False, **options)
    except (OSError, ValueError):
        return kind.from_pretrained(name, trust_remote_code=False, **options)


def load(name: str, device: torch.device) -> Subject:
    if name == "tiny":
        return _tiny(device)
    # Many CPUs are slow in 16-bit floats.
    dtype = "auto" if device.type == "cuda" else torch.float32
    model = _pretrained(transformers.AutoModelForCausalLM, name, dtype=dtype)
    tokenizer = _pretrained(transformers.AutoTokenizer, name)
    prompts = [_encode(tokenizer, question) for question in _QUESTIONS]
    if min(map(len, prompts)) < len(_SYSTEM.split()):
        raise ValueError("its tokenizer is missing or makes too few tokens of a prompt")
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]

    def decode(tokens: list[int]) -> str:
        end = next((index for index, token in enumerate(tokens) if token in ends), len(tokens))
        return str(tokenizer.decode(tokens[:end], skip_special_tokens=True)).strip()

    return Subject(model.to(device), _QUESTIONS, prompts, decode)
