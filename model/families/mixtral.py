"""Mixtral: Mistral, with experts in every layer."""

from model.args import ModelArgs, MoeArgs
from model.families.family import NAME_PARTS, Family, Fields, first_window, one_window_for_all

DEFAULTS = {"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2}
MIXTRAL_NAME_PARTS = NAME_PARTS | {"feed_forward": "block_sparse_moe", "w1": "w1", "w2": "w2", "w3": "w3"}
OTHER_SPELLINGS = {"block_sparse_moe.gate": "mlp.gate"}  # the router, when saved with fused experts


def read(config: Fields) -> Fields:
    num_experts = config.get("num_experts") or config["num_local_experts"]
    return {
        "windows": one_window_for_all(config, config.get("sliding_window")),
        "moe": MoeArgs(num_experts, config["num_experts_per_tok"], config["intermediate_size"]),
    }


def write(args: ModelArgs) -> Fields:
    config: Fields = {"sliding_window": first_window(args)}
    if args.moe:
        config["num_local_experts"] = args.moe.num_experts
        config["num_experts_per_tok"] = args.moe.num_experts_per_tok
    return config


FAMILY = Family("MixtralForCausalLM", DEFAULTS, read, write, MIXTRAL_NAME_PARTS, OTHER_SPELLINGS)
