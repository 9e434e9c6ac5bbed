"""Layers that the families with their own blocks share. They have Hugging Face's names."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..args import ModelArgs
from ..attention import Attend
from ..rope import Rotation
from ..transformer import Block


class FloatNorm(nn.Module):
    """An RMSNorm that multiplies by its weight in fp32, and only then casts back to the input's dtype."""

    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(dim))

    def gain(self) -> Tensor:
        return self.weight.float()

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.gain(), self.eps).to(x.dtype)


class OffsetNorm(FloatNorm):
    """An RMSNorm that multiplies by `1 + weight`."""

    def gain(self) -> Tensor:
        return 1 + self.weight.float()


class GatedFeedForward(nn.Module):
    def __init__(self, dim: int, hidden_dim: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.activation = activation
        self.gate_proj = nn.Linear(dim, hidden_dim, bias=False)
        self.up_proj = nn.Linear(dim, hidden_dim, bias=False)
        self.down_proj = nn.Linear(hidden_dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class AttentionProjections(nn.Module):
    """The q, k, v and output projections. A family's subclass adds `forward` and any norms."""

    def __init__(self, args: ModelArgs, query_copies: int = 1) -> None:
        super().__init__()
        self.head_dim = args.head_dim
        self.q_proj = nn.Linear(args.dim, query_copies * args.n_heads * args.head_dim, bias=args.qkv_bias)
        self.k_proj = nn.Linear(args.dim, args.n_kv_heads * args.head_dim, bias=args.qkv_bias)
        self.v_proj = nn.Linear(args.dim, args.n_kv_heads * args.head_dim, bias=args.qkv_bias)
        self.o_proj = nn.Linear(args.n_heads * args.head_dim, args.dim, bias=args.out_bias)

    def heads(self, x: Tensor) -> list[Tensor]:
        """Queries, keys and values, each (tokens, heads, head_dim)."""
        return [
            proj(x).unflatten(-1, (-1, self.head_dim)) for proj in (self.q_proj, self.k_proj, self.v_proj)
        ]


class PreNormBlock(Block):
    """A pre-norm block. A subclass's `__init__` creates these four modules, in their stored order."""

    input_layernorm: nn.Module
    self_attn: nn.Module
    post_attention_layernorm: nn.Module
    mlp: nn.Module

    def mix(self, x: Tensor, rotation: Rotation | None, attend: Attend) -> Tensor:
        return x + self.self_attn(self.input_layernorm(x), rotation, attend)

    def feed(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.post_attention_layernorm(x))
