"""Qwen3.5's network: linear layers among gated attention, and a shared expert beside the routed ones."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.args import ModelArgs, MoeArgs
from model.attention import Attend, Layout
from model.blocks.delta_net import GatedDeltaNet
from model.blocks.experts import FusedExperts
from model.blocks.feed_forward import GatedFeedForward
from model.blocks.norms import OffsetNorm
from model.recurrent.forest import Forest
from model.recurrent.sizes import DeltaNetArgs
from model.rope import Rotation, rotate, rotation_at
from model.transformer import Transformer


@dataclass(frozen=True)
class Details:
    delta_net: DeltaNetArgs
    rotary_dim: int  # the first so many numbers of a head rotate


class GatedAttention(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.head_dim = args.head_dim
        self.q_proj = nn.Linear(args.dim, 2 * args.n_heads * args.head_dim, bias=args.qkv_bias)
        self.k_proj = nn.Linear(args.dim, args.n_kv_heads * args.head_dim, bias=args.qkv_bias)
        self.v_proj = nn.Linear(args.dim, args.n_kv_heads * args.head_dim, bias=args.qkv_bias)
        self.o_proj = nn.Linear(args.n_heads * args.head_dim, args.dim, bias=args.out_bias)
        self.q_norm = OffsetNorm(args.head_dim, args.norm_eps)
        self.k_norm = OffsetNorm(args.head_dim, args.norm_eps)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        q, gate = self.q_proj(x).unflatten(-1, (-1, 2, self.head_dim)).unbind(2)  # each head has both
        k = self.k_proj(x).unflatten(-1, (-1, self.head_dim))
        v = self.v_proj(x).unflatten(-1, (-1, self.head_dim))
        q = _rotate_start(self.q_norm(q), rotation)
        k = _rotate_start(self.k_norm(k), rotation)
        q, k, v = (heads.transpose(0, 1)[None] for heads in (q, k, v))
        mixed = attend(q, k, v).squeeze(0).transpose(0, 1)
        return self.o_proj((mixed * gate.sigmoid()).flatten(1))


def _rotate_start(x: Tensor, rotation: Rotation) -> Tensor:
    rotary_dim = rotation[0].size(-1)
    start, rest = x.split([rotary_dim, x.size(-1) - rotary_dim], -1)
    return torch.cat([rotate(start, rotation), rest], -1)


class SharedAndRouted(nn.Module):
    def __init__(self, dim: int, shared_dim: int, moe: MoeArgs) -> None:
        super().__init__()
        self.per_token = moe.num_experts_per_tok
        self.gate = nn.Linear(dim, moe.num_experts, bias=False)
        self.experts = FusedExperts(dim, moe, F.silu)
        self.shared_expert = GatedFeedForward(dim, shared_dim, F.silu)
        self.shared_expert_gate = nn.Linear(dim, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = self.gate(x).float().softmax(-1).topk(self.per_token)
        routed = self.experts(x, weights / weights.sum(-1, keepdim=True), chosen)
        return routed + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)


class Block(nn.Module):
    """A linear layer's `attend` is a Recurrence."""

    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        self.attends = args.shape_of(layer).attends
        self.input_layernorm = OffsetNorm(args.dim, args.norm_eps)
        if self.attends:
            self.self_attn = GatedAttention(args)
        else:
            self.linear_attn = GatedDeltaNet(args.dim, args.details.delta_net, args.norm_eps)
        self.post_attention_layernorm = OffsetNorm(args.dim, args.norm_eps)
        self.mlp: nn.Module
        if args.moe:
            self.mlp = SharedAndRouted(args.dim, args.hidden_dim, args.moe)
        else:
            self.mlp = GatedFeedForward(args.dim, args.hidden_dim, F.silu)

    def forward(self, x: Tensor, rotation: Rotation | None, attend: Any, rows: Tensor | None) -> Tensor:
        x = self.mix(x, rotation, attend)
        return self.feed(x if rows is None else x[rows])

    def mix(self, x: Tensor, rotation: Rotation | None, attend: Any) -> Tensor:
        if self.attends:
            return x + self.self_attn(self.input_layernorm(x), rotation, attend)
        return x + self.linear_attn(self.input_layernorm(x), attend)

    def feed(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.post_attention_layernorm(x))


class Qwen35(Transformer):
    block_class = Block
    norm_class = OffsetNorm

    def run_layers(self, layers: range, x: Tensor, layout: Layout, rows: Tensor | None) -> Tensor:
        details: Details = self.args.details
        rotation = rotation_at(layout.positions, self.args.rope, details.rotary_dim, x.dtype)
        forest = None
        if layout.forest is not None:
            forest = Forest(layout.forest, details.delta_net.conv_width, x.device)
        for layer in layers:
            own_rows = rows if layer == self.args.n_layers - 1 else None
            if self.args.shape_of(layer).attends:
                x = self.layers[layer](x, rotation, layout.attend[layer], own_rows)
            else:  # a cache puts a Recurrence of its own in the layer's place
                x = self.layers[layer](x, None, forest or layout.attend[layer], own_rows)
        return x
