"""Phi-3, Phi-4 and Phi-4-mini. Their blocks are in model/blocks/phi3.py."""

import math

from model.args import ModelError, RopeArgs, refuse_fields, require_count
from model.blocks.phi3 import Phi3, Rotary
from model.families.family import Family, Fields, one_window_for_all

ORIGINAL_LENGTH = "original_max_position_embeddings"
DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, ORIGINAL_LENGTH: 4096}
ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", ORIGINAL_LENGTH}
LONG_ROPE_KEYS = {"short_factor", "long_factor", "factor", "attention_factor"}


def read(config: Fields) -> Fields:
    refuse_fields(config, {"resid_pdrop": 0, "embd_pdrop": 0, "attention_bias": False})
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = float(rope.get("rope_theta") or config["rope_theta"])
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    width = int(head_dim * share)
    if width % 2 or not 0 < width <= head_dim:
        raise ModelError(f"`partial_rotary_factor: {share}` must turn an even number of a head's {head_dim}")

    fields = {"windows": one_window_for_all(config, config.get("sliding_window")), "own_blocks": True}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        refuse_fields(rope, dict.fromkeys(rope.keys() - ROPE_KEYS))
        return fields | {"rope": RopeArgs(theta), "details": Rotary((1.0,) * (width // 2))}
    if kind not in ("longrope", "su", "yarn"):  # in Phi's configs, the last two are older names of the first
        raise ModelError(f"`rope_type: {kind!r}` is not supported. These are: default, longrope")
    refuse_fields(rope, dict.fromkeys(rope.keys() - ROPE_KEYS - LONG_ROPE_KEYS))
    return fields | _read_long_rope(config, rope, theta, width // 2)


def _read_long_rope(config: Fields, rope: Fields, theta: float, pairs: int) -> Fields:
    """Once a sample outgrows the original length, transformers turns all its tokens by the long factors.

    A token would then depend on what follows it, which no shared prefix or cache can allow.
    So the short factors are used, and longer samples are refused.
    """
    short, long = (tuple(map(float, rope[key])) for key in ("short_factor", "long_factor"))
    if len(short) != pairs or len(long) != pairs or min(short) <= 0:
        raise ModelError(f"`short_factor` and `long_factor` must each hold {pairs} numbers above 0")
    length = require_count(ORIGINAL_LENGTH, config[ORIGINAL_LENGTH])
    stretch = rope.get("factor") or config["max_position_embeddings"] / length
    gain = rope.get("attention_factor") or math.sqrt(1 + math.log(max(stretch, 1), length))
    return {
        "rope": RopeArgs(theta, attention_factor=gain),
        "details": Rotary(short),
        "length_limit": None if short == long else length,
    }


FAMILY = Family(
    "Phi3ForCausalLM",
    DEFAULTS,
    read,
    network=Phi3,
    own_keys=("partial_rotary_factor",),
    splits=("cp_degree", "pp_degree"),
)
