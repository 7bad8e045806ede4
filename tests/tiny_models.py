"""Tiny models with random weights, large enough that each token depends on the cache."""

import functools
import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 512
IMAGE_TOKEN = VOCABULARY - 1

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
_ALTERNATING = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"] * 2}
_LATENT = {
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "first_k_dense_replace": 2,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
}
_YARN = {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 4,
    "moe_layer_freq": 1,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,  # the only widths that SGLang's Triton kernel splits
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
    "rope_scaling": {"type": "yarn", "factor": 1.0, "original_max_position_embeddings": 512},
}
_KINDS = {
    "llama": ("llama", {}),
    "retrained": ("llama", {"initializer_range": 0.2}),
    "capped": ("llama", {"vocab_size": 5000, "head_dim": 128, "final_logit_softcapping": 30.0}),
    "drafter": ("llama", {"num_hidden_layers": 1}),
    "wide drafter": ("llama", {"num_hidden_layers": 1, "head_dim": 64}),
    "deep": ("llama", {"num_hidden_layers": 8}),
    "windows": ("ministral", _ALTERNATING | {"head_dim": 32}),
    "wide": ("llama", {"vocab_size": 8192}),
    "latent": ("deepseek_v2", _LATENT),
    "latent with an indexer": ("deepseek_v32", _LATENT | {"q_lora_rank": 32, "index_n_heads": 2}),
    "window pools": (
        "gemma2",
        _ALTERNATING
        | {
            "head_dim": 32,
            "tie_word_embeddings": True,
            "hidden_act": "gelu_pytorch_tanh",
            "initializer_range": 0.02,
            "final_logit_softcapping": None,
        },
    ),
    "latent with yarn": ("deepseek_v3", _YARN),
    "indexed": ("deepseek_v32", _YARN | {"index_topk": 16, "index_n_heads": 2, "index_head_dim": 128}),
    "shared": (
        "gemma4_text",
        _ALTERNATING
        | {
            "head_dim": 32,
            "global_head_dim": 32,
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 32,
        },
    ),
    "hybrid": (
        "lfm2",
        {
            "layer_types": ["conv", "full_attention"] * 2,
            "block_auto_adjust_ff_dim": False,
            "conv_dim": 128,
            "block_dim": 128,
            "block_ff_dim": 128,
        },
    ),
    "mamba": (
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention"] * 2,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 128,
            "position_embedding_type": "nope",
            "attention_multiplier": 32**-0.5,
            "mamba_expand": 1,
            "mamba_n_heads": 4,
            "mamba_n_groups": 2,
            "mamba_d_head": 32,
            "mamba_d_state": 16,
            "mamba_chunk_size": 32,
        },
    ),
    "delta net": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "full_attention_interval": 2,
            "head_dim": 64,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 64,
            "linear_value_head_dim": 64,
        },
    ),
    "recurrent": (
        "lfm2",
        {
            "layer_types": ["conv"] * 4,
            "block_auto_adjust_ff_dim": False,
            "conv_dim": 128,
            "block_dim": 128,
            "block_ff_dim": 128,
        },
    ),
}


def word(token):
    return f"<{token}>"


def _tokenizer():
    """Token 7 is the text <7>."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word(t): t for t in range(VOCABULARY)}, word(0))
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(">", "merged_with_previous")
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=word(2), pad_token=word(0)
    )


def _save_text_model(folder, model_type, options):
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)


def _rename_as_published(folder):
    weights = load_file(folder / "model.safetensors")
    renamed = {
        name.replace("vision_tower.", "vision_tower.vision_model."): w.clone() for name, w in weights.items()
    }
    save_file(renamed, folder / "model.safetensors")


def _save_vision_model(folder):
    """An image takes 36 placeholders."""
    vision = transformers.CLIPVisionConfig(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=24,
        patch_size=4,
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**_COMMON), image_token_index=IMAGE_TOKEN
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    _rename_as_published(folder)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 24}, crop_size=24),
        _tokenizer(),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        image_token=word(IMAGE_TOKEN),
    ).save_pretrained(folder)


def _save_gemma_vision_model(folder):
    text = transformers.Gemma3TextConfig(
        **_COMMON | {"sliding_window": 256, "head_dim": 32, "initializer_range": 0.02}
    )
    vision = transformers.SiglipVisionConfig(
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        vision_use_head=False,
        image_size=8,
        patch_size=4,
    )
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=IMAGE_TOKEN
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    _rename_as_published(folder)


def _save_eagle(folder, architecture):
    """It has no weights."""
    options = {"num_hidden_layers": 1, "draft_vocab_size": VOCABULARY, "architectures": [architecture]}
    transformers.LlamaConfig(**_COMMON | options).save_pretrained(folder)


def _save_compressed(folder):
    """It has no weights."""
    options = {
        "architectures": ["DeepseekV4ForCausalLM"],
        "num_hidden_layers": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 1024,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["moe"] * 2,
        "moe_intermediate_size": 32,
        "topk_method": "noaux_tc",
        "q_lora_rank": 128,
        "o_lora_rank": 128,
        "o_groups": 2,
        "index_n_heads": 16,
    }
    transformers.DeepseekV4Config(**_COMMON | options).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)


def _save_adapter(folder):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{name}_proj.lora_{half}.weight": torch.randn(shape)
        / 4
        for layer in range(_COMMON["num_hidden_layers"])
        for name, width in [("q", 128), ("v", 64)]
        for half, shape in [("A", (8, 128)), ("B", (width, 8))]
    }
    save_file(weights, folder / "adapter_model.safetensors")


class Models:
    """Folders by kind, each written when it is first asked for."""

    def __init__(self, folder):
        self._folder = folder

    def __getitem__(self, kind):
        if not (folder := self._folder / kind).exists():
            torch.manual_seed(0)
            if kind in _KINDS:
                _save_text_model(folder, *_KINDS[kind])
            else:
                {
                    "vision": _save_vision_model,
                    "gemma vision": _save_gemma_vision_model,
                    "adapter": _save_adapter,
                    "compressed": _save_compressed,
                    "eagle": functools.partial(_save_eagle, architecture="LlamaForCausalLMEagle"),
                    "eagle3": functools.partial(_save_eagle, architecture="LlamaForCausalLMEagle3"),
                }[kind](folder)
        return str(folder)
