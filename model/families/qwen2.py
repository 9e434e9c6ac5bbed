"""Qwen2 and 2.5: biases on queries, keys and values, and an optional window on the later layers."""

from model.args import ModelArgs
from model.families.family import Family, Fields, Windows, first_window, layer_types, windows_by_layer

DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096}


def read_windows(config: Fields) -> Windows:
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    first_sliding = config.get("max_window_layers", 28)
    return windows_by_layer(config, window, slides=lambda layer: layer >= first_sliding)


def read(config: Fields) -> Fields:
    return {"windows": read_windows(config), "qkv_bias": True}


def write(args: ModelArgs) -> Fields:
    return {
        "sliding_window": first_window(args),
        "use_sliding_window": any(args.windows),
        "layer_types": layer_types(args),
    }


FAMILY = Family("Qwen2ForCausalLM", DEFAULTS, read, write)
