"""Qwen3.5 with experts in every layer. `hidden_dim` is the width of the expert that all tokens share."""

from dataclasses import replace

from model.args import MoeArgs, refuse_fields, require_count
from model.families import qwen3_5_text
from model.families.family import Fields

DEFAULTS = qwen3_5_text.DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def read(config: Fields) -> Fields:
    refuse_fields(config, {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1})
    moe = MoeArgs(
        num_experts=require_count("num_experts", config["num_experts"]),
        num_experts_per_tok=config["num_experts_per_tok"],
        hidden_dim=require_count("moe_intermediate_size", config["moe_intermediate_size"]),
    )
    shared_dim = require_count("shared_expert_intermediate_size", config["shared_expert_intermediate_size"])
    fields = qwen3_5_text.read_with(config, shared_dim + moe.num_experts_per_tok * moe.hidden_dim)
    return fields | {"hidden_dim": shared_dim, "moe": moe}


FAMILY = replace(qwen3_5_text.FAMILY, architecture="Qwen3_5MoeForCausalLM", defaults=DEFAULTS, read=read)
