"""Gemma 3."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from ..args import LayerShape, ModelArgs, ModelError, RopeArgs, refuse_fields, require_count
from ..attention import Attend, Layout
from ..rope import Rotation, rotate, rotation_at
from ..transformer import Transformer
from .family import Family, Fields, read_rope, windows_by_layer
from .layers import GatedFeedForward, OffsetNorm

# --- What the blocks of Gemma 3 and Gemma 4 have in common.


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def scaled(embedded: Tensor, factor: float) -> Tensor:
    """The factor is rounded to the weights' dtype first, as it was when the models were trained."""
    return embedded * embedded.new_full((), factor)


def attend_by_token(attend: Attend, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """From (tokens, heads, head_dim) to (tokens, heads x head_dim). The scores are multiplied by `scale`."""
    q = q * (scale * q.size(-1) ** 0.5)  # every kernel divides by that root
    q, k, v = (heads.transpose(0, 1)[None] for heads in (q, k, v))
    return attend(q, k, v).squeeze(0).transpose(0, 1).flatten(1)


# --- Gemma 3's blocks: a norm before and after each branch, and a rotation for each kind of layer.


class Attention(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.head_dim = args.head_dim
        self.scale = args.details.attention_scale
        self.q_proj = nn.Linear(args.dim, args.n_heads * args.head_dim, bias=args.qkv_bias)
        self.k_proj = nn.Linear(args.dim, args.n_kv_heads * args.head_dim, bias=args.qkv_bias)
        self.v_proj = nn.Linear(args.dim, args.n_kv_heads * args.head_dim, bias=args.qkv_bias)
        self.o_proj = nn.Linear(args.n_heads * args.head_dim, args.dim, bias=args.out_bias)
        self.q_norm = OffsetNorm(args.head_dim, args.norm_eps)
        self.k_norm = OffsetNorm(args.head_dim, args.norm_eps)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        heads = (-1, self.head_dim)
        q = rotate(self.q_norm(self.q_proj(x).unflatten(-1, heads)), rotation)
        k = rotate(self.k_norm(self.k_proj(x).unflatten(-1, heads)), rotation)
        v = self.v_proj(x).unflatten(-1, heads)
        return self.o_proj(attend_by_token(attend, q, k, v, self.scale))


class Block(nn.Module):
    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        self.input_layernorm = OffsetNorm(args.dim, args.norm_eps)
        self.self_attn = Attention(args)
        self.post_attention_layernorm = OffsetNorm(args.dim, args.norm_eps)
        self.pre_feedforward_layernorm = OffsetNorm(args.dim, args.norm_eps)
        self.mlp = GatedFeedForward(args.dim, args.hidden_dim, gelu)
        self.post_feedforward_layernorm = OffsetNorm(args.dim, args.norm_eps)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend, rows: Tensor | None) -> Tensor:
        x = self.mix(x, rotation, attend)
        return self.feed(x if rows is None else x[rows])

    def mix(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        mixed = self.self_attn(self.input_layernorm(x), rotation, attend)
        return x + self.post_attention_layernorm(mixed)

    def feed(self, x: Tensor) -> Tensor:
        fed = self.mlp(self.pre_feedforward_layernorm(x))
        return x + self.post_feedforward_layernorm(fed)


class Gemma3(Transformer):
    block_class = Block
    norm_class = OffsetNorm

    def run_layers(self, layers: range, x: Tensor, layout: Layout, rows: Tensor | None) -> Tensor:
        args = self.args
        if layers.start == 0:
            x = scaled(x, args.dim**0.5)
        full = rotation_at(layout.positions, args.rope, args.head_dim, x.dtype)
        sliding = rotation_at(layout.positions, args.details.sliding_rope, args.head_dim, x.dtype)
        for layer in layers:
            rotation = sliding if args.windows[layer] else full
            own_rows = rows if layer == args.n_layers - 1 else None
            x = self.layers[layer](x, rotation, layout.attend[layer], own_rows)
        return x


# --- Gemma 3: five layers with a window to each one without, and rotary settings for either kind.

# The larger models' configs leave out all that equals these.
DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
NEUTRAL_VALUES = {
    "hidden_activation": "gelu_pytorch_tanh",
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,  # transformers applies it to a bare model, but not to a wrapped one
}


@dataclass(frozen=True)
class Details:
    sliding_rope: RopeArgs
    attention_scale: float


def rope_settings_by_kind(config: Fields) -> tuple[Fields, Fields]:
    """Those of the sliding layers, and of the full ones."""
    given = config.get("rope_parameters") or {}
    unknown = set(given) - {"sliding_attention", "full_attention"}
    if unknown:
        raise ModelError(f"`rope_parameters` holds `{min(unknown)}`, where a kind of layer is expected")
    return given.get("sliding_attention") or {}, given.get("full_attention") or {}


def read(config: Fields) -> Fields:
    refuse_fields(config, NEUTRAL_VALUES)
    window = require_count("sliding_window", config["sliding_window"])
    pattern = config["sliding_window_pattern"]
    sliding, full = rope_settings_by_kind(config)
    sliding = {"rope_theta": config["rope_local_base_freq"]} | sliding
    full = {"rope_theta": config["rope_theta"]} | full | (config.get("rope_scaling") or {})
    scalar = require_count("query_pre_attn_scalar", config["query_pre_attn_scalar"])
    shape = LayerShape(
        config["num_attention_heads"],
        config["num_key_value_heads"],
        config["head_dim"],
        config["intermediate_size"],
        more_products=2 * config["hidden_size"],  # the inputs of the norms after the branches
    )
    return {
        "windows": windows_by_layer(config, window, slides=lambda layer: (layer + 1) % pattern != 0),
        "rope": read_rope(config, full),
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
        "qk_norm": True,
        "own_blocks": True,
        "layer_shapes": (shape,) * config["num_hidden_layers"],
        "fits_float16": False,
        "details": Details(read_rope(config, sliding), scalar**-0.5),
    }


GEMMA3 = Family(
    "Gemma3ForCausalLM",
    DEFAULTS,
    read,
    network=Gemma3,
    own_keys=("hidden_act",),  # some configs carry it, but `hidden_activation` decides
    splits=("cp_degree", "pp_degree"),
)
