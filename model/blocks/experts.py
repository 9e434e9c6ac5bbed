"""Stacked experts whose gate and up matrices are one, as transformers keeps them."""

from collections.abc import Callable

from torch import Tensor, nn

from model.args import MoeArgs
from model.moe import GroupedLinear, through_experts


class FusedExperts(nn.Module):
    """Its owner must call it `experts`, by which name model/formats/ knows its tensors."""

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
