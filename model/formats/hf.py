"""Hugging Face's config.json and tensor names."""

import math
from typing import Any

from model.args import MAX_LAYERS, ModelArgs, ModelError, MoeArgs, RopeArgs, refuse_fields, require_count

# Each family's class, and what transformers assumes where a config is silent.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("Llama", {}),
    "mistral": ("Mistral", {"num_key_value_heads": 8, "sliding_window": 4096}),
    "ministral": ("Ministral", {"num_key_value_heads": 8, "sliding_window": 4096}),
    "mixtral": (
        "Mixtral",
        {"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
    ),
    "qwen2": ("Qwen2", {"num_key_value_heads": 32, "sliding_window": 4096}),
    "qwen3": ("Qwen3", {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128}),
    "qwen3_moe": ("Qwen3Moe", {"num_key_value_heads": 4, "sliding_window": 4096, "num_experts_per_tok": 8}),
    "smollm3": ("SmolLM3", {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}),
}
NEUTRAL_VALUES = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "attention_dropout": 0,
    "router_jitter_noise": 0,
    "output_router_logits": False,  # asks for the load-balancing loss
    "llama_4_scaling_beta": None,
    "per_layer_config": {},
    "quantization_config": None,
}
ORIGINAL_LENGTH = "original_max_position_embeddings"
ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"},
}


def args_from_config(config: dict[str, Any]) -> ModelArgs:
    family = config.get("model_type")
    if family not in FAMILIES:
        raise ModelError(f"`model_type: {family!r}` is not supported. These are: {', '.join(FAMILIES)}")
    class_name, defaults = FAMILIES[family]
    for architecture in config.get("architectures") or []:
        if architecture != f"{class_name}ForCausalLM":
            raise ModelError(f"`architectures` names {architecture}; only {class_name}ForCausalLM is known")
    refuse_fields(config, NEUTRAL_VALUES)

    config = {"rope_theta": 1e4, "rms_norm_eps": 1e-6} | defaults | config
    n_layers = require_count("num_hidden_layers", config["num_hidden_layers"], MAX_LAYERS)
    n_heads = require_count("num_attention_heads", config["num_attention_heads"])
    no_rope_layers = _no_rope_layers(config) if family == "smollm3" else ()
    attention_bias = family in ("llama", "qwen3", "qwen3_moe", "smollm3") and config.get("attention_bias")
    return ModelArgs(
        family="ministral" if family == "mistral" and config.get("layer_types") else family,
        dim=config["hidden_size"],
        n_layers=n_layers,
        n_heads=n_heads,
        n_kv_heads=config.get("num_key_value_heads") or n_heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // n_heads,
        hidden_dim=config["intermediate_size"],
        vocab_size=config["vocab_size"],
        norm_eps=float(config["rms_norm_eps"]),
        windows=_windows(config, no_rope_layers),
        rope=_rope(config),
        no_rope_layers=no_rope_layers,
        max_positions=config.get("max_position_embeddings"),
        qkv_bias=family == "qwen2" or bool(attention_bias),
        out_bias=bool(attention_bias),
        mlp_bias=family in ("llama", "smollm3") and bool(config.get("mlp_bias")),
        qk_norm=family in ("qwen3", "qwen3_moe"),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        moe=_moe(config) if family in ("mixtral", "qwen3_moe") else None,
    )


def _no_rope_layers(config: dict[str, Any]) -> tuple[int, ...]:
    layers = range(config["num_hidden_layers"])
    if (uses_rope := config.get("no_rope_layers")) is not None:  # despite its name, 1 means rope
        return tuple(layer for layer in layers if not uses_rope[layer])
    return tuple(layer for layer in layers if (layer + 1) % config.get("no_rope_layer_interval", 4) == 0)


def _windows(config: dict[str, Any], no_rope_layers: tuple[int, ...]) -> tuple[int | None, ...]:
    family, layers = config["model_type"], range(config["num_hidden_layers"])
    switched_on = bool(config.get("use_sliding_window"))
    window = config.get("sliding_window")
    if family == "llama" or (family.startswith("qwen") and not switched_on):
        window = None

    if layer_types := config.get("layer_types"):
        if unknown := set(layer_types) - {"full_attention", "sliding_attention"}:
            raise ModelError(f"`layer_types` holds {sorted(unknown)}, which is not supported")
        slides = [kind == "sliding_attention" for kind in layer_types]
        if family in ("llama", "mixtral", "qwen3_moe") and set(slides) != {window is not None}:
            raise ModelError(f"`layer_types` disagrees with `sliding_window`, and {family} has one for all")
    elif family in ("qwen2", "qwen3"):
        slides = [layer >= config.get("max_window_layers", 28) for layer in layers]
    elif family == "smollm3":
        slides = [switched_on and layer in no_rope_layers for layer in layers]
    else:
        slides = [True for _ in layers]
    return tuple(window if slide else None for slide in slides)


def _rope(config: dict[str, Any]) -> RopeArgs:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    given = {key: value for key, value in given.items() if value is not None}
    kind = given.pop("rope_type", given.pop("type", "default"))
    if kind not in ROPE_KEYS:
        raise ModelError(f"`rope_type: {kind!r}` is not supported. These are: {', '.join(ROPE_KEYS)}")
    theta = float(given.pop("rope_theta", config["rope_theta"]))
    nested_length = given.pop(ORIGINAL_LENGTH, None)
    refuse_fields(given, {"partial_rotary_factor": 1})
    given.pop("partial_rotary_factor", None)
    if unknown := set(given) - ROPE_KEYS[kind]:
        raise ModelError(f"the {kind} rotary setting `{min(unknown)}` is not supported")
    if kind in ("llama3", "yarn"):
        given[ORIGINAL_LENGTH] = (
            config.get(ORIGINAL_LENGTH) or nested_length or config["max_position_embeddings"]
        )
    if kind == "yarn":
        if "factor" not in given:
            given["factor"] = config["max_position_embeddings"] / given[ORIGINAL_LENGTH]
        scales = given.pop("mscale", 0), given.pop("mscale_all_dim", 0)
        above, below = scales if all(scales) else (1, 0)
        gain = yarn_gain(given["factor"], above) / yarn_gain(given["factor"], below)
        given.setdefault("attention_factor", gain)
    elif missing := ROPE_KEYS[kind] - set(given):
        raise ModelError(f"{kind} rotary scaling needs `{min(missing)}`")
    return RopeArgs(theta, kind, **given)


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _moe(config: dict[str, Any]) -> MoeArgs:
    num_experts = config.get("num_experts") or config["num_local_experts"]
    if config["model_type"] == "mixtral":
        return MoeArgs(num_experts, config["num_experts_per_tok"], config["intermediate_size"])
    dense_layers = tuple(
        layer
        for layer in range(config["num_hidden_layers"])
        if layer in (config.get("mlp_only_layers") or [])
        or (layer + 1) % config.get("decoder_sparse_step", 1)
    )
    return MoeArgs(
        num_experts,
        config["num_experts_per_tok"],
        config["moe_intermediate_size"],
        bool(config.get("norm_topk_prob")),
        dense_layers,
    )


NAME_PARTS = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "feed_forward": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
MIXTRAL_NAME_PARTS = NAME_PARTS | {"feed_forward": "block_sparse_moe", "w1": "w1", "w2": "w2", "w3": "w3"}


def hf_name(name: str, args: ModelArgs) -> str:
    """From a Mistral-native name. Only the name differs: our rows are in Hugging Face's order."""
    parts = MIXTRAL_NAME_PARTS if args.family == "mixtral" else NAME_PARTS
    renamed = ".".join(parts.get(part, part) for part in name.split("."))
    return renamed if renamed.startswith("lm_head") else f"model.{renamed}"
