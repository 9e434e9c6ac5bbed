"""Gemma 4. Layers without a window have wider heads. The small models have an embedding for each layer,
and share keys and values; one has experts beside its dense feed-forward.
"""

import re
from dataclasses import dataclass

from model.args import LayerShape, ModelArgs, ModelError, MoeArgs, RopeArgs, refuse_fields, require_count
from model.blocks.gemma4 import Gemma4
from model.families.family import Family, Fields, Windows, read_rope, windows_by_layer
from model.families.gemma3_text import rope_settings_by_kind

DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
}
DEFAULT_ROPE = (
    {"rope_theta": 1e4},
    {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25},
)
NEUTRAL_VALUES = {
    "hidden_activation": "gelu_pytorch_tanh",
    "use_bidirectional_attention": "vision",  # among the tokens of an image only
    "attn_logit_softcapping": None,
    "rope_scaling": None,
}


@dataclass(frozen=True)
class Details:
    sliding_rope: tuple[RopeArgs, float]  # with the share of a head that turns
    full_rope: tuple[RopeArgs, float]
    full_keys_are_values: bool  # layers without a window have one matrix for both
    lenders: tuple[int, ...]  # for each of the last layers, whose keys and values it takes
    dense_widths: tuple[int, ...]  # for each layer
    per_layer_dim: int  # of a layer's own embedding; 0 if there is none
    per_layer_vocab_size: int


def read(config: Fields) -> Fields:
    refuse_fields(config, NEUTRAL_VALUES)
    window = require_count("sliding_window", config["sliding_window"])
    windows = windows_by_layer(config, window, slides=lambda layer: (layer + 1) % 6 != 0)
    windows = (*windows[:-1], None)  # transformers makes the last layer full, whatever is said
    details = _read_details(config, windows)
    moe = None
    if config.get("enable_moe_block"):
        sizes = ("num_experts", "top_k_experts", "moe_intermediate_size")
        experts, per_token, width = (require_count(key, config[key]) for key in sizes)
        moe = MoeArgs(experts, per_token, width)
    softcap = config.get("final_logit_softcapping")
    if softcap is not None and not 0 < softcap < float("inf"):
        raise ModelError(f"`final_logit_softcapping` must be above 0, or null, not {softcap!r}")
    return {
        "windows": windows,
        "rope": details.full_rope[0],
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
        "qk_norm": True,
        "moe": moe,
        "own_blocks": True,
        "layer_shapes": _layer_shapes(config, windows, details, moe),
        "logit_softcap": softcap,
        "n_kv_shared_layers": len(details.lenders),
        "fits_float16": False,
        "details": details,
    }


def _read_details(config: Fields, windows: Windows) -> Details:
    sliding, full = rope_settings_by_kind(config) if config.get("rope_parameters") else DEFAULT_ROPE
    lenders = _lenders(windows, config.get("num_kv_shared_layers") or 0)
    width = config["intermediate_size"]
    borrowers_width = 2 * width if config.get("use_double_wide_mlp") else width
    per_layer_dim = config["hidden_size_per_layer_input"] or 0
    if per_layer_dim:
        require_count("hidden_size_per_layer_input", per_layer_dim)
        if config["vocab_size_per_layer_input"] < config["vocab_size"]:
            raise ModelError("`vocab_size_per_layer_input` is below `vocab_size`, so some tokens have no row")
    return Details(
        sliding_rope=_read_rope(config, sliding),
        full_rope=_read_rope(config, full),
        full_keys_are_values=bool(config.get("attention_k_eq_v")),
        lenders=lenders,
        dense_widths=(width,) * (len(windows) - len(lenders)) + (borrowers_width,) * len(lenders),
        per_layer_dim=per_layer_dim,
        per_layer_vocab_size=config["vocab_size_per_layer_input"],
    )


def _read_rope(config: Fields, given: Fields) -> tuple[RopeArgs, float]:
    if "rope_theta" not in given:
        raise ModelError("`rope_parameters` must give `rope_theta` for each kind of layer")
    if given.get("rope_type") != "proportional":
        return read_rope(config, given), 1.0
    as_linear = {"factor": 1.0} | given | {"rope_type": "linear"}
    share = float(as_linear.pop("partial_rotary_factor", 1))
    return read_rope(config, as_linear), share


def _lenders(windows: Windows, n_shared: int) -> tuple[int, ...]:
    """A layer borrows from the last one of its kind that makes keys and values."""
    first_borrower = len(windows) - n_shared
    last_of_kind = {windows[layer]: layer for layer in range(min(first_borrower, len(windows)))}
    if n_shared < 0 or set(last_of_kind) != set(windows):
        raise ModelError(f"`num_kv_shared_layers: {n_shared}` must leave each kind of layer one with keys")
    return tuple(last_of_kind[window] for window in windows[first_borrower:])


def _heads_by_kind(config: Fields, windows: Windows) -> dict[int | None, tuple[int, int]]:
    """The number of key heads and their width. A config gives those of full layers in one of two ways."""
    if "per_layer_config" in config:
        changes = {int(layer): fields for layer, fields in (config["per_layer_config"] or {}).items()}
    else:
        full = {"head_dim": config["global_head_dim"]}
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            full["num_key_value_heads"] = config["num_global_key_value_heads"]
        changes = {layer: full for layer, window in enumerate(windows) if not window}

    by_kind: dict[int | None, tuple[int, int]] = {}
    for layer, window in enumerate(windows):
        unknown = set(changes.get(layer, {})) - {"head_dim", "num_key_value_heads"}
        if unknown:
            raise ModelError(f"`per_layer_config` changes `{min(unknown)}`, which is not supported")
        own = config | changes.get(layer, {})
        n_kv_heads = require_count("num_key_value_heads", own["num_key_value_heads"])
        head_dim = require_count("head_dim", own["head_dim"])
        if config["num_attention_heads"] % n_kv_heads or head_dim % 2:
            raise ModelError("the key heads must divide the query heads, and `head_dim` must be even")
        if by_kind.setdefault(window, (n_kv_heads, head_dim)) != (n_kv_heads, head_dim):
            raise ModelError("`per_layer_config` must give the same heads to all layers of one kind")
    return by_kind


def _layer_shapes(
    config: Fields, windows: Windows, details: Details, moe: MoeArgs | None
) -> tuple[LayerShape, ...]:
    dim = config["hidden_size"]
    heads = _heads_by_kind(config, windows)
    routed_width = moe.hidden_dim * moe.num_experts_per_tok if moe else 0
    more_kept = 0
    if details.per_layer_dim:
        more_kept += 2 * dim + 2 * details.per_layer_dim
    if moe:
        more_kept += 4 * dim
    shapes = []
    for layer, window in enumerate(windows):
        n_kv_heads, head_dim = heads[window]
        lent = 2 * n_kv_heads * head_dim if layer in details.lenders else 0
        shape = LayerShape(
            config["num_attention_heads"],
            n_kv_heads,
            head_dim,
            details.dense_widths[layer] + routed_width,
            more_kept=more_kept,
            more_products=2 * dim,  # the inputs of the norms after the branches
            more_inputs=details.per_layer_dim + lent,
        )
        shapes.append(shape)
    return tuple(shapes)


def ignores(key: str, args: ModelArgs) -> bool:
    """The published files hold matrices for keys and values even in the layers that borrow theirs."""
    found = re.search(r"\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.", key)
    return found is not None and args.n_layers - args.n_kv_shared_layers <= int(found[1]) < args.n_layers


FAMILY = Family(
    "Gemma4ForCausalLM",
    DEFAULTS,
    read,
    network=Gemma4,
    own_keys=("hidden_act", "use_bidirectional_attention", "per_layer_config"),
    splits=("cp_degree",),
    ignores=ignores,
)
