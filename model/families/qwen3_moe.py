"""Qwen3 with experts. Some layers may stay dense, and a window is for all layers or none."""

from model.args import ModelArgs, MoeArgs
from model.families.family import Family, Fields, first_window, one_window_for_all

DEFAULTS = {"num_key_value_heads": 4, "sliding_window": 4096, "num_experts_per_tok": 8}


def read(config: Fields) -> Fields:
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    return {
        "windows": one_window_for_all(config, window),
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
        "qk_norm": True,
        "moe": MoeArgs(
            num_experts=config.get("num_experts") or config["num_local_experts"],
            num_experts_per_tok=config["num_experts_per_tok"],
            hidden_dim=config["moe_intermediate_size"],
            renormalise=bool(config.get("norm_topk_prob")),
            dense_layers=_dense_layers(config),
        ),
    }


def _dense_layers(config: Fields) -> tuple[int, ...]:
    listed = config.get("mlp_only_layers") or []
    step = config.get("decoder_sparse_step", 1)
    layers = range(config["num_hidden_layers"])
    return tuple(layer for layer in layers if layer in listed or (layer + 1) % step != 0)


def write(args: ModelArgs) -> Fields:
    config: Fields = {
        "attention_bias": args.out_bias,
        "sliding_window": first_window(args),
        "use_sliding_window": any(args.windows),
    }
    if args.moe:
        config["num_experts"] = args.moe.num_experts
        config["num_experts_per_tok"] = args.moe.num_experts_per_tok
        config["moe_intermediate_size"] = args.moe.hidden_dim
        config["norm_topk_prob"] = args.moe.renormalise
        config["mlp_only_layers"] = list(args.moe.dense_layers)
    return config


FAMILY = Family("Qwen3MoeForCausalLM", DEFAULTS, read, write)
