"""RMSNorms that multiply in fp32, before they round."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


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
