"""Hundreds of adapters as views of one tensor, so that the swap and the update each handle only that one.

Handling them one by one takes the host longer than a small model's whole pass takes the GPU.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from finetune.mixed_precision import master_of, prepare_mixed_precision

ALIGNMENT = 8  # numbers. Kernels need each tensor to start on a multiple of 16 bytes


def can_join(params: Sequence[Tensor]) -> bool:
    return all(param.is_cuda and param.numel() % ALIGNMENT == 0 for param in params)


class Joined:
    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        self.whole = nn.Parameter(torch.cat([part.detach().flatten() for part in parts]))
        prepare_mixed_precision([self.whole], self.whole.dtype, torch.float32)
        weights, masters = self.split(self.whole.detach()), self.split(master_of(self.whole))
        for part, weight, master in zip(parts, weights, masters, strict=True):
            part.data = weight
            part._mp_param = master

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Each part's view of a tensor like the whole. They all share a scalar, such as Adam's step count."""
        if tensor.dim() == 0:
            return [tensor] * len(self.parts)
        pieces = tensor.split([part.numel() for part in self.parts])
        return [piece.view(part.shape) for piece, part in zip(pieces, self.parts, strict=True)]

    def collect_gradients(self) -> None:
        """Moves the parts' gradients into the whole's."""
        pieces = []
        for part in self.parts:
            pieces.append(part.new_zeros(part.numel()) if part.grad is None else part.grad.flatten())
            part.grad = None
        gradient = torch.cat(pieces)
        self.whole.grad = gradient if self.whole.grad is None else self.whole.grad + gradient
