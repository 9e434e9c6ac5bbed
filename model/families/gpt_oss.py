"""OpenAI's gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..args import LayerShape, ModelArgs, MoeArgs, require_count
from ..attention import Attend, attend_by_token, attend_with_sinks
from ..moe import GroupedLinear, through_experts
from ..rope import Rotation, rotate
from ..transformer import Transformer
from .family import ORIGINAL_LENGTH, Family, Fields, attention_biases, read_rope, windows_by_layer
from .layers import AttentionProjections, FloatNorm, PreNormBlock

DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "max_position_embeddings": 131072,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL_LENGTH: 4096}


@dataclass(frozen=True)
class Gate:
    alpha: float  # the gain inside the sigmoid
    limit: float


class Attention(AttentionProjections):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__(args)
        self.sinks = nn.Parameter(torch.empty(args.n_heads))

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        q, k, v = self.heads(x)
        with_sinks = partial(attend_with_sinks, attend, sinks=self.sinks)
        return self.o_proj(
            attend_by_token(with_sinks, rotate(q, rotation), rotate(k, rotation), v).flatten(1)
        )


class Experts(nn.Module):
    """Experts with biases and a clamped SwiGLU. They are stored and adapted as `FusedExperts` are."""

    def __init__(self, dim: int, moe: MoeArgs, gate: Gate) -> None:
        super().__init__()
        self.gate = gate
        self.gate_up_proj = GroupedLinear(moe.num_experts, dim, 2 * moe.hidden_dim)
        self.gate_up_proj_bias = nn.Parameter(torch.empty(moe.num_experts, 2 * moe.hidden_dim))
        self.down_proj = GroupedLinear(moe.num_experts, moe.hidden_dim, dim)
        self.down_proj_bias = nn.Parameter(torch.empty(moe.num_experts, dim))

    def forward(self, x: Tensor, group_ends: Tensor) -> Tensor:
        """The rows of `x` must be sorted by expert. `group_ends` says where each expert's rows end."""
        expert_of_row = (torch.arange(x.size(0), device=x.device)[:, None] >= group_ends).sum(1)
        gate_up = self.gate_up_proj(x, group_ends) + _rows_of(self.gate_up_proj_bias, expert_of_row)
        gate, up = gate_up.unflatten(-1, (-1, 2)).unbind(-1)  # gate and up are interleaved column by column
        gate = gate.clamp(max=self.gate.limit)
        up = up.clamp(-self.gate.limit, self.gate.limit)
        hidden = (up + 1) * (gate * torch.sigmoid(self.gate.alpha * gate))
        return self.down_proj(hidden, group_ends) + _rows_of(self.down_proj_bias, expert_of_row)


def _rows_of(biases: Tensor, experts: Tensor) -> Tensor:
    """Each row's bias. Trained ones go through fp32: in 16 bits a sum of thousands of gradients stalls."""
    table = biases.float() if biases.requires_grad else biases
    return F.embedding(experts, table).to(biases.dtype)


class RoutedExperts(nn.Module):
    def __init__(self, dim: int, moe: MoeArgs, gate: Gate) -> None:
        super().__init__()
        self.moe = moe
        self.router = nn.Linear(dim, moe.num_experts)
        self.experts = Experts(dim, moe, gate)

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = self.router(x).topk(self.moe.num_experts_per_tok)
        return through_experts(x, self.experts, self.moe.num_experts, scores.float().softmax(-1), chosen)


class GptOssBlock(PreNormBlock):
    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        assert args.moe
        self.input_layernorm = FloatNorm(args.dim, args.norm_eps)
        self.self_attn = Attention(args)
        self.post_attention_layernorm = FloatNorm(args.dim, args.norm_eps)
        self.mlp = RoutedExperts(args.dim, args.moe, args.details)


class GptOss(Transformer):
    block_class = GptOssBlock
    norm_class = FloatNorm


def _layer_shape(config: Fields, moe: MoeArgs) -> LayerShape:
    n_heads = config["num_attention_heads"]
    head_dim = config["head_dim"] or config["hidden_size"] // n_heads
    hidden_dim = moe.hidden_dim * moe.num_experts_per_tok
    return LayerShape(
        n_heads,
        config["num_key_value_heads"] or n_heads,
        head_dim,
        hidden_dim,
        more_kept=n_heads * head_dim,  # attention's output, before it is scaled down for the sinks
        more_uncompiled=3 * hidden_dim,  # the clamped gate's intermediate results
    )


def read(config: Fields) -> Fields:
    count = require_count("num_local_experts", config.get("num_experts", config["num_local_experts"]))
    per_token = require_count("num_experts_per_tok", config["num_experts_per_tok"], count)
    moe = MoeArgs(count, per_token, config["intermediate_size"])
    has_rope = config.get("rope_scaling") or config.get("rope_parameters") is not None
    return {
        "windows": windows_by_layer(config, config["sliding_window"], slides=lambda layer: layer % 2 == 0),
        "rope": read_rope(config, None if has_rope else USUAL_ROPE),
        **attention_biases(config),
        "moe": moe,
        "layer_shapes": (_layer_shape(config, moe),) * config["num_hidden_layers"],
        "own_blocks": True,
        "sinks": True,
        "fits_float16": False,
        "details": Gate(float(config["swiglu_alpha"]), float(config["swiglu_limit"])),
    }


GPT_OSS = Family(
    "GptOssForCausalLM",
    DEFAULTS,
    read,
    network=GptOss,
    splits=("cp_degree", "pp_degree"),
    transposes_experts=True,
)
