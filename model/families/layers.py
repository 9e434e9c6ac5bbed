"""Layers that several families share."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# --- RMSNorms that multiply in fp32, before they round.


class FloatNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(dim))

    def gain(self) -> Tensor:
        return self.weight.float()

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.gain(), self.eps).to(x.dtype)


class OffsetNorm(FloatNorm):
    """Its weight is stored less one."""

    def gain(self) -> Tensor:
        return 1 + self.weight.float()


# --- The gated feed-forward, under Hugging Face's names.


class GatedFeedForward(nn.Module):
    def __init__(self, dim: int, hidden_dim: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.activation = activation
        self.gate_proj = nn.Linear(dim, hidden_dim, bias=False)
        self.up_proj = nn.Linear(dim, hidden_dim, bias=False)
        self.down_proj = nn.Linear(hidden_dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))
