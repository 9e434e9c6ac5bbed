"""Phi-3, Phi-4 and Phi-4-mini: Llama, but projections that share an input are one matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..args import ModelArgs, ModelError, RopeArgs, refuse_fields, require_count
from ..attention import Attend, attend_by_token
from ..rope import Rotation, rotate_start, rotation_of
from ..transformer import Transformer
from .family import ORIGINAL_LENGTH, Family, Fields, one_window_for_all, refuse_unknown, rope_settings
from .layers import PreNormBlock

DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, ORIGINAL_LENGTH: 4096}
ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", ORIGINAL_LENGTH}
LONG_ROPE_KEYS = {"short_factor", "long_factor", "factor", "attention_factor"}


@dataclass(frozen=True)
class Rotary:
    divisors: tuple[float, ...]  # LongRoPE divides each RoPE frequency by its own factor. Else all are 1


class Attention(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.head_dim = args.head_dim
        self.head_counts = [args.n_heads, args.n_kv_heads, args.n_kv_heads]
        self.qkv_proj = nn.Linear(args.dim, sum(self.head_counts) * args.head_dim, bias=False)
        self.o_proj = nn.Linear(args.n_heads * args.head_dim, args.dim, bias=False)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        q, k, v = self.qkv_proj(x).unflatten(-1, (-1, self.head_dim)).split(self.head_counts, 1)
        q, k = rotate_start(q, rotation), rotate_start(k, rotation)
        v = v.contiguous()  # as a view, it would keep the unrotated queries and keys for the backward pass
        return self.o_proj(attend_by_token(attend, q, k, v).flatten(1))


class FeedForward(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(args.dim, 2 * args.hidden_dim, bias=False)
        self.down_proj = nn.Linear(args.hidden_dim, args.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(F.silu(gate) * up)


class Phi3Block(PreNormBlock):
    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(args.dim, args.norm_eps)
        self.self_attn = Attention(args)
        self.post_attention_layernorm = nn.RMSNorm(args.dim, args.norm_eps)
        self.mlp = FeedForward(args)


class Phi3(Transformer):
    block_class = Phi3Block
    _frequencies: Tensor | None = None

    def forward(self, input_ids: Tensor, seqlens: Sequence[int] | None = None, **options: Any) -> Tensor:
        if options.get("layout") is None:  # a caller that passes a layout has checked the lengths
            longest = len(input_ids) if seqlens is None else max(seqlens)
            too_long = self.args.why_too_long(longest)
            if too_long:
                raise ValueError(f"A sample has {longest} tokens, {too_long}")
        return super().forward(input_ids, seqlens, **options)

    def rotations(self, positions: Tensor, dtype: torch.dtype) -> Sequence[Rotation]:
        # Cached, as a CUDA graph cannot copy from the host. Not in `__init__`, where the device is unknown.
        if self._frequencies is None:
            divisors = torch.tensor(self.args.details.divisors, device=positions.device)
            pair = torch.arange(len(divisors), device=positions.device)
            self._frequencies = 1 / (divisors * self.args.rope.theta ** (pair / len(divisors)))
        rotation = rotation_of(positions, self._frequencies, self.args.rope.attention_factor, dtype)
        return [rotation] * self.args.n_layers


def read(config: Fields) -> Fields:
    refuse_fields(config, {"resid_pdrop": 0, "embd_pdrop": 0, "attention_bias": False})
    rope = rope_settings(config)
    theta = float(rope.get("rope_theta") or config["rope_theta"])
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    width = int(head_dim * share)
    if width % 2 or not 0 < width <= head_dim:
        raise ModelError(f"`partial_rotary_factor: {share}` must turn an even number of a head's {head_dim}")

    fields = {"windows": one_window_for_all(config, config.get("sliding_window")), "own_blocks": True}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        refuse_unknown(rope, ROPE_KEYS)
        return fields | {"rope": RopeArgs(theta), "details": Rotary((1.0,) * (width // 2))}
    if kind not in ("longrope", "su", "yarn"):  # Phi's older configs call longrope "su" or "yarn"
        raise ModelError(f"`rope_type: {kind!r}` is not supported. These are: default, longrope")
    refuse_unknown(rope, ROPE_KEYS | LONG_ROPE_KEYS)
    return fields | _read_long_rope(config, rope, theta, width // 2)


def _read_long_rope(config: Fields, rope: Fields, theta: float, pairs: int) -> Fields:
    """Once a sample outgrows the original length, transformers rotates all its tokens by the long factors.

    A token would then depend on what follows it, which no shared prefix or cache can allow.
    So the short factors are used, and longer samples are refused.
    """
    short, long = (tuple(map(float, rope[key])) for key in ("short_factor", "long_factor"))
    if len(short) != pairs or len(long) != pairs or min(short) <= 0:
        raise ModelError(f"`short_factor` and `long_factor` must each hold {pairs} numbers above 0")
    length = require_count(ORIGINAL_LENGTH, config[ORIGINAL_LENGTH])
    stretch = rope.get("factor") or config["max_position_embeddings"] / length
    gain = rope.get("attention_factor") or math.sqrt(1 + math.log(max(stretch, 1), length))
    return {
        "rope": RopeArgs(theta, attention_factor=gain),
        "details": Rotary(short),
        "length_limit": None if short == long else length,
    }


PHI3 = Family(
    "Phi3ForCausalLM",
    DEFAULTS,
    read,
    network=Phi3,
    own_keys=("partial_rotary_factor",),
    splits=("cp_degree", "pp_degree"),
)
