"""Mixture of experts. The experts' matrices are stacked, so one grouped product serves them all."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .args import MoeArgs
from .cards import nvidia_capability


def has_grouped_kernel(device: torch.device, dtype: torch.dtype, *widths: int) -> bool:
    """Whether `grouped_mm` has a fused kernel: bf16 rows aligned to 16 bytes, on Hopper or Blackwell.

    On other GPUs, PyTorch loops over the experts.
    """
    has_card = nvidia_capability(device)[0] in (9, 10)
    return has_card and dtype == torch.bfloat16 and all(width % 8 == 0 for width in widths)


def grouped_product(x: Tensor, weight: Tensor, group_ends: Tensor) -> Tensor:
    """Multiplies each row of `x` by its expert's (out, in) matrix. The rows must be sorted by expert."""
    if has_grouped_kernel(x.device, x.dtype, *weight.shape[1:]):
        return F.grouped_mm(x, weight.transpose(1, 2), offs=group_ends)
    return _product_by_expert(x, weight, group_ends)


@torch.compiler.disable
def _product_by_expert(x: Tensor, weight: Tensor, group_ends: Tensor) -> Tensor:
    groups = x.tensor_split(group_ends[:-1].tolist())
    return torch.cat([F.linear(rows, matrix) for rows, matrix in zip(groups, weight.unbind(), strict=True)])


class GroupedLinear(nn.Module):
    def __init__(self, num_experts: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features = in_features
        self.weight = nn.Parameter(torch.empty(num_experts, out_features, in_features))

    def forward(self, x: Tensor, group_ends: Tensor) -> Tensor:
        return grouped_product(x, self.weight, group_ends)


class Experts(nn.Module):
    def __init__(self, dim: int, moe: MoeArgs) -> None:
        super().__init__()
        self.w1 = GroupedLinear(moe.num_experts, dim, moe.hidden_dim)
        self.w2 = GroupedLinear(moe.num_experts, moe.hidden_dim, dim)
        self.w3 = GroupedLinear(moe.num_experts, dim, moe.hidden_dim)

    def forward(self, x: Tensor, group_ends: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x, group_ends)) * self.w3(x, group_ends), group_ends)


class MoeLayer(nn.Module):
    def __init__(self, dim: int, moe: MoeArgs) -> None:
        super().__init__()
        self.moe = moe
        self.gate = nn.Linear(dim, moe.num_experts, bias=False)
        self.experts = Experts(dim, moe)

    def forward(self, x: Tensor) -> Tensor:
        return through_experts(x, self.experts, self.moe.num_experts, *route(self.gate(x), self.moe))


def route(logits: Tensor, moe: MoeArgs) -> tuple[Tensor, Tensor]:
    """The weights and the indices of each token's best experts."""
    weights, chosen = logits.float().softmax(-1).topk(moe.num_experts_per_tok)
    if moe.renormalise:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights, chosen


def through_experts(
    x: Tensor, experts: Callable[[Tensor, Tensor], Tensor], count: int, weights: Tensor, chosen: Tensor
) -> Tensor:
    """The weighted sum of each token's chosen experts. `weights` and `chosen` are (tokens, per_token)."""
    # No shape depends on the routing, so the host never has to synchronise with the GPU.
    per_token = chosen.size(1)
    chosen = chosen.flatten()
    order = chosen.argsort(stable=True)
    group_ends = (chosen[:, None] <= torch.arange(count, device=x.device)).sum(0, dtype=torch.int32)
    outputs = experts(x[order // per_token], group_ends)[order.argsort()]
    return (outputs.unflatten(0, (-1, per_token)) * weights[..., None].to(x.dtype)).sum(1)


class FusedExperts(nn.Module):
    """Experts with gate and up in one matrix, as in transformers.

    The parent module must call this one `experts`, since model/formats/ finds the weights by that name.
    """

    def __init__(self, dim: int, moe: MoeArgs, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.count = moe.num_experts
        self.activation = activation
        self.gate_up_proj = GroupedLinear(self.count, dim, 2 * moe.hidden_dim)
        self.down_proj = GroupedLinear(self.count, moe.hidden_dim, dim)

    def forward(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """`weights` and `chosen` are the router's: (tokens, per_token)."""
        return through_experts(x, self.of_sorted_rows, self.count, weights, chosen)

    def of_sorted_rows(self, x: Tensor, group_ends: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x, group_ends).chunk(2, -1)
        return self.down_proj(self.activation(gate) * up, group_ends)
