"""Tiny random models of every family, made and run by transformers. Each switches on its oddities."""

import functools
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.test_utils import MODEL_PATH
from tests.tiny_tokenizer import write_tokenizer

SHAPE = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 2,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 11}
SHORT = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = SHORT | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# A variant's "wrapper" is the config of the model around it, less `text_config`.
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
MISTRAL3 = {
    "model_type": "mistral3",
    "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 8, "patch_size": 2},
}
QWEN3_5 = {
    "model_type": "qwen3_5",
    "vision_config": TOWER
    | {"depth": 1, "out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4},
}
# A linear head's output can be near zero, where its norm magnifies rounding unless `eps` is large.
LINEAR = {"rms_norm_eps": 1e-3, "linear_key_head_dim": 8, "linear_value_head_dim": 12}
GEMMA3 = {
    "model_type": "gemma3",
    "vision_config": TOWER | {"image_size": 8, "patch_size": 2},
    "mm_tokens_per_image": 4,
}
GEMMA4 = {"model_type": "gemma4", "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8}}
GEMMA4_TEXT = {"model_type": "gemma4_text", "sliding_window": 11, "global_head_dim": 24, "pad_token_id": 0}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    "smollm2": {"model_type": "llama", "tie_word_embeddings": True},
    "mistral": {"sliding_window": 13, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "mistral_small": {"model_type": "mistral", "sliding_window": None, "wrapper": MISTRAL3},
    "ministral": {
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"] + ["sliding_attention"],
    },
    "ministral3": {
        "tie_word_embeddings": True,
        "rope_parameters": SHORT
        | {"rope_type": "yarn", "original_max_position_embeddings": 12, "llama_4_scaling_beta": 0.3},
        "max_position_embeddings": 48,
        "wrapper": MISTRAL3,
    },
    "phi3": {
        "hidden_size": 64,  # transformers counts the factors by hidden_size / heads
        "sliding_window": 13,
        "original_max_position_embeddings": 256,
        "max_position_embeddings": 1024,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
            "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 6.0],
        },
    },
    "mixtral": {"num_local_experts": 4},
    "qwen2": WINDOW | {"max_window_layers": 1, "rope_parameters": SHORT | {"rope_type": "yarn"}},
    "qwen3": {"tie_word_embeddings": True, "attention_bias": True},
    "qwen3_moe": WINDOW
    | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [1]},
    "qwen3_5_text": LINEAR
    | {
        "wrapper": QWEN3_5,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "full_attention_interval": 2,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": SHORT
        | {"rope_type": "yarn", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
    },
    "qwen3_5_moe_text": LINEAR
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 3}
    | {"full_attention_interval": 3, "num_experts": 6, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 40},
    "smollm3": WINDOW | {"no_rope_layer_interval": 2},
    "gemma3": {
        "model_type": "gemma3_text",
        "sliding_window": 11,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 24,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "wrapper": GEMMA3,
    },
    "gemma4": GEMMA4_TEXT
    | {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", "full_attention"]
        + ["sliding_attention"] * 2
        + ["full_attention"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 320,
        "final_logit_softcapping": 2.0,
        "wrapper": GEMMA4,
    },
    "gemma4_moe": GEMMA4_TEXT
    | {
        "num_hidden_layers": 2,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
    "gpt_oss": {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "sliding_window": 11,
        "swiglu_limit": 1.0,
        "rope_parameters": SHORT | {"rope_type": "yarn", "truncate": False},
    },
}
TOKENS = torch.randint(3, 320, (80,), generator=torch.Generator().manual_seed(0))


def write_model(folder, family, save=None, **config):
    torch.manual_seed(0)
    config = {"model_type": family} | SHAPE | FAMILIES[family] | config
    wrapper = config.pop("wrapper", None)
    if wrapper:
        tied = AutoConfig.for_model(**config).tie_word_embeddings
        outer = AutoConfig.for_model(**{"tie_word_embeddings": tied} | wrapper, text_config=config)
        model = AutoModelForImageTextToText.from_config(outer)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    with torch.no_grad():
        for name, param in model.named_parameters():
            # A norm that stores its gain less one starts at zero.
            param.normal_(mean=float("norm" in name and bool(param.any())), std=0.15)
            if name.endswith("A_log"):  # from a head that remembers a whole sample to one that soon forgets
                param += torch.linspace(-5, 1, len(param))
            if ".router." in name and name.endswith("scale"):
                param += 1
            if config["model_type"].startswith("gemma4") and "k_norm" in name:
                param /= 4  # nothing else scales its scores, and sharp ones make training chaotic
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    model.save_pretrained(folder, **save or {})
    return write_tokenizer(folder)


@functools.cache
def family_folder(family):
    return write_model(Path(MODEL_PATH).parent / family, family)


def their_model(folder):
    is_wrapped = "text_config" in json.loads((Path(folder) / "config.json").read_text())
    auto = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def their_logits(model, tokens=TOKENS):
    return model.eval()(input_ids=tokens[None]).logits[0]
