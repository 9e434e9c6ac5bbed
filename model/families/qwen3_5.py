"""Qwen3.5, 3.6 and 3.8: linear attention (Gated DeltaNet) among gated attention, and optionally experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..args import LayerShape, ModelArgs, ModelError, MoeArgs, refuse_fields, require_count
from ..attention import Attend, Layout, attend_by_token
from ..moe import FusedExperts, route
from ..recurrent.forest import Forest, Recurrence
from ..recurrent.plain import DeltaNetArgs, Inputs
from ..rope import Rotation, rotate_start, rotation_at
from ..transformer import Transformer
from .family import Family, Fields, attention_biases, read_rope, rope_settings
from .layers import AttentionProjections, FloatNorm, GatedFeedForward, OffsetNorm, PreNormBlock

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
MOE_DEFAULTS = DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
# M-RoPE gives image tokens three positions. For text all three are equal, which is plain RoPE.
FOR_IMAGES = ("mrope_section", "mrope_interleaved")
MROPE_SECTION = (11, 11, 10)  # transformers' default


@dataclass(frozen=True)
class Details:
    delta_net: DeltaNetArgs
    rotary_dim: int  # how many leading dimensions of each head RoPE rotates


class Taps(nn.Module):
    """The weights of a depthwise causal convolution. Calling the module gives them as (width, channels)."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width))

    def forward(self) -> Tensor:
        return self.weight.squeeze(1).T.contiguous()


class GatedDeltaNet(nn.Module):
    """Linear attention: it keeps a recurrent state of fixed size, where softmax attention keeps every key."""

    def __init__(self, dim: int, args: DeltaNetArgs, norm_eps: float) -> None:
        super().__init__()
        self.args = args
        keys = args.key_heads * args.key_dim
        values = args.value_heads * args.value_dim
        self.widths = [keys, keys, values]
        self.in_proj_qkv = nn.Linear(dim, args.channels, bias=False)
        self.in_proj_z = nn.Linear(dim, values, bias=False)
        self.in_proj_b = nn.Linear(dim, args.value_heads, bias=False)
        self.in_proj_a = nn.Linear(dim, args.value_heads, bias=False)
        self.conv1d = Taps(args.channels, args.conv_width)
        self.A_log = nn.Parameter(torch.empty(args.value_heads))
        self.dt_bias = nn.Parameter(torch.empty(args.value_heads))
        self.norm = FloatNorm(args.value_dim, norm_eps)
        self.out_proj = nn.Linear(values, dim, bias=False)

    def forward(self, x: Tensor, recurrence: Recurrence) -> Tensor:
        q, k, v = F.silu(recurrence.convolve(self.in_proj_qkv(x), self.conv1d())).split(self.widths, -1)
        q, k = (heads.unflatten(-1, (-1, self.args.key_dim)) for heads in (q, k))
        v = v.unflatten(-1, (-1, self.args.value_dim))
        beta = self.in_proj_b(x).sigmoid()
        # In fp32: a slow head's decay would round to one in 16 bits, and the rate can overflow fp16.
        g = -self.A_log.float().exp() * F.softplus(self.in_proj_a(x).float() + self.dt_bias.float())
        mixed = self.norm(recurrence.delta_rule(Inputs(q, k, v, g, beta)))
        return self.out_proj(mixed.flatten(1) * F.silu(self.in_proj_z(x)))


class GatedAttention(AttentionProjections):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__(args, query_copies=2)
        self.q_norm = OffsetNorm(args.head_dim, args.norm_eps)
        self.k_norm = OffsetNorm(args.head_dim, args.norm_eps)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        q, k, v = self.heads(x)
        q, gate = q.unflatten(1, (-1, 2)).unbind(2)  # q_proj gives each head a query and then a gate
        q, k = rotate_start(self.q_norm(q), rotation), rotate_start(self.k_norm(k), rotation)
        return self.o_proj((attend_by_token(attend, q, k, v) * gate.sigmoid()).flatten(1))


class SharedAndRouted(nn.Module):
    def __init__(self, dim: int, shared_dim: int, moe: MoeArgs) -> None:
        super().__init__()
        self.moe = moe
        self.gate = nn.Linear(dim, moe.num_experts, bias=False)
        self.experts = FusedExperts(dim, moe, F.silu)
        self.shared_expert = GatedFeedForward(dim, shared_dim, F.silu)
        self.shared_expert_gate = nn.Linear(dim, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        routed = self.experts(x, *route(self.gate(x), self.moe))
        return routed + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)


class Qwen35Block(PreNormBlock):
    """Gated or linear attention, then an MLP or experts. For linear attention, `attend` is a Recurrence."""

    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        self.attends = args.shape_of(layer).attends
        self.input_layernorm = OffsetNorm(args.dim, args.norm_eps)
        if self.attends:
            self.self_attn = GatedAttention(args)
        else:
            self.linear_attn = GatedDeltaNet(args.dim, args.details.delta_net, args.norm_eps)
        self.post_attention_layernorm = OffsetNorm(args.dim, args.norm_eps)
        if args.moe:
            self.mlp = SharedAndRouted(args.dim, args.hidden_dim, args.moe)
        else:
            self.mlp = GatedFeedForward(args.dim, args.hidden_dim, F.silu)

    def mix(self, x: Tensor, rotation: Rotation | None, attend: Any) -> Tensor:
        if self.attends:
            return super().mix(x, rotation, attend)
        return x + self.linear_attn(self.input_layernorm(x), attend)


class Qwen35(Transformer):
    block_class = Qwen35Block
    norm_class = OffsetNorm

    def rotations(self, positions: Tensor, dtype: torch.dtype) -> Sequence[Rotation | None]:
        rotation = rotation_at(positions, self.args.rope, self.args.details.rotary_dim, dtype)
        return [rotation if shape.attends else None for shape in self.args.layer_shapes]

    def run_layers(self, layers: range, x: Tensor, layout: Layout, rows: Tensor | None) -> Tensor:
        if layout.forest is not None:  # when decoding, the cache has already supplied each Recurrence
            forest: Any = Forest(layout.forest, self.args.details.delta_net.conv_width, x.device)
            linear = self.args.linear_layers
            attend = [forest if layer in linear else own for layer, own in enumerate(layout.attend)]
            layout = replace(layout, attend=attend)
        if layout.images:
            layout = replace(layout, positions=self._by_pair(layout.positions, layout.images.cells))
        return super().run_layers(layers, x, layout, rows)

    def _by_pair(self, positions: Tensor, cells: Tensor) -> Tensor:
        """M-RoPE's (tokens, pairs). In each three pairs, the second adds the row, the third the column."""
        by_pair = positions[:, None].repeat(1, self.args.details.rotary_dim // 2)
        for axis, count in enumerate(self.args.mrope_pairs):
            by_pair[:, 1 + axis : 3 * count : 3] += cells[:, axis, None]
        return by_pair


def read(config: Fields) -> Fields:
    return _read_layers(config, require_count("intermediate_size", config["intermediate_size"]))


def _read_moe(config: Fields) -> Fields:
    """Reads a config with experts. The `hidden_dim` returned is the width of the shared expert."""
    refuse_fields(config, {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1})
    moe = MoeArgs(
        num_experts=require_count("num_experts", config["num_experts"]),
        num_experts_per_tok=config["num_experts_per_tok"],
        hidden_dim=require_count("moe_intermediate_size", config["moe_intermediate_size"]),
    )
    shared_dim = require_count("shared_expert_intermediate_size", config["shared_expert_intermediate_size"])
    fields = _read_layers(config, shared_dim + moe.num_experts_per_tok * moe.hidden_dim)
    return fields | {"hidden_dim": shared_dim, "moe": moe}


def _read_layers(config: Fields, hidden_dim: int) -> Fields:
    """`hidden_dim` is the feed-forward width that one token passes through."""
    # transformers ignores these two keys but inference servers obey them, so other values are refused.
    refuse_fields(config, {"attn_output_gate": True})
    if config.get("output_gate_type") != "swish":
        refuse_fields(config, {"output_gate_type": "silu"})

    require_count("head_dim", config["head_dim"])
    given = rope_settings(config)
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
        **attention_biases(config),
        "own_blocks": True,
        "layer_shapes": shapes,
        "mrope_pairs": tuple(given.get("mrope_section") or MROPE_SECTION)[1:3],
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
        more_products=queries,  # the output gate, which q_proj computes beside the queries
        more_kept=3 * queries + 2 * key_heads * head_dim,  # the gate's intermediates, and the QK norms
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
        more_products=values,  # the output gate, from in_proj_z
        more_kept=2 * args.channels - values,  # the convolution's output, and its activation
        more_uncompiled=values,
        more_in_full=args.channels + values,
    )


QWEN3_5 = Family(
    "Qwen3_5ForCausalLM",
    DEFAULTS,
    read,
    network=Qwen35,
    own_keys=("partial_rotary_factor",),
    splits=("pp_degree",),
    # `mtp.` is the multi-token prediction head, which only speculative decoding uses.
    ignores=lambda key, args: key.startswith(("mtp.", "model.visual.")),
)
QWEN3_5_MOE = replace(QWEN3_5, architecture="Qwen3_5MoeForCausalLM", defaults=MOE_DEFAULTS, read=_read_moe)
