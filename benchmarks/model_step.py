"""A stand-in for a model's step: its matrix products, a read of the KV that it attends to, and its LM head."""

import functools
from dataclasses import dataclass

import torch

BANDWIDTH = 3.0e12
FLOPS = 800e12


@dataclass(frozen=True)
class Model:
    """One rank's share. A step reads `weight_bytes` of bf16 weights: the MLP is as wide as that takes."""

    name: str
    layers: int
    sources_per_layer: int
    row_bytes: int
    weight_bytes: float
    hidden: int
    attention_width: int
    vocabulary: int

    @property
    def token_bytes(self) -> int:
        return self.layers * self.sources_per_layer * self.row_bytes

    def layer_shapes(self) -> list[tuple[int, int]]:
        """Outputs and inputs of the QKV, attention output, gate and up, and down products."""
        qkv = self.attention_width + self.sources_per_layer * self.row_bytes // 2
        rows = (self.weight_bytes / 2 / self.hidden - self.vocabulary) / self.layers
        mlp = round((rows - qkv - self.attention_width) / 3 / 128) * 128
        hidden = self.hidden
        return [(qkv, hidden), (hidden, self.attention_width), (2 * mlp, hidden), (hidden, mlp)]

    def least_decode_us(self, distinct_tokens: int) -> float:
        return (self.weight_bytes + distinct_tokens * self.token_bytes) / BANDWIDTH * 1e6

    def least_prefill_us(self, tokens: int) -> float:
        return tokens * self.weight_bytes / FLOPS * 1e6


@functools.lru_cache(maxsize=1)
def _weights(model: Model) -> tuple[list[list[torch.Tensor]], torch.Tensor]:
    def random(shape: tuple[int, int]) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=0.02)

    layers = [[random(shape) for shape in model.layer_shapes()] for _ in range(model.layers)]
    return layers, random((model.vocabulary, model.hidden))


def free_weights() -> None:
    _weights.cache_clear()
    torch.cuda.empty_cache()


class ModelStep:
    """`cache` is [layers, ...]. Attention reads the bytes of `attended` tokens from the start of each layer."""

    def __init__(self, model: Model, cache: torch.Tensor, tokens: int, requests: int, attended: int) -> None:
        self._layers, self._head = _weights(model)
        words = attended * model.token_bytes // model.layers // 2048 * 512
        self._cache, self._requests = cache.flatten(1).view(torch.float32)[:, :words], requests
        widths = {model.hidden} | {inputs for _, inputs in model.layer_shapes()}
        self._inputs = {w: torch.randn(tokens, w, dtype=torch.bfloat16, device="cuda") for w in widths}

    def _product(self, weight: torch.Tensor, rows: int | None = None) -> torch.Tensor:
        return self._inputs[weight.shape[1]][:rows] @ weight.T

    def forward(self) -> None:
        for (qkv, *rest), kv in zip(self._layers, self._cache, strict=True):
            self._product(qkv)
            kv.view(-1, 512).amax(dim=1)
            for weight in rest:
                self._product(weight)

    def head(self) -> None:
        self._product(self._head, self._requests)
