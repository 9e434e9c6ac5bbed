"""The Gemma 4 of 12B: the same blocks, never with experts or per-layer embeddings."""

from dataclasses import replace

from model.args import refuse_fields
from model.families import gemma4_text
from model.families.family import Fields

DEFAULTS = gemma4_text.DEFAULTS | {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}


def read(config: Fields) -> Fields:
    refuse_fields(config, {"hidden_size_per_layer_input": 0, "enable_moe_block": False})
    return gemma4_text.read(config)


FAMILY = replace(gemma4_text.FAMILY, architecture="Gemma4UnifiedForCausalLM", defaults=DEFAULTS, read=read)
