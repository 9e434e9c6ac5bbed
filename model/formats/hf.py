"""Reads Hugging Face's config.json: here what all families share, and in model/families/ the rest."""

import json
from dataclasses import replace
from typing import Any

from model.args import MAX_LAYERS, ModelArgs, ModelError, refuse_fields, require_count
from model.families.family import read_rope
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
}
QUANTISATION_KEYS = ("quantization", "quantization_config", "compression_config")  # the reader checks these
ABOUT_THE_FILES = (
    "transformers_version",
    "_name_or_path",
    "auto_map",
    "dtype",
    "torch_dtype",
    *QUANTISATION_KEYS,
)


def args_from_config(config: dict[str, Any]) -> ModelArgs:
    if config.get("text_config") and config.get("model_type") not in FAMILIES:
        return _args_from_wrapper(config)
    name = config.get("model_type")
    if name not in FAMILIES:
        raise ModelError(f"`model_type: {name!r}` is not supported. These are: {', '.join(FAMILIES)}")
    family = family_named(name)
    for architecture in config.get("architectures") or []:
        if architecture not in (family.architecture, family.other_architecture):
            raise ModelError(f"`architectures` names {architecture}; only {family.architecture} is known")

    handed_on = _about_the_model(config)
    config = {"rope_theta": 1e4, "rms_norm_eps": 1e-6} | family.defaults | config
    refuse_fields(config, {key: value for key, value in NEUTRAL_VALUES.items() if key not in family.own_keys})
    n_layers = require_count("num_hidden_layers", config["num_hidden_layers"], MAX_LAYERS)
    n_heads = require_count("num_attention_heads", config["num_attention_heads"])
    shared = {
        "family": name,
        "dim": config["hidden_size"],
        "n_layers": n_layers,
        "n_heads": n_heads,
        "n_kv_heads": config.get("num_key_value_heads") or n_heads,
        "head_dim": config.get("head_dim") or config["hidden_size"] // n_heads,
        "hidden_dim": config.get("intermediate_size"),
        "vocab_size": config["vocab_size"],
        "norm_eps": float(config["rms_norm_eps"]),
        "max_positions": config.get("max_position_embeddings"),
        "tied_embeddings": bool(config.get("tie_word_embeddings")),
        "config_json": "" if family.write else json.dumps(handed_on, sort_keys=True),
    }
    own = family.read(config)
    if "rope" not in own:
        shared["rope"] = read_rope(config)
    return ModelArgs(**(shared | own))


def _args_from_wrapper(config: dict[str, Any]) -> ModelArgs:
    from model.formats.wrapper import text_config_of

    args = args_from_config(text_config_of(config))
    tied = {"tie_word_embeddings": args.tied_embeddings}  # said twice, so that no tool has to guess
    handed_on = _about_the_model(config) | tied
    handed_on["text_config"] = _about_the_model(config["text_config"]) | tied
    return replace(args, wrapper=config["model_type"], config_json=json.dumps(handed_on, sort_keys=True))


def _about_the_model(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in ABOUT_THE_FILES}
