"""Gemma 4's network: each layer gets an embedding of its own, and late layers borrow keys and values."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from model.args import ModelArgs
from model.attention import Attend, Layout
from model.blocks.gemma import scaled
from model.blocks.gemma4_block import Block, KeysAndValues
from model.rope import Rotation, rotation_at
from model.table import logits_of, look_up
from model.transformer import Transformer


class _ForRows(NamedTuple):
    """Attention for the queries of some `rows`. The kernels want a query for every token."""

    attend: Attend
    rows: Tensor
    query_of_token: Tensor  # which of the rows' queries each token takes

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _take(self.attend(_take(q, self.query_of_token), k, v), self.rows)


def _take(heads: Tensor, tokens: Tensor) -> Tensor:
    """Of (1, heads, tokens, head_dim). A token's heads stay side by side in memory."""
    return heads.transpose(1, 2).index_select(1, tokens).transpose(1, 2)


def _query_of_token(rows: Tensor, tokens: int) -> Tensor:
    """A row that recurs takes its last copy. An unwanted token takes any, and its result is dropped."""
    places = torch.arange(rows.size(0), device=rows.device)
    spread_out = torch.arange(tokens, device=rows.device) % rows.size(0)  # a GPU adds up like rows in turn
    return spread_out.scatter_reduce(0, rows, places, "amax", include_self=False)


class Gemma4(Transformer):
    block_class = Block

    def __init__(self, args: ModelArgs) -> None:
        super().__init__(args)
        details = args.details
        if details.per_layer_dim:
            width = args.n_layers * details.per_layer_dim
            self.embed_tokens_per_layer = nn.Embedding(details.per_layer_vocab_size, width)
            self.per_layer_model_projection = nn.Linear(args.dim, width, bias=False)
            self.per_layer_projection_norm = nn.RMSNorm(details.per_layer_dim, args.norm_eps)

    def forward(
        self,
        input_ids: Tensor,
        seqlens: Sequence[int] | None = None,
        *,
        layout: Layout | None = None,
        rows: Tensor | None = None,
        head: Callable[..., Tensor] = logits_of,
        layers: range | None = None,
        states: Tensor | None = None,
    ) -> Tensor:
        assert layers is None and states is None, "a pipeline's stages would have to pass keys and values"
        embeddings = self.tok_embeddings()
        x = scaled(look_up(input_ids, embeddings), self.args.dim**0.5)
        layout = layout or self.packed_layout(x, seqlens)
        x = self._run_blocks(x, self._per_layer_inputs(input_ids, x), layout, rows)
        table = embeddings if self.output is None else self.output()
        return head(self.norm(x), table, softcap=self.args.logit_softcap)

    def _per_layer_inputs(self, input_ids: Tensor, x: Tensor) -> Sequence[Tensor | None]:
        """For each layer, (tokens, per_layer_dim)."""
        width = self.args.details.per_layer_dim
        if not width:
            return [None] * self.args.n_layers
        projected = self.per_layer_model_projection(x).unflatten(-1, (-1, width)) * self.args.dim**-0.5
        projected = self.per_layer_projection_norm(projected)
        looked_up = scaled(self.embed_tokens_per_layer(input_ids), width**0.5)
        joined = (projected + looked_up.view_as(projected)) * 0.5**0.5
        return [part.clone() for part in joined.unbind(1)]  # a view would be compiled apart for its place

    def _rotation(self, positions: Tensor, layer: int, dtype: torch.dtype) -> Rotation:
        """Only the fastest pairs of a head may turn, at the speeds that they would have if all did."""
        details, head_dim = self.args.details, self.args.shape_of(layer).head_dim
        rope, share = details.sliding_rope if self.args.windows[layer] else details.full_rope
        cos, sin = rotation_at(positions, rope, head_dim, dtype)
        pair = torch.arange(head_dim, device=positions.device) % (head_dim // 2)
        turns = pair < int(share * head_dim // 2)
        return cos.where(turns, 1), sin.where(turns, 0)

    def _run_blocks(
        self, x: Tensor, per_layer_inputs: Sequence[Tensor | None], layout: Layout, rows: Tensor | None
    ) -> Tensor:
        """After the last layer that makes keys, no token needs another's state. So only `rows` go on."""
        windows = self.args.windows
        first_borrower = self.args.n_layers - self.args.n_kv_shared_layers
        rotations = {
            window: self._rotation(layout.positions, windows.index(window), x.dtype)
            for window in set(windows)
        }
        lent: dict[int, KeysAndValues] = {}
        for layer in range(first_borrower):
            rotation, attend = rotations[windows[layer]], layout.attend[layer]
            own_rows = rows if layer == first_borrower - 1 else None
            x, lent[layer] = self.layers[layer](x, rotation, attend, own_rows, None, per_layer_inputs[layer])

        if rows is not None and self.args.n_kv_shared_layers:
            query_of_token = _query_of_token(rows, layout.positions.size(0))
            rotations = {window: (cos[rows], sin[rows]) for window, (cos, sin) in rotations.items()}
        for layer, lender in enumerate(self.args.details.lenders, first_borrower):
            kernel = layout.attend[lender]  # so that a cache holds the keys and values once
            own_attend = kernel if rows is None else _ForRows(kernel, rows, query_of_token)
            own_input = per_layer_inputs[layer]
            if rows is not None and own_input is not None:
                own_input = own_input[rows]
            x, _ = self.layers[layer](x, rotations[windows[layer]], own_attend, None, lent[lender], own_input)
        return x
