"""Qwen3.5, 3.6 and 3.8: linear layers among gated attention, whose heads rotate only in part."""

from model.args import LayerShape, ModelError, refuse_fields, require_count
from model.blocks.qwen3_5 import Details, Qwen35
from model.families.family import Family, Fields, read_rope
from model.recurrent.sizes import DeltaNetArgs

DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
# An image's tokens have three positions. Text has the same one thrice, which leaves the plain rotation.
FOR_IMAGES = ("mrope_section", "mrope_interleaved")


def read(config: Fields) -> Fields:
    return read_with(config, require_count("intermediate_size", config["intermediate_size"]))


def read_with(config: Fields, hidden_dim: int) -> Fields:
    """`hidden_dim` is the feed-forward width that one token passes through."""
    # transformers ignores these two, and other servers do not.
    refuse_fields(config, {"attn_output_gate": True})
    if config.get("output_gate_type") != "swish":
        refuse_fields(config, {"output_gate_type": "silu"})

    require_count("head_dim", config["head_dim"])
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {"rope_theta": config["rope_theta"]} | {key: given[key] for key in given if key not in FOR_IMAGES}
    share = rope.pop("partial_rotary_factor", config["partial_rotary_factor"])
    rotary_dim = int(config["head_dim"] * share)
    if rotary_dim % 2 or not 0 < rotary_dim <= config["head_dim"]:
        raise ModelError(f"`partial_rotary_factor: {share}` must leave an even part of `head_dim` to rotate")

    delta_net = _read_delta_net(config)
    full = _full_shape(config, hidden_dim)
    linear = _linear_shape(delta_net, hidden_dim)
    shapes = tuple(full if attends else linear for attends in _read_attends(config))
    return {
        "windows": (None,) * len(shapes),
        "rope": read_rope(config, rope),
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
        "own_blocks": True,
        "layer_shapes": shapes,
        "details": Details(delta_net, rotary_dim),
    }


def _read_attends(config: Fields) -> list[bool]:
    kinds = config.get("layer_types")
    if kinds is None:
        interval = require_count("full_attention_interval", config["full_attention_interval"])
        return [(layer + 1) % interval == 0 for layer in range(config["num_hidden_layers"])]
    unknown = set(kinds) - {"full_attention", "linear_attention"}
    if unknown:
        raise ModelError(f"`layer_types` holds {sorted(unknown)}, which is not supported")
    return [kind == "full_attention" for kind in kinds]


def _read_delta_net(config: Fields) -> DeltaNetArgs:
    def count(key: str) -> int:
        return require_count(key, config[key])

    args = DeltaNetArgs(
        key_heads=count("linear_num_key_heads"),
        key_dim=count("linear_key_head_dim"),
        value_heads=count("linear_num_value_heads"),
        value_dim=count("linear_value_head_dim"),
        conv_width=count("linear_conv_kernel_dim"),
    )
    if args.value_heads % args.key_heads:
        raise ModelError("`linear_num_key_heads` must divide `linear_num_value_heads`")
    return args


def _full_shape(config: Fields, hidden_dim: int) -> LayerShape:
    heads = config["num_attention_heads"]
    key_heads = require_count("num_key_value_heads", config["num_key_value_heads"])
    head_dim = config["head_dim"]
    queries = heads * head_dim
    return LayerShape(
        heads,
        key_heads,
        head_dim,
        hidden_dim,
        more_products=queries,  # the gate
        more_kept=3 * queries + 2 * key_heads * head_dim,  # the gate's steps, and the heads' norms
        more_in_full=queries,
    )


def _linear_shape(args: DeltaNetArgs, hidden_dim: int) -> LayerShape:
    values = args.value_heads * args.value_dim
    return LayerShape(
        args.value_heads,
        args.key_heads,
        args.value_dim,
        hidden_dim,
        attends=False,
        more_products=values,  # the gate
        more_kept=2 * args.channels - values,  # the convolution's output, and its activation
        more_uncompiled=values,
        more_in_full=args.channels + values,
    )


FAMILY = Family(
    "Qwen3_5ForCausalLM",
    DEFAULTS,
    read,
    network=Qwen35,
    own_keys=("partial_rotary_factor",),
    splits=("pp_degree",),
    ignores=lambda key, args: key.startswith(("mtp.", "model.visual.")),  # mtp drafts tokens for a server
)
