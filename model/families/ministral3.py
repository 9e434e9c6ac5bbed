"""Ministral 3 and Devstral 2: Mistral with YaRN, and a gain on far queries (model/blocks/ministral3.py)."""

from model.args import require_count
from model.blocks.ministral3 import Ministral3, QueryGain
from model.families.family import Family, Fields, one_window_for_all, read_rope

DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262144,
}
USUAL_ROPE: Fields = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def read(config: Fields) -> Fields:
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or USUAL_ROPE)
    rope.pop("max_position_embeddings", None)  # a copy that transformers saves, and never reads
    beta = float(rope.pop("llama_4_scaling_beta"))
    key = "original_max_position_embeddings"
    span = require_count(key, config.get(key) or rope.get(key) or config["max_position_embeddings"])
    return {
        "windows": one_window_for_all(config, config.get("sliding_window")),
        "rope": read_rope(config | {"rope_scaling": rope, "rope_parameters": None}),
        "details": QueryGain(beta, span),
    }


FAMILY = Family("Ministral3ForCausalLM", DEFAULTS, read, network=Ministral3)
