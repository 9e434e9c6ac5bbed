"""SmolLM3: Llama, but some layers have no rotary positions, and those may have a window."""

from model.args import ModelArgs
from model.families.family import Family, Fields, first_window, layer_types, windows_by_layer

DEFAULTS = {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}


def read(config: Fields) -> Fields:
    no_rope_layers = _no_rope_layers(config)
    sliding = no_rope_layers if config.get("use_sliding_window") else ()
    window = config.get("sliding_window")
    return {
        "windows": windows_by_layer(config, window, slides=lambda layer: layer in sliding),
        "no_rope_layers": no_rope_layers,
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
        "mlp_bias": bool(config.get("mlp_bias")),
    }


def _no_rope_layers(config: Fields) -> tuple[int, ...]:
    layers = range(config["num_hidden_layers"])
    uses_rope = config.get("no_rope_layers")  # despite its name, 1 means rope
    if uses_rope is not None:
        return tuple(layer for layer in layers if not uses_rope[layer])
    interval = config.get("no_rope_layer_interval", 4)
    return tuple(layer for layer in layers if (layer + 1) % interval == 0)


def write(args: ModelArgs) -> Fields:
    return {
        "attention_bias": args.out_bias,
        "mlp_bias": args.mlp_bias,
        "sliding_window": first_window(args),
        "use_sliding_window": any(args.windows),
        "layer_types": layer_types(args),
        "no_rope_layers": [0 if layer in args.no_rope_layers else 1 for layer in range(args.n_layers)],
    }


FAMILY = Family("SmolLM3ForCausalLM", DEFAULTS, read, write)
