"""How Hugging Face's files hold the stacks of model/blocks/experts.py. Ours are (experts, out, in)."""

import torch
from torch import Tensor

from model.args import ModelArgs
from model.families.known import family_named
from model.formats.names import is_fused_stack


def _is_transposed(name: str, args: ModelArgs) -> bool:
    return is_fused_stack(name) and family_named(args.family).transposes_experts


def hf_shape(name: str, shape: torch.Size, args: ModelArgs) -> torch.Size:
    return torch.Size([shape[0], shape[2], shape[1]]) if _is_transposed(name, args) else shape


def swap_layout(name: str, tensor: Tensor, args: ModelArgs) -> Tensor:
    """From Hugging Face's layout to ours, or back."""
    return tensor.mT if _is_transposed(name, args) else tensor


def keys_by_expert(key: str, count: int) -> list[str]:
    """transformers also saves each expert apart. In this order, their rows join into the stack's."""
    experts, _, stack = key.rpartition(".")
    parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    return [f"{experts}.{expert}.{part}.weight" for expert in range(count) for part in parts]


def shape_of_each(keys: list[str], name: str, shape: torch.Size, args: ModelArgs) -> list[int]:
    """Of the tensors under `keys`: one whole stack, or its experts' matrices."""
    if len(keys) == 1:
        return list(hf_shape(name, shape, args))
    experts, rows, columns = shape
    return [experts * rows // len(keys), columns]


def joined(tensors: list[Tensor], name: str, shape: torch.Size, args: ModelArgs) -> Tensor:
    return swap_layout(name, tensors[0], args) if len(tensors) == 1 else torch.cat(tensors).view(shape)
