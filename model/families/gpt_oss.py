"""OpenAI's gpt-oss. Its blocks are in model/blocks/gpt_oss.py."""

from model.args import LayerShape, MoeArgs, require_count
from model.blocks.gpt_oss import Gate, GptOss
from model.families.family import Family, Fields, read_rope, windows_by_layer

USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _layer_shape(config: Fields, moe: MoeArgs) -> LayerShape:
    n_heads = config["num_attention_heads"]
    head_dim = config["head_dim"] or config["hidden_size"] // n_heads
    hidden_dim = moe.hidden_dim * moe.num_experts_per_tok
    return LayerShape(
        n_heads,
        config["num_key_value_heads"] or n_heads,
        head_dim,
        hidden_dim,
        more_kept=n_heads * head_dim,  # attention's output, before the sinks take their share
        more_uncompiled=3 * hidden_dim,  # the steps of the clamped gate
    )


def read(config: Fields) -> Fields:
    count = require_count("num_local_experts", config.get("num_experts", config["num_local_experts"]))
    per_token = require_count("num_experts_per_tok", config["num_experts_per_tok"], count)
    moe = MoeArgs(count, per_token, config["intermediate_size"])
    has_rope = config.get("rope_scaling") or config.get("rope_parameters") is not None
    return {
        "windows": windows_by_layer(config, config["sliding_window"], slides=lambda layer: layer % 2 == 0),
        "rope": read_rope(config, None if has_rope else USUAL_ROPE),
        "qkv_bias": bool(config["attention_bias"]),
        "out_bias": bool(config["attention_bias"]),
        "moe": moe,
        "layer_shapes": (_layer_shape(config, moe),) * config["num_hidden_layers"],
        "own_blocks": True,
        "sinks": True,
        "fits_float16": False,
        "details": Gate(float(config["swiglu_alpha"]), float(config["swiglu_limit"])),
    }


FAMILY = Family(
    "GptOssForCausalLM",
    defaults={
        "head_dim": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "max_position_embeddings": 131072,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    },
    read=read,
    network=GptOss,
    splits=("cp_degree", "pp_degree"),
    transposes_experts=True,
)
