"""Mistral: one sliding window for all layers, or none."""

from model.args import ModelArgs
from model.families.family import Family, Fields, first_window, windows_by_layer

DEFAULTS = {"num_key_value_heads": 8, "sliding_window": 4096}


def read(config: Fields) -> Fields:
    return {
        "family": "ministral" if config.get("layer_types") else "mistral",  # as transformers decides
        "windows": windows_by_layer(config, config["sliding_window"], slides=lambda layer: True),
    }


def write(args: ModelArgs) -> Fields:
    return {"sliding_window": first_window(args)}


FAMILY = Family("MistralForCausalLM", DEFAULTS, read, write)
