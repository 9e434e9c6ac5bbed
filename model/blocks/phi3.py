"""Phi's blocks: Llama's, but projections that share an input are one matrix, and so take one adapter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.args import ModelArgs
from model.attention import Attend
from model.rope import Rotation, rotate, rotation_of
from model.transformer import Transformer


@dataclass(frozen=True)
class Rotary:
    divisors: tuple[float, ...]  # of the frequency of each pair that turns. LongRoPE's are not 1


def _rotate_first(heads: Tensor, rotation: Rotation) -> Tensor:
    """The rotation may be narrower than a head. The rest of the head stays as it is."""
    width = rotation[0].size(-1)
    if width == heads.size(-1):
        return rotate(heads, rotation)
    return torch.cat([rotate(heads[..., :width], rotation), heads[..., width:]], -1)


class Attention(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.head_dim = args.head_dim
        self.head_counts = [args.n_heads, args.n_kv_heads, args.n_kv_heads]
        self.qkv_proj = nn.Linear(args.dim, sum(self.head_counts) * args.head_dim, bias=False)
        self.o_proj = nn.Linear(args.n_heads * args.head_dim, args.dim, bias=False)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        q, k, v = self.qkv_proj(x).unflatten(-1, (-1, self.head_dim)).split(self.head_counts, 1)
        q, k = _rotate_first(q, rotation), _rotate_first(k, rotation)
        v = v.contiguous()  # as a view, it would keep the unrotated queries and keys for the backward pass
        q, k, v = (heads.transpose(0, 1)[None] for heads in (q, k, v))
        return self.o_proj(attend(q, k, v).squeeze(0).transpose(0, 1).flatten(1))


class FeedForward(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(args.dim, 2 * args.hidden_dim, bias=False)
        self.down_proj = nn.Linear(args.hidden_dim, args.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(args.dim, args.norm_eps)
        self.self_attn = Attention(args)
        self.post_attention_layernorm = nn.RMSNorm(args.dim, args.norm_eps)
        self.mlp = FeedForward(args)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend, rows: Tensor | None) -> Tensor:
        x = self.mix(x, rotation, attend)
        return self.feed(x if rows is None else x[rows])

    def mix(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        return x + self.self_attn(self.input_layernorm(x), rotation, attend)

    def feed(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.post_attention_layernorm(x))


class Phi3(Transformer):
    block_class = Block
    _frequencies: Tensor | None = None

    def forward(self, input_ids: Tensor, seqlens: Sequence[int] | None = None, **options: Any) -> Tensor:
        if options.get("layout") is None:  # whoever makes a layout has checked its samples
            longest = len(input_ids) if seqlens is None else max(seqlens)
            too_long = self.args.why_too_long(longest)
            if too_long:
                raise ValueError(f"A sample has {longest} tokens, {too_long}")
        return super().forward(input_ids, seqlens, **options)

    def rotation(self, positions: Tensor, dtype: torch.dtype) -> Any:
        # Made once, as a CUDA graph cannot copy from the host; and only now, when the device is known.
        if self._frequencies is None:
            divisors = torch.tensor(self.args.details.divisors, device=positions.device)
            pair = torch.arange(len(divisors), device=positions.device)
            self._frequencies = 1 / (divisors * self.args.rope.theta ** (pair / len(divisors)))
        return rotation_of(positions, self._frequencies, self.args.rope.attention_factor, dtype)
