"""Gemma 3: five layers with a window to each one without, and rotary settings for either kind."""

from dataclasses import dataclass

from model.args import LayerShape, ModelError, RopeArgs, refuse_fields, require_count
from model.blocks.gemma3 import Gemma3
from model.families.family import Family, Fields, read_rope, windows_by_layer

# The larger models' configs leave out all that equals these.
DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
NEUTRAL_VALUES = {
    "hidden_activation": "gelu_pytorch_tanh",
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,  # transformers applies it to a bare model, but not to a wrapped one
}


@dataclass(frozen=True)
class Details:
    sliding_rope: RopeArgs
    attention_scale: float


def rope_settings_by_kind(config: Fields) -> tuple[Fields, Fields]:
    """Those of the sliding layers, and of the full ones."""
    given = config.get("rope_parameters") or {}
    unknown = set(given) - {"sliding_attention", "full_attention"}
    if unknown:
        raise ModelError(f"`rope_parameters` holds `{min(unknown)}`, where a kind of layer is expected")
    return given.get("sliding_attention") or {}, given.get("full_attention") or {}


def read(config: Fields) -> Fields:
    refuse_fields(config, NEUTRAL_VALUES)
    window = require_count("sliding_window", config["sliding_window"])
    pattern = config["sliding_window_pattern"]
    sliding, full = rope_settings_by_kind(config)
    sliding = {"rope_theta": config["rope_local_base_freq"]} | sliding
    full = {"rope_theta": config["rope_theta"]} | full | (config.get("rope_scaling") or {})
    scalar = require_count("query_pre_attn_scalar", config["query_pre_attn_scalar"])
    shape = LayerShape(
        config["num_attention_heads"],
        config["num_key_value_heads"],
        config["head_dim"],
        config["intermediate_size"],
        more_products=2 * config["hidden_size"],  # the inputs of the norms after the branches
    )
    return {
        "windows": windows_by_layer(config, window, slides=lambda layer: (layer + 1) % pattern != 0),
        "rope": read_rope(config, full),
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
        "qk_norm": True,
        "own_blocks": True,
        "layer_shapes": (shape,) * config["num_hidden_layers"],
        "fits_float16": False,
        "details": Details(read_rope(config, sliding), scalar**-0.5),
    }


FAMILY = Family(
    "Gemma3ForCausalLM",
    DEFAULTS,
    read,
    network=Gemma3,
    own_keys=("hidden_act",),  # some configs carry it, but `hidden_activation` decides
    splits=("cp_degree", "pp_degree"),
)
