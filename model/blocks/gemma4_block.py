"""A block of Gemma 4. Which of its parts exist differs from model to model, and from layer to layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.args import ModelArgs, MoeArgs
from model.attention import Attend
from model.blocks.experts import FusedExperts
from model.blocks.feed_forward import GatedFeedForward
from model.blocks.gemma import attend_by_token, gelu
from model.rope import Rotation, rotate

KeysAndValues = tuple[Tensor, Tensor]  # normed and rotated, each (tokens, heads, head_dim)


class Attention(nn.Module):
    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        shape = args.shape_of(layer)
        self.head_dim = shape.head_dim
        self.eps = args.norm_eps
        self.q_proj = nn.Linear(args.dim, shape.n_heads * shape.head_dim, bias=args.qkv_bias)
        self.q_norm = nn.RMSNorm(shape.head_dim, args.norm_eps)
        if layer < args.n_layers - args.n_kv_shared_layers:
            width = shape.n_kv_heads * shape.head_dim
            self.k_proj = nn.Linear(args.dim, width, bias=args.qkv_bias)
            self.k_norm = nn.RMSNorm(shape.head_dim, args.norm_eps)
            keys_are_values = args.details.full_keys_are_values and not args.windows[layer]
            self.v_proj = None if keys_are_values else nn.Linear(args.dim, width, bias=args.qkv_bias)
        self.o_proj = nn.Linear(shape.n_heads * shape.head_dim, args.dim, bias=args.out_bias)

    def keys_and_values(self, x: Tensor, rotation: Rotation) -> KeysAndValues:
        k = self.k_proj(x).unflatten(-1, (-1, self.head_dim))
        v = k if self.v_proj is None else self.v_proj(x).unflatten(-1, (-1, self.head_dim))
        return rotate(self.k_norm(k), rotation), F.rms_norm(v, (self.head_dim,), eps=self.eps)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend, kv: KeysAndValues) -> Tensor:
        q = self.q_proj(x).unflatten(-1, (-1, self.head_dim))
        q = rotate(self.q_norm(q), rotation)
        return self.o_proj(attend_by_token(attend, q, *kv, scale=1))


class Router(nn.Module):
    def __init__(self, dim: int, eps: float, moe: MoeArgs) -> None:
        super().__init__()
        self.eps = eps
        self.per_token = moe.num_experts_per_tok
        self.scale = nn.Parameter(torch.empty(dim))
        self.proj = nn.Linear(dim, moe.num_experts, bias=False)
        self.per_expert_scale = nn.Parameter(torch.empty(moe.num_experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The chosen experts' weights, and their numbers: each (tokens, per_token)."""
        dim = x.size(-1)
        logits = self.proj(F.rms_norm(x, (dim,), eps=self.eps) * self.scale * dim**-0.5)
        best, chosen = logits.float().topk(self.per_token)
        weights = best.softmax(-1) * self.per_expert_scale[chosen]
        return weights.to(x.dtype), chosen


class Block(nn.Module):
    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()

        def norm() -> nn.Module:
            return nn.RMSNorm(args.dim, args.norm_eps)

        self.lends_kv = layer in args.details.lenders
        self.input_layernorm = norm()
        self.self_attn = Attention(args, layer)
        self.post_attention_layernorm = norm()
        self.pre_feedforward_layernorm = norm()
        self.mlp = GatedFeedForward(args.dim, args.details.dense_widths[layer], gelu)
        self.post_feedforward_layernorm = norm()
        self.layer_scalar = nn.Parameter(torch.empty(1), requires_grad=False)  # stored, but never trained

        self.has_experts = args.moe is not None
        if args.moe:
            self.router = Router(args.dim, args.norm_eps, args.moe)
            self.pre_feedforward_layernorm_2 = norm()
            self.experts = FusedExperts(args.dim, args.moe, gelu)
            self.post_feedforward_layernorm_1 = norm()
            self.post_feedforward_layernorm_2 = norm()
        if args.details.per_layer_dim:
            self.per_layer_input_gate = nn.Linear(args.dim, args.details.per_layer_dim, bias=False)
            self.per_layer_projection = nn.Linear(args.details.per_layer_dim, args.dim, bias=False)
            self.post_per_layer_input_norm = norm()

    def forward(
        self,
        x: Tensor,
        rotation: Rotation,
        attend: Attend,
        rows: Tensor | None,
        borrowed: KeysAndValues | None = None,
        per_layer_input: Tensor | None = None,
    ) -> tuple[Tensor, KeysAndValues | None]:
        """Shared keys and values leave as results and arrive as arguments. Kept anywhere else, they would
        lose their gradient when a block is computed again.
        """
        x, lent = self.mix(x, rotation, attend, borrowed)
        inputs = [x] if per_layer_input is None else [x, per_layer_input]
        if rows is not None:
            inputs = [tensor[rows] for tensor in inputs]
        return self.feed(*inputs), lent

    def mix(
        self, x: Tensor, rotation: Rotation, attend: Attend, borrowed: KeysAndValues | None
    ) -> tuple[Tensor, KeysAndValues | None]:
        normed = self.input_layernorm(x)
        kv = borrowed or self.self_attn.keys_and_values(normed, rotation)
        mixed = self.self_attn(normed, rotation, attend, kv)
        return x + self.post_attention_layernorm(mixed), kv if self.lends_kv else None

    def feed(self, x: Tensor, per_layer_input: Tensor | None = None) -> Tensor:
        fed = self.mlp(self.pre_feedforward_layernorm(x))
        if self.has_experts:
            routed = self.experts(self.pre_feedforward_layernorm_2(x), *self.router(x))
            fed = self.post_feedforward_layernorm_1(fed) + self.post_feedforward_layernorm_2(routed)
        x = x + self.post_feedforward_layernorm(fed)
        if per_layer_input is not None:
            gated = gelu(self.per_layer_input_gate(x)) * per_layer_input
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return x * self.layer_scalar
