"""Tiny models with random weights, large enough that each token depends on the cache."""

import torch
import transformers

VOCABULARY = 512

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
_KINDS = {
    "llama": ("llama", {}),
    "windows": (
        "qwen3",
        {
            "head_dim": 32,
            "use_sliding_window": True,
            "sliding_window": 40,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
}


class Models:
    def __init__(self, folder):
        self._folder = folder

    def __getitem__(self, kind):
        if not (folder := self._folder / kind).exists():
            model_type, options = _KINDS[kind]
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(model_type, **_COMMON | options)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        return str(folder)
