"""Ministral: Mistral, with a window on some layers only."""

from model.args import ModelArgs
from model.families.family import Family, Fields, first_window, layer_types, windows_by_layer

DEFAULTS = {"num_key_value_heads": 8, "sliding_window": 4096}


def read(config: Fields) -> Fields:
    return {"windows": windows_by_layer(config, config["sliding_window"], slides=lambda layer: True)}


def write(args: ModelArgs) -> Fields:
    return {"sliding_window": first_window(args), "layer_types": layer_types(args)}


# transformers goes by `model_type`. vLLM and llama.cpp go by the architecture, and know only Mistral's.
FAMILY = Family("MistralForCausalLM", DEFAULTS, read, write, other_architecture="MinistralForCausalLM")
