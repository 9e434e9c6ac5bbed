"""The tuned weights in the dtype that was asked for."""

import torch
from torch import Tensor

from finetune.errors import UserError
from finetune.inference.saved import Weights


class RoundedWeights:
    def __init__(self, weights: Weights, dtype_name: str) -> None:
        self.stored = weights.stored
        self._read = weights.read
        self.dtype = weights.stored.dtype if dtype_name == "auto" else getattr(torch, dtype_name)

    def read(self, name: str) -> Tensor:
        return self.checked(name, self._read(name))

    def checked(self, name: str, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.dtype)
        if not torch.stack(tensor.aminmax()).isfinite().all():
            mend = "Try --dtype float32, or another checkpoint"
            raise UserError(f"{name} is not finite in {self.dtype}. {mend}")
        return tensor
