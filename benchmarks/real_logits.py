"""A sample of a trained model's logits, kept in the peers' folder."""

import functools

import torch
from torch import Tensor

from benchmarks.peer import FOLDER

MODEL, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 24
_FILE = FOLDER / "real_logits.pt"
# Prose, code and arithmetic, so that some rows are nearly certain and some are flat.
_TEXTS = (
    "The ferry left an hour late, and by the time we reached the island the only shop had closed for the night.",
    "def median(values):\n    ordered = sorted(values)\n    return ordered[len(ordered) // 2]\n",
    "A box holds 12 eggs. Three boxes hold 36 eggs, so after 5 of them break there are 31 left to sell.",
)


@torch.inference_mode()
def prepare() -> None:
    """Downloads the model, unless the sample is there."""
    if _FILE.exists():
        return
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    texts = [tokenizer(text, return_tensors="pt").input_ids for text in _TEXTS]
    logits = torch.cat([model(tokens).logits[0, :-1] for tokens in texts])
    following = torch.cat([tokens[0, 1:] for tokens in texts])
    chosen = torch.linspace(1, len(logits) - 1, ROWS).long()
    FOLDER.mkdir(exist_ok=True)
    torch.save((logits[chosen].bfloat16(), following[chosen]), _FILE)


@functools.cache
def _sample() -> tuple[Tensor, Tensor]:
    prepare()
    return torch.load(_FILE)


def batch(rows: int, device: str, width: int | None = None) -> tuple[Tensor, Tensor]:
    """The sample, repeated to bf16 [rows, width], and the token that followed each row in its text.

    A larger vocabulary adds rare tokens, so a `width` beyond the model's repeats the last third of its columns.
    """
    logits, following = (each.to(device) for each in _sample())
    if width is not None:
        rare = logits[:, logits.shape[1] * 2 // 3 :]
        logits = torch.cat([logits, rare.repeat(1, width // rare.shape[1])], 1)[:, :width]
    order = torch.arange(rows, device=device) % len(logits)
    return logits[order], following[order, None]
