"""A base model's weights with what was trained merged in, one tensor at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from model.formats.tensor_file import Tensors
from model.lora import merge


def merged_reader(
    trained: Tensors, base: Tensors, scaling: float, token_ids: list[int]
) -> Callable[[str], Tensor]:
    """Merges into the weights on disk, not the rounded or quantised copy that training used."""

    def read(name: str) -> Tensor:
        if name in trained.shapes:
            return trained.read(name)
        weight = base.read(name)
        module = name.removesuffix(".weight")
        if f"{module}.lora_A.weight" in trained.shapes:
            lora_a = trained.read(f"{module}.lora_A.weight").cpu()
            lora_b = trained.read(f"{module}.lora_B.weight").cpu()
            return merge(weight, lora_a, lora_b, scaling)
        if f"{module}.trained_rows" in trained.shapes:
            rows = trained.read(f"{module}.trained_rows").cpu().float()
            return weight.float().index_copy(0, torch.tensor(token_ids), rows)
        return weight

    return read
