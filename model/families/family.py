"""What a family's file says, and the readings of config.json that several families share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..args import ModelArgs, ModelError, RopeArgs
from ..rope import read_hf_scaling
from ..transformer import Transformer

Fields = dict[str, Any]
Windows = tuple[int | None, ...]

# From each part of our tensors' names to Hugging Face's.
NAME_PARTS = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "feed_forward": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}


@dataclass(frozen=True)
class Family:
    """`read` and `write` add to the sizes and rotary settings, which model/formats/ handles for all."""

    architecture: str  # the class in transformers
    defaults: Fields  # what transformers assumes where a config is silent
    read: Callable[[Fields], Fields]  # from config.json to fields of ModelArgs: what the layers have
    write: Callable[[ModelArgs], Fields] | None = None  # and back. Without it, the config is handed on
    name_parts: dict[str, str] = field(default_factory=NAME_PARTS.copy)
    other_spellings: dict[str, str] = field(default_factory=dict)  # tried when a tensor is not found
    network: type[Transformer] = Transformer
    own_keys: tuple[str, ...] = ()  # of a config: `read` answers for these, which are otherwise refused
    splits: tuple[str, ...] = ("tp_degree", "cp_degree", "pp_degree")  # the rest are refused by name
    transposes_experts: bool = False  # Hugging Face keeps its fused stacks as (experts, in, out)
    # Whether transformers skips the stored tensor of this name. Exports carry such tensors through.
    ignores: Callable[[str, ModelArgs], bool] = lambda key, args: False
    other_architecture: str = ""  # read, but not written


def read_rope(config: Fields, given: Fields | None = None) -> RopeArgs:
    """`given` are the rotary settings of one kind of layer, if the config has several."""
    given = given or config.get("rope_scaling") or config.get("rope_parameters") or {}
    given = {key: value for key, value in given.items() if value is not None}
    kind = given.pop("rope_type", given.pop("type", "default"))
    theta = float(given.pop("rope_theta", config["rope_theta"]))
    if kind == "default" and not given:
        return RopeArgs(theta)

    return read_hf_scaling(kind, theta, given, config)


def windows_by_layer(config: Fields, window: int | None, slides: Callable[[int], bool]) -> Windows:
    """`layer_types` says which layers have the window. Without it, `slides(layer)` does."""
    kinds = config.get("layer_types")
    if not kinds:
        return tuple(window if slides(layer) else None for layer in range(config["num_hidden_layers"]))
    unknown = set(kinds) - {"full_attention", "sliding_attention"}
    if unknown:
        raise ModelError(f"`layer_types` holds {sorted(unknown)}, which is not supported")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def one_window_for_all(config: Fields, window: int | None) -> Windows:
    windows = windows_by_layer(config, window, slides=lambda layer: True)
    expected = "full_attention" if window is None else "sliding_attention"
    if any(kind != expected for kind in config.get("layer_types") or []):
        family = config["model_type"]
        raise ModelError(f"`layer_types` disagrees with `sliding_window`, and {family} has one for all")
    return windows


def layer_types(args: ModelArgs) -> list[str]:
    return ["sliding_attention" if window else "full_attention" for window in args.windows]


def first_window(args: ModelArgs) -> int | None:
    return next(filter(None, args.windows), None)
