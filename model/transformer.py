"""The decoder. Tokens are flat: (tokens, dim), with no batch axis."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .args import ModelArgs
from .attention import Attend, Layout, attend_by_token, lay_out
from .moe import MoeLayer
from .rope import Rotation, rotate, rotation_at
from .table import Table, logits_of, look_up


class Attention(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.head_dim = args.head_dim
        self.wq = nn.Linear(args.dim, args.n_heads * args.head_dim, bias=args.qkv_bias)
        self.wk = nn.Linear(args.dim, args.n_kv_heads * args.head_dim, bias=args.qkv_bias)
        self.wv = nn.Linear(args.dim, args.n_kv_heads * args.head_dim, bias=args.qkv_bias)
        self.wo = nn.Linear(args.n_heads * args.head_dim, args.dim, bias=args.out_bias)
        self.q_norm = nn.RMSNorm(args.head_dim, args.norm_eps) if args.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(args.head_dim, args.norm_eps) if args.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rotation: Rotation | None, attend: Attend) -> Tensor:
        return self.wo(self.mix_heads(self.wq(x), self.wk(x), self.wv(x), rotation, attend))

    def mix_heads(self, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None, attend: Attend) -> Tensor:
        """QK norm, RoPE and attention, between the projections. Tensors are (tokens, heads x head_dim)."""
        q, k, v = (heads.unflatten(-1, (-1, self.head_dim)) for heads in (q, k, v))
        q, k = self.q_norm(q), self.k_norm(k)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        return attend_by_token(attend, q, k, v).flatten(1)


class FeedForward(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.w1 = nn.Linear(args.dim, args.hidden_dim, bias=args.mlp_bias)
        self.w2 = nn.Linear(args.hidden_dim, args.dim, bias=args.mlp_bias)
        self.w3 = nn.Linear(args.dim, args.hidden_dim, bias=args.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    """A layer in two halves, so that each can be compiled, fused or recomputed separately."""

    def forward(self, x: Tensor, rotation: Rotation | None, attend: Attend, rows: Tensor | None) -> Tensor:
        """Returns the hidden states of the tokens that `rows` indexes, or of all tokens if it is None."""
        x = self.mix(x, rotation, attend)
        return self.feed(x if rows is None else x[rows])

    def mix(self, x: Tensor, rotation: Rotation | None, attend: Attend) -> Tensor:
        """The attention half, with its residual: the only place where tokens see each other."""
        raise NotImplementedError

    def feed(self, x: Tensor) -> Tensor:
        """The feed-forward half. It treats each token alone, so it can be given any subset of the tokens."""
        raise NotImplementedError


class PlainBlock(Block):
    """Llama's block, with Mistral's parameter names.

    A subclass must not override `mix` or `feed`: fused LoRA (`fuse` in finetune/build/speedups.py) replaces
    both, and skips `Attention.forward` and `FeedForward.forward`. It still calls `Attention.mix_heads`.
    """

    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(args.dim, args.norm_eps)
        self.attention = Attention(args)
        self.ffn_norm = nn.RMSNorm(args.dim, args.norm_eps)
        moe = args.moe if args.has_experts(layer) else None
        self.feed_forward = MoeLayer(args.dim, moe) if moe else FeedForward(args)

    def mix(self, x: Tensor, rotation: Rotation | None, attend: Attend) -> Tensor:
        return x + self.attention(self.attention_norm(x), rotation, attend)

    def feed(self, x: Tensor) -> Tensor:
        return x + self.feed_forward(self.ffn_norm(x))


class TokenTable(nn.Module):
    """The embedding or the output head: a (vocabulary, dim) matrix, which calling the module returns."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(args.vocab_size, args.dim))

    def forward(self) -> Tensor:
        return self.weight


class Transformer(nn.Module):
    """The decoder-only language model. Families in model/families/ subclass it to use other blocks."""

    block_class: Callable[[ModelArgs, int], nn.Module] = PlainBlock
    norm_class: Callable[[int, float], nn.Module] = nn.RMSNorm

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        self.tok_embeddings = TokenTable(args)
        self.layers = nn.ModuleList(self.block_class(args, layer) for layer in range(args.n_layers))
        self.norm = self.norm_class(args.dim, args.norm_eps)
        self.output = None if args.tied_embeddings else TokenTable(args)

    def forward(
        self,
        input_ids: Tensor,
        seqlens: Sequence[int] | None = None,
        *,
        layout: Layout | None = None,
        rows: Tensor | None = None,
        head: Callable[[Tensor, Table], Tensor] = logits_of,
        layers: range | None = None,
        states: Tensor | None = None,
    ) -> Tensor:
        """Logits for samples packed end to end (`seqlens`), or arranged in any other `layout`.

        `rows` picks the tokens whose output is wanted. `head` takes their final hidden states and the
        output matrix, which lets a loss be computed without holding every logit.

        A pipeline stage runs only its `layers`. Every stage but the first starts from the `states` of the
        stage before, and every stage but the last returns hidden states instead of logits.
        """
        layers = layers or range(self.args.n_layers)
        embeddings = self.tok_embeddings()
        x = self.embed(input_ids, embeddings) if states is None else states
        layout = layout or self.packed_layout(x, seqlens)
        x = self.run_layers(layers, layout.with_images(x) if states is None else x, layout, rows)
        if layers.stop < self.args.n_layers:
            return x
        return head(self.norm(x), embeddings if self.output is None else self.output())

    def embed(self, input_ids: Tensor, table: Table) -> Tensor:
        return look_up(input_ids, table)

    def rotations(self, positions: Tensor, dtype: torch.dtype) -> Sequence[Any]:
        """Each layer's `rotation` argument: RoPE's cos and sin, or None for a layer without RoPE."""
        rotation = rotation_at(positions, self.args.rope, self.args.head_dim, dtype)
        return [
            None if layer in self.args.no_rope_layers else rotation for layer in range(self.args.n_layers)
        ]

    def packed_layout(self, x: Tensor, seqlens: Sequence[int] | None) -> Layout:
        seqlens = [len(x)] if seqlens is None else seqlens
        if sum(seqlens) != len(x):
            raise ValueError(f"seqlens add up to {sum(seqlens)}, but there are {len(x)} tokens")
        positions = np.concatenate([np.arange(length) for length in seqlens])
        return lay_out(positions, self.args.windows, x.device, x.dtype)

    def run_layers(self, layers: range, x: Tensor, layout: Layout, rows: Tensor | None) -> Tensor:
        """Runs the blocks in `layers`. Only the model's last block drops the tokens outside `rows`."""
        rotations = self.rotations(layout.positions, x.dtype)
        for layer in layers:
            own_rows = rows if layer == self.args.n_layers - 1 else None
            x = self.layers[layer](x, rotations[layer], layout.attend[layer], own_rows)
        return x
