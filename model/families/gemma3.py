"""Gemma 3: norms before and after attention and the MLP, and five sliding-window layers per full one."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..args import LayerShape, ModelArgs, ModelError, RopeArgs, refuse_fields, require_count
from ..attention import Attend, attend_by_token
from ..rope import Rotation, rotate, rotation_at
from ..table import Table, look_up
from ..transformer import Block, Transformer
from .family import Family, Fields, attention_biases, read_rope, windows_by_layer
from .layers import AttentionProjections, GatedFeedForward, OffsetNorm

# The larger models' configs omit every key whose value equals the default here.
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
    "final_logit_softcapping": None,  # transformers applies it in text-only models, not multimodal ones
}


@dataclass(frozen=True)
class Details:
    sliding_rope: RopeArgs
    attention_scale: float


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def scaled(embedded: Tensor, factor: float) -> Tensor:
    """Multiplies by `factor`, first rounded to the weights' dtype, as it was when Gemma was trained."""
    return embedded * embedded.new_full((), factor)


def attend_scaled(attend: Attend, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Attention with scores times `scale`. `q` is rescaled to cancel the kernels' 1 / sqrt(head_dim)."""
    return attend_by_token(attend, q * (scale * q.size(-1) ** 0.5), k, v).flatten(1)


class Attention(AttentionProjections):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__(args)
        self.scale = args.details.attention_scale
        self.q_norm = OffsetNorm(args.head_dim, args.norm_eps)
        self.k_norm = OffsetNorm(args.head_dim, args.norm_eps)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        q, k, v = self.heads(x)
        q, k = rotate(self.q_norm(q), rotation), rotate(self.k_norm(k), rotation)
        return self.o_proj(attend_scaled(attend, q, k, v, self.scale))


class Gemma3Block(Block):
    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        self.input_layernorm = OffsetNorm(args.dim, args.norm_eps)
        self.self_attn = Attention(args)
        self.post_attention_layernorm = OffsetNorm(args.dim, args.norm_eps)
        self.pre_feedforward_layernorm = OffsetNorm(args.dim, args.norm_eps)
        self.mlp = GatedFeedForward(args.dim, args.hidden_dim, gelu)
        self.post_feedforward_layernorm = OffsetNorm(args.dim, args.norm_eps)

    def mix(self, x: Tensor, rotation: Rotation | None, attend: Attend) -> Tensor:
        return x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), rotation, attend))

    def feed(self, x: Tensor) -> Tensor:
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Gemma3(Transformer):
    block_class = Gemma3Block
    norm_class = OffsetNorm

    def embed(self, input_ids: Tensor, table: Table) -> Tensor:
        return scaled(look_up(input_ids, table), self.args.dim**0.5)

    def rotations(self, positions: Tensor, dtype: torch.dtype) -> Sequence[Rotation]:
        full = rotation_at(positions, self.args.rope, self.args.head_dim, dtype)
        sliding = rotation_at(positions, self.args.details.sliding_rope, self.args.head_dim, dtype)
        return [sliding if window else full for window in self.args.windows]


def rope_settings_by_kind(config: Fields) -> tuple[Fields, Fields]:
    """The RoPE settings of the sliding-window layers, and those of the full-attention layers."""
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
        more_products=2 * config["hidden_size"],  # the inputs of the norms after attention and the MLP
    )
    return {
        "windows": windows_by_layer(config, window, slides=lambda layer: (layer + 1) % pattern != 0),
        "rope": read_rope(config, full),
        **attention_biases(config),
        "qk_norm": True,
        "own_blocks": True,
        "layer_shapes": (shape,) * config["num_hidden_layers"],
        "fits_float16": False,
        "two_way_layers": tuple(range(config["num_hidden_layers"])),
        "details": Details(read_rope(config, sliding), scalar**-0.5),
    }


GEMMA3 = Family(
    "Gemma3ForCausalLM",
    DEFAULTS,
    read,
    network=Gemma3,
    own_keys=("hidden_act",),  # accepted and ignored, as `hidden_activation` sets the activation
    splits=("cp_degree", "pp_degree"),
)
