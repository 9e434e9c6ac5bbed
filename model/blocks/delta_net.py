"""Gated DeltaNet: a linear layer, which keeps a state of fixed size where attention keeps every key."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.blocks.norms import FloatNorm
from model.recurrent.forest import Recurrence
from model.recurrent.plain import Inputs
from model.recurrent.sizes import DeltaNetArgs


class Taps(nn.Module):
    """The weights of a causal convolution of each channel."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width))

    def forward(self) -> Tensor:
        return self.weight.squeeze(1).T.contiguous()


class GatedDeltaNet(nn.Module):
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
