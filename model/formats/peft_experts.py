"""Adapters on the stacks of model/blocks/experts.py, in the form of PEFT's `target_parameters`.

PEFT folds the experts into the rank: A is (experts x rank, in), and B is (out, rank x experts).
Its keys do not name the stack. It wraps the experts' module once for each stack that is adapted,
so that with both, `gate_up_proj`'s adapter lies in the `base_layer` of `down_proj`'s.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from model.args import ModelArgs
from model.formats.adapter import Misfit
from model.formats.names import FUSED_STACKS, PEFT_STACKS
from model.formats.tensor_file import Tensors


class FoldedAdapter:
    """An adapter's tensors in PEFT's shapes, under names that `peft_name` completes."""

    def __init__(self, adapter: Tensors) -> None:
        self.adapter = adapter
        self.our_names = {self._folded_name(name): name for name in adapter.shapes}
        self.shapes = {
            folded: _fold(name, torch.empty(adapter.shapes[name], device="meta")).shape
            for folded, name in self.our_names.items()
        }

    @property
    def target_parameters(self) -> list[str]:
        adapted = [stack for stack in FUSED_STACKS if any(stack in name for name in self.adapter.shapes)]
        return [stack.removeprefix(".") for stack in adapted]

    def _folded_name(self, name: str) -> str:
        module, _, part = name.rpartition(".lora_")
        if not module.endswith(FUSED_STACKS):
            return name
        experts, _, stack = module.rpartition(".")
        is_inner = stack == "gate_up_proj" and f"{experts}.down_proj.lora_{part}" in self.adapter.shapes
        return f"{experts}.base_layer.lora_{part}" if is_inner else f"{experts}.lora_{part}"

    def read(self, name: str) -> Tensor:
        return _fold(name, self.adapter.read(self.our_names[name]))


def _fold(name: str, tensor: Tensor) -> Tensor:
    if tensor.dim() < 3:
        return tensor
    return tensor.flatten(0, 1) if ".lora_A." in name else tensor.permute(1, 2, 0).flatten(1)


def unfolded(stored: Mapping[str, Tensor], model: ModelArgs, rank: int) -> dict[str, Tensor]:
    """A file's tensors, with the experts' named after their stacks and shaped as ours are."""
    assert model.moe
    count, hidden_dim = model.moe.num_experts, model.moe.hidden_dim
    folded = count * rank
    stack_by_shapes: dict[object, str] = {
        ((folded, model.dim), (2 * hidden_dim, folded)): "gate_up_proj",
        ((folded, hidden_dim), (model.dim, folded)): "down_proj",
    }
    tensors = dict(stored)
    for key in stored:
        wrapper = key.removesuffix(".lora_A.weight")
        if not wrapper.endswith(PEFT_STACKS):
            continue
        lora_a = tensors.pop(key)
        lora_b = tensors.pop(f"{wrapper}.lora_B.weight", torch.empty(0))
        stack = stack_by_shapes.get((lora_a.shape, lora_b.shape))
        module = f"{wrapper.removesuffix('.base_layer')}.{stack}"
        if stack is None or f"{module}.lora_A.weight" in tensors:
            raise Misfit(f"has {key} for experts of another number or size", key)
        tensors[f"{module}.lora_A.weight"] = lora_a.unflatten(0, (count, rank))
        tensors[f"{module}.lora_B.weight"] = lora_b.unflatten(1, (rank, count)).permute(2, 0, 1)
    return tensors
