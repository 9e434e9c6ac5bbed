"""Gemma 4. Layers without a window have wider heads, and one model has experts beside its feed-forward.

The small models have an embedding for each layer, and their last layers borrow earlier keys and values.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..args import LayerShape, ModelArgs, ModelError, MoeArgs, RopeArgs, refuse_fields, require_count
from ..attention import Attend, Layout
from ..moe import FusedExperts
from ..rope import Rotation, rotate, rotation_at
from ..table import logits_of, look_up
from ..transformer import Transformer
from .family import Family, Fields, Windows, attention_biases, read_rope, windows_by_layer
from .gemma3 import attend_scaled, gelu, rope_settings_by_kind, scaled
from .layers import GatedFeedForward

DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
}
DEFAULT_ROPE = (
    {"rope_theta": 1e4},
    {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25},
)
NEUTRAL_VALUES = {
    "hidden_activation": "gelu_pytorch_tanh",
    "use_bidirectional_attention": "vision",  # see `two_way_layers`
    "attn_logit_softcapping": None,
    "rope_scaling": None,
}

KeysAndValues = tuple[Tensor, Tensor]  # normed and rotated, each (tokens, heads, head_dim)


@dataclass(frozen=True)
class Details:
    sliding_rope: tuple[RopeArgs, float]  # the float is the fraction of each head that RoPE rotates
    full_rope: tuple[RopeArgs, float]
    full_keys_are_values: bool  # full-attention layers use one projection for keys and values
    lenders: tuple[int, ...]  # for each KV-sharing layer, the earlier layer whose keys and values it uses
    dense_widths: tuple[int, ...]  # each layer's MLP width, not counting experts
    per_layer_dim: int  # the width of each layer's extra token embedding; 0 if there is none
    per_layer_vocab_size: int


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
        return self.o_proj(attend_scaled(attend, q, *kv, scale=1))


class Router(nn.Module):
    def __init__(self, dim: int, eps: float, moe: MoeArgs) -> None:
        super().__init__()
        self.eps = eps
        self.per_token = moe.num_experts_per_tok
        self.scale = nn.Parameter(torch.empty(dim))
        self.proj = nn.Linear(dim, moe.num_experts, bias=False)
        self.per_expert_scale = nn.Parameter(torch.empty(moe.num_experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The chosen experts' weights and indices, each (tokens, per_token)."""
        dim = x.size(-1)
        logits = self.proj(F.rms_norm(x, (dim,), eps=self.eps) * self.scale * dim**-0.5)
        best, chosen = logits.float().topk(self.per_token)
        weights = best.softmax(-1) * self.per_expert_scale[chosen]
        return weights.to(x.dtype), chosen


class Gemma4Block(nn.Module):
    """Like a `Block`, but it may share keys and values with other layers, and take a per-layer embedding."""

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
        """Shared keys and values are returned, and passed in as `borrowed`. Kept anywhere else, they would
        lose their gradient when activation checkpointing recomputes a block.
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


class _ForRows(NamedTuple):
    """Attention with queries for `rows` only. The kernels need one per token, so the rest get fillers."""

    attend: Attend
    rows: Tensor
    query_of_token: Tensor  # for each token, the index of its query (real or filler) among those given

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _take(self.attend(_take(q, self.query_of_token), k, v), self.rows)


def _take(heads: Tensor, tokens: Tensor) -> Tensor:
    """Selects `tokens` from (1, heads, tokens, head_dim), keeping a token's heads adjacent in memory."""
    return heads.transpose(1, 2).index_select(1, tokens).transpose(1, 2)


def _query_of_token(rows: Tensor, tokens: int) -> Tensor:
    """For each token, its last index in `rows`. Other tokens get any index, as their output is dropped."""
    places = torch.arange(rows.size(0), device=rows.device)
    # The fillers vary, since the backward pass would add up gradients serially if all had the same index.
    spread_out = torch.arange(tokens, device=rows.device) % rows.size(0)
    return spread_out.scatter_reduce(0, rows, places, "amax", include_self=False)


class Gemma4(Transformer):
    block_class = Gemma4Block

    def __init__(self, args: ModelArgs) -> None:
        super().__init__(args)
        details = args.details
        if details.per_layer_dim:
            width = args.n_layers * details.per_layer_dim
            self.embed_tokens_per_layer = nn.Embedding(
                details.per_layer_vocab_size, width, args.image_stand_in
            )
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
        **stage: Any,
    ) -> Tensor:
        assert all(value is None for value in stage.values()), "stages would have to pass keys and values"
        embeddings = self.tok_embeddings()
        x = scaled(look_up(input_ids, embeddings), self.args.dim**0.5)
        layout = layout or self.packed_layout(x, seqlens)
        x = layout.with_images(x)
        x = self._run_blocks(x, self._per_layer_inputs(input_ids, x), layout, rows)
        table = embeddings if self.output is None else self.output()
        return head(self.norm(x), table, softcap=self.args.logit_softcap)

    def _per_layer_inputs(self, input_ids: Tensor, x: Tensor) -> Sequence[Tensor | None]:
        """Each layer's own embedding of the tokens, (tokens, per_layer_dim), or None if there is none."""
        width = self.args.details.per_layer_dim
        if not width:
            return [None] * self.args.n_layers
        projected = self.per_layer_model_projection(x).unflatten(-1, (-1, width)) * self.args.dim**-0.5
        projected = self.per_layer_projection_norm(projected)
        looked_up = scaled(self.embed_tokens_per_layer(input_ids), width**0.5)
        joined = (projected + looked_up.view_as(projected)) * 0.5**0.5
        return [part.clone() for part in joined.unbind(1)]  # views would each compile a separate graph

    def _rotation(self, positions: Tensor, layer: int, dtype: torch.dtype) -> Rotation:
        """Partial RoPE: only the fastest `share` of pairs rotate, at a fully rotated head's frequencies."""
        details, head_dim = self.args.details, self.args.shape_of(layer).head_dim
        rope, share = details.sliding_rope if self.args.windows[layer] else details.full_rope
        cos, sin = rotation_at(positions, rope, head_dim, dtype)
        pair = torch.arange(head_dim, device=positions.device) % (head_dim // 2)
        turns = pair < int(share * head_dim // 2)
        return cos.where(turns, 1), sin.where(turns, 0)

    def _run_blocks(
        self, x: Tensor, per_layer_inputs: Sequence[Tensor | None], layout: Layout, rows: Tensor | None
    ) -> Tensor:
        """Runs every block. Past the last one that makes keys and values, only `rows` need computing."""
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
            kernel = layout.attend[lender]  # the earlier layer's, so a KV cache stores its keys only once
            own_attend = kernel if rows is None else _ForRows(kernel, rows, query_of_token)
            own_input = per_layer_inputs[layer]
            if rows is not None and own_input is not None:
                own_input = own_input[rows]
            x, _ = self.layers[layer](x, rotations[windows[layer]], own_attend, None, lent[lender], own_input)
        return x


def read(config: Fields) -> Fields:
    refuse_fields(config, NEUTRAL_VALUES)
    window = require_count("sliding_window", config["sliding_window"])
    windows = windows_by_layer(config, window, slides=lambda layer: (layer + 1) % 6 != 0)
    windows = (*windows[:-1], None)  # transformers always gives the last layer full attention
    details = _read_details(config, windows)
    moe = None
    if config.get("enable_moe_block"):
        sizes = ("num_experts", "top_k_experts", "moe_intermediate_size")
        experts, per_token, width = (require_count(key, config[key]) for key in sizes)
        moe = MoeArgs(experts, per_token, width)
    softcap = config.get("final_logit_softcapping")
    if softcap is not None and not 0 < softcap < float("inf"):
        raise ModelError(f"`final_logit_softcapping` must be above 0, or null, not {softcap!r}")
    sliding = tuple(layer for layer, window in enumerate(windows) if window)
    return {
        "windows": windows,
        "rope": details.full_rope[0],
        **attention_biases(config),
        "qk_norm": True,
        "moe": moe,
        "own_blocks": True,
        "layer_shapes": _layer_shapes(config, windows, details, moe),
        "logit_softcap": softcap,
        "n_kv_shared_layers": len(details.lenders),
        "fits_float16": False,
        "two_way_layers": sliding if config.get("use_bidirectional_attention") else (),
        "image_stand_in": config.get("pad_token_id") or 0,
        "details": details,
    }


def _read_details(config: Fields, windows: Windows) -> Details:
    sliding, full = rope_settings_by_kind(config) if config.get("rope_parameters") else DEFAULT_ROPE
    lenders = _lenders(windows, config.get("num_kv_shared_layers") or 0)
    width = config["intermediate_size"]
    borrowers_width = 2 * width if config.get("use_double_wide_mlp") else width
    per_layer_dim = config["hidden_size_per_layer_input"] or 0
    if per_layer_dim:
        require_count("hidden_size_per_layer_input", per_layer_dim)
        if config["vocab_size_per_layer_input"] < config["vocab_size"]:
            raise ModelError("`vocab_size_per_layer_input` is below `vocab_size`, so some tokens have no row")
    return Details(
        sliding_rope=_read_rope(config, sliding),
        full_rope=_read_rope(config, full),
        full_keys_are_values=bool(config.get("attention_k_eq_v")),
        lenders=lenders,
        dense_widths=(width,) * (len(windows) - len(lenders)) + (borrowers_width,) * len(lenders),
        per_layer_dim=per_layer_dim,
        per_layer_vocab_size=config["vocab_size_per_layer_input"],
    )


def _read_rope(config: Fields, given: Fields) -> tuple[RopeArgs, float]:
    if "rope_theta" not in given:
        raise ModelError("`rope_parameters` must give `rope_theta` for each kind of layer")
    if given.get("rope_type") != "proportional":
        return read_rope(config, given), 1.0
    as_linear = {"factor": 1.0} | given | {"rope_type": "linear"}
    share = float(as_linear.pop("partial_rotary_factor", 1))
    return read_rope(config, as_linear), share


def _lenders(windows: Windows, n_shared: int) -> tuple[int, ...]:
    """For each KV-sharing layer, the last layer with the same window that makes its own keys and values."""
    first_borrower = len(windows) - n_shared
    last_of_kind = {windows[layer]: layer for layer in range(min(first_borrower, len(windows)))}
    if n_shared < 0 or set(last_of_kind) != set(windows):
        raise ModelError(f"`num_kv_shared_layers: {n_shared}` must leave each kind of layer one with keys")
    return tuple(last_of_kind[window] for window in windows[first_borrower:])


def _heads_by_kind(config: Fields, windows: Windows) -> dict[int | None, tuple[int, int]]:
    """Maps each window to (key heads, head_dim). A config may give the full layers' in either of two ways."""
    if "per_layer_config" in config:
        changes = {int(layer): fields for layer, fields in (config["per_layer_config"] or {}).items()}
    else:
        full = {"head_dim": config["global_head_dim"]}
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            full["num_key_value_heads"] = config["num_global_key_value_heads"]
        changes = {layer: full for layer, window in enumerate(windows) if not window}

    by_kind: dict[int | None, tuple[int, int]] = {}
    for layer, window in enumerate(windows):
        unknown = set(changes.get(layer, {})) - {"head_dim", "num_key_value_heads"}
        if unknown:
            raise ModelError(f"`per_layer_config` changes `{min(unknown)}`, which is not supported")
        own = config | changes.get(layer, {})
        n_kv_heads = require_count("num_key_value_heads", own["num_key_value_heads"])
        head_dim = require_count("head_dim", own["head_dim"])
        if config["num_attention_heads"] % n_kv_heads or head_dim % 2:
            raise ModelError("the key heads must divide the query heads, and `head_dim` must be even")
        if by_kind.setdefault(window, (n_kv_heads, head_dim)) != (n_kv_heads, head_dim):
            raise ModelError("`per_layer_config` must give the same heads to all layers of one kind")
    return by_kind


def _layer_shapes(
    config: Fields, windows: Windows, details: Details, moe: MoeArgs | None
) -> tuple[LayerShape, ...]:
    dim = config["hidden_size"]
    heads = _heads_by_kind(config, windows)
    routed_width = moe.hidden_dim * moe.num_experts_per_tok if moe else 0
    more_kept = 4 * dim if moe else 0
    if details.per_layer_dim:
        more_kept += 2 * dim + 2 * details.per_layer_dim
    shapes = []
    for layer, window in enumerate(windows):
        n_kv_heads, head_dim = heads[window]
        lent = 2 * n_kv_heads * head_dim if layer in details.lenders else 0
        shape = LayerShape(
            config["num_attention_heads"],
            n_kv_heads,
            head_dim,
            details.dense_widths[layer] + routed_width,
            more_kept=more_kept,
            more_products=2 * dim,  # the inputs of the norms after attention and the MLP
            more_inputs=details.per_layer_dim + lent,
        )
        shapes.append(shape)
    return tuple(shapes)


def ignores(key: str, args: ModelArgs) -> bool:
    """Whether `key` is a K or V weight of a KV-sharing layer. Published files hold these, unused."""
    found = re.search(r"\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.", key)
    return found is not None and args.n_layers - args.n_kv_shared_layers <= int(found[1]) < args.n_layers


def _read_unified(config: Fields) -> Fields:
    """The 12B model has the same blocks, but never experts or per-layer embeddings."""
    refuse_fields(config, {"hidden_size_per_layer_input": 0, "enable_moe_block": False})
    return read(config)


GEMMA4 = Family(
    "Gemma4ForCausalLM",
    DEFAULTS,
    read,
    network=Gemma4,
    own_keys=("hidden_act", "use_bidirectional_attention", "per_layer_config"),
    splits=("cp_degree",),
    ignores=ignores,
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    architecture="Gemma4UnifiedForCausalLM",
    defaults=DEFAULTS
    | {"max_position_embeddings": 262_144, "sliding_window": 1024, "hidden_size_per_layer_input": 0},
    read=_read_unified,
)
