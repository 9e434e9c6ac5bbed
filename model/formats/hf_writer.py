"""From ModelArgs back to Hugging Face's config.json."""

from dataclasses import asdict
from typing import Any

from model.args import ModelArgs, ModelError, RopeArgs
from model.formats.hf import FAMILIES, ORIGINAL_LENGTH, ROPE_KEYS, args_from_config, yarn_gain


def config_from_args(args: ModelArgs) -> dict[str, Any]:
    """In the spelling of transformers 4, which version 5 and the servers read too."""
    family, window = args.family, next(filter(None, args.windows), None)
    config: dict[str, Any] = {
        "architectures": [f"{FAMILIES[family][0]}ForCausalLM"],
        "model_type": family,
        "hidden_size": args.dim,
        "num_hidden_layers": args.n_layers,
        "num_attention_heads": args.n_heads,
        "num_key_value_heads": args.n_kv_heads,
        "head_dim": args.head_dim,
        "intermediate_size": args.hidden_dim,
        "vocab_size": args.vocab_size,
        "hidden_act": "silu",
        "rms_norm_eps": args.norm_eps,
        "tie_word_embeddings": args.tied_embeddings,
        "rope_theta": args.rope.theta,
        "rope_scaling": _rope_scaling(args.rope),
    }
    if args.max_positions:
        config["max_position_embeddings"] = args.max_positions
    if family in ("llama", "qwen3", "qwen3_moe", "smollm3"):
        config["attention_bias"] = args.out_bias
    if family in ("llama", "smollm3"):
        config["mlp_bias"] = args.mlp_bias
    if family != "llama":
        config["sliding_window"] = window
    if family in ("qwen2", "qwen3", "qwen3_moe", "smollm3"):
        config["use_sliding_window"] = window is not None
    if family in ("ministral", "qwen2", "qwen3", "smollm3"):
        config["layer_types"] = ["sliding_attention" if size else "full_attention" for size in args.windows]
    if family == "smollm3":
        config["no_rope_layers"] = [int(layer not in args.no_rope_layers) for layer in range(args.n_layers)]
    if moe := args.moe:
        config["num_local_experts" if family == "mixtral" else "num_experts"] = moe.num_experts
        config["num_experts_per_tok"] = moe.num_experts_per_tok
        if family == "qwen3_moe":
            config["moe_intermediate_size"] = moe.hidden_dim
            config["norm_topk_prob"] = moe.renormalise
            config["mlp_only_layers"] = list(moe.dense_layers)

    said = asdict(args_from_config(config))
    if lost := [name for name, value in asdict(args).items() if value != said[name]]:
        raise ModelError(f"a {family} config.json cannot hold this model's `{lost[0]}`")
    return config


def _rope_scaling(rope: RopeArgs) -> dict[str, Any] | None:
    if rope.kind == "default":
        return None
    scaling = {key: value for key, value in asdict(rope).items() if key in ROPE_KEYS[rope.kind]}
    if rope.kind != "linear":
        scaling[ORIGINAL_LENGTH] = rope.original_max_position_embeddings
    if scaling.get("attention_factor") == yarn_gain(rope.factor):
        del scaling["attention_factor"]  # the default, which not every server lets a config state
    return {"rope_type": rope.kind, **scaling}
