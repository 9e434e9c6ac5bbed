"""What describes a family, and the parts of config.json that several families read and write alike."""

from collections.abc import Callable, Set
from dataclasses import asdict, dataclass, field
from typing import Any

from ..args import ModelArgs, ModelError, RopeArgs, refuse_fields
from ..rope import yarn_gain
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
ORIGINAL_LENGTH = "original_max_position_embeddings"
ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"},
}


@dataclass(frozen=True)
class Family:
    architecture: str  # the class in transformers
    defaults: Fields  # transformers' values for keys that config.json leaves out
    read: Callable[[Fields], Fields]  # from config.json to the fields of ModelArgs, other than the sizes
    # The keys of `optional_config` to export. If empty, exports copy the base model's config.json instead.
    written_keys: tuple[str, ...] = ()
    network: type[Transformer] = Transformer
    name_parts: dict[str, str] = field(default_factory=NAME_PARTS.copy)
    own_keys: tuple[str, ...] = ()  # config keys that `read` handles, but other families refuse
    splits: tuple[str, ...] = ("tp_degree", "cp_degree", "pp_degree")  # the kinds of parallelism supported
    transposes_experts: bool = False  # whether Hugging Face stores the experts as (experts, in, out)
    # Whether transformers skips the stored tensor of this name. Exports copy such tensors unchanged.
    ignores: Callable[[str, ModelArgs], bool] = lambda key, args: False
    other_architecture: str = ""  # a second class name, accepted in a config but never written


def refuse_unknown(fields: Fields, known: Set[str]) -> None:
    refuse_fields(fields, dict.fromkeys(fields.keys() - known))


def attention_biases(config: Fields) -> Fields:
    return dict.fromkeys(["qkv_bias", "out_bias"], bool(config.get("attention_bias")))


def rope_settings(config: Fields) -> Fields:
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def read_rope(config: Fields, given: Fields | None = None) -> RopeArgs:
    """The config's RoPE settings. `given`, if any, replaces its `rope_scaling` or `rope_parameters`."""
    given = {key: value for key, value in (given or rope_settings(config)).items() if value is not None}
    kind = given.pop("rope_type", given.pop("type", "default"))
    theta = float(given.pop("rope_theta", config["rope_theta"]))
    if kind not in ROPE_KEYS:
        raise ModelError(f"`rope_type: {kind!r}` is not supported. These are: {', '.join(ROPE_KEYS)}")
    nested_length = given.pop(ORIGINAL_LENGTH, None)
    refuse_fields(given, {"partial_rotary_factor": 1})
    given.pop("partial_rotary_factor", None)
    unknown = set(given) - ROPE_KEYS[kind]
    if unknown:
        raise ModelError(f"the {kind} rotary setting `{min(unknown)}` is not supported")
    if kind in ("llama3", "yarn"):
        length = config.get(ORIGINAL_LENGTH) or nested_length or config["max_position_embeddings"]
        given[ORIGINAL_LENGTH] = length
    missing = ROPE_KEYS[kind] - set(given)
    if kind == "yarn":
        if "factor" not in given:
            given["factor"] = config["max_position_embeddings"] / length
        factor = given["factor"]
        above, below = given.pop("mscale", 0), given.pop("mscale_all_dim", 0)
        gain = yarn_gain(factor, above) / yarn_gain(factor, below) if above and below else yarn_gain(factor)
        given.setdefault("attention_factor", gain)
    elif missing:
        raise ModelError(f"{kind} rotary scaling needs `{min(missing)}`")
    return RopeArgs(theta, kind, **given)


def write_rope(rope: RopeArgs) -> Fields | None:
    if rope.kind == "default":
        return None
    scaling = {key: value for key, value in asdict(rope).items() if key in ROPE_KEYS[rope.kind]}
    if rope.kind != "linear":
        scaling[ORIGINAL_LENGTH] = rope.original_max_position_embeddings
    if scaling.get("attention_factor") == yarn_gain(rope.factor):
        del scaling["attention_factor"]  # the default, which not every server lets a config state
    return {"rope_type": rope.kind, **scaling}


def windows_by_layer(config: Fields, window: int | None, slides: Callable[[int], bool]) -> Windows:
    """Each layer's window, or None. `layer_types` says which layers slide; failing that, `slides` does."""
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


def optional_config(args: ModelArgs) -> Fields:
    """The keys of config.json that only some families have."""
    config: Fields = {
        "attention_bias": args.out_bias,
        "mlp_bias": args.mlp_bias,
        "sliding_window": next(filter(None, args.windows), None),
        "use_sliding_window": any(args.windows),
        "layer_types": ["sliding_attention" if window else "full_attention" for window in args.windows],
        "no_rope_layers": [0 if layer in args.no_rope_layers else 1 for layer in range(args.n_layers)],
    }
    if args.moe:
        config["num_experts"] = config["num_local_experts"] = args.moe.num_experts
        config["num_experts_per_tok"] = args.moe.num_experts_per_tok
        config["moe_intermediate_size"] = args.moe.hidden_dim
        config["norm_topk_prob"] = args.moe.renormalise
        config["mlp_only_layers"] = list(args.moe.dense_layers)
    return config
