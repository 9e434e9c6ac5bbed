"""Reads Hugging Face's config.json: here what all families share, and in model/families/ the rest."""

import math
from typing import Any

from model.args import MAX_LAYERS, ModelArgs, ModelError, RopeArgs, refuse_fields, require_count
from model.families.known import FAMILIES, family_named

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
    name = config.get("model_type")
    if name not in FAMILIES:
        raise ModelError(f"`model_type: {name!r}` is not supported. These are: {', '.join(FAMILIES)}")
    family = family_named(name)
    for architecture in config.get("architectures") or []:
        if architecture != family.architecture:
            raise ModelError(f"`architectures` names {architecture}; only {family.architecture} is known")
    refuse_fields(config, NEUTRAL_VALUES)

    config = {"rope_theta": 1e4, "rms_norm_eps": 1e-6} | family.defaults | config
    n_layers = require_count("num_hidden_layers", config["num_hidden_layers"], MAX_LAYERS)
    n_heads = require_count("num_attention_heads", config["num_attention_heads"])
    shared = {
        "family": name,
        "dim": config["hidden_size"],
        "n_layers": n_layers,
        "n_heads": n_heads,
        "n_kv_heads": config.get("num_key_value_heads") or n_heads,
        "head_dim": config.get("head_dim") or config["hidden_size"] // n_heads,
        "hidden_dim": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
        "norm_eps": float(config["rms_norm_eps"]),
        "rope": _rope(config),
        "max_positions": config.get("max_position_embeddings"),
        "tied_embeddings": bool(config.get("tie_word_embeddings")),
    }
    return ModelArgs(**(shared | family.read(config)))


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
    unknown = set(given) - ROPE_KEYS[kind]
    if unknown:
        raise ModelError(f"the {kind} rotary setting `{min(unknown)}` is not supported")
    if kind in ("llama3", "yarn"):
        given[ORIGINAL_LENGTH] = (
            config.get(ORIGINAL_LENGTH) or nested_length or config["max_position_embeddings"]
        )
    if kind == "yarn":
        return _yarn(theta, given, config)
    missing = ROPE_KEYS[kind] - set(given)
    if missing:
        raise ModelError(f"{kind} rotary scaling needs `{min(missing)}`")
    return RopeArgs(theta, kind, **given)


def _yarn(theta: float, given: dict[str, Any], config: dict[str, Any]) -> RopeArgs:
    if "factor" not in given:
        given["factor"] = config["max_position_embeddings"] / given[ORIGINAL_LENGTH]
    above = given.pop("mscale", 0)
    below = given.pop("mscale_all_dim", 0)
    if above and below:
        gain = yarn_gain(given["factor"], above) / yarn_gain(given["factor"], below)
    else:
        gain = yarn_gain(given["factor"])
    given.setdefault("attention_factor", gain)
    return RopeArgs(theta, "yarn", **given)


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
