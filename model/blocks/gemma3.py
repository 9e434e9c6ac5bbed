"""Gemma 3's blocks: a norm before and after each branch, and a rotation for each kind of layer."""

from torch import Tensor, nn

from model.args import ModelArgs
from model.attention import Attend, Layout
from model.blocks.feed_forward import GatedFeedForward
from model.blocks.gemma import attend_by_token, gelu, scaled
from model.blocks.norms import OffsetNorm
from model.rope import Rotation, rotate, rotation_at
from model.transformer import Transformer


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
