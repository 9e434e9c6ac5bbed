"""The work that a batch needs, counted in one pass without data for each shape of sample."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from finetune.args import LoraArgs
from finetune.diffusion.network import add_adapters, stacks_of
from finetune.diffusion.pipeline import Pipeline
from finetune.diffusion.steps import Batch


class _Tally(TorchFunctionMode):
    """Two for each weight used, forward; the same for the input's gradient, and for the weight's own."""

    flops = 0
    repeats = 1  # how many blocks the running one stands for

    def count_as(self, block: nn.Module, repeats: int) -> None:
        block.register_forward_pre_hook(lambda *_: setattr(self, "repeats", repeats))
        block.register_forward_hook(lambda *_: setattr(self, "repeats", 1))

    def __torch_function__(self, function: Callable, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = function(*args, **kwargs)
        if function in (F.linear, F.conv2d, F.conv3d):
            weight = args[1]  # (outputs, inputs, *window)
            per_weight = 6 if weight.requires_grad else 4
            self.flops += self.repeats * per_weight * output.numel() * weight.shape[1:].numel()
        elif function is F.scaled_dot_product_attention:
            key = kwargs["key"] if "key" in kwargs else args[1]  # (batch, heads, tokens, head size)
            self.flops += self.repeats * 12 * output.numel() * key.size(2)
        return output


def _weight_shapes(block: nn.Module) -> dict[str, torch.Size]:
    return {name: param.shape for name, param in block.named_parameters()}


class FlopCounter:
    """Has a transformer of its own on the meta device, as the real one is sharded and compiled."""

    def __init__(self, pipeline: Pipeline, lora: LoraArgs) -> None:
        self.family = pipeline.family
        self.model = pipeline.without_weights("transformer").to("meta")
        if lora.enable:
            add_adapters(self.model, lora)
        self.tally = _Tally()
        # Even without data, a pass through every block takes seconds. So one runs for all that are like it.
        for name, stack in stacks_of(self.model).items():
            kinds = [list(alike) for _, alike in groupby(stack, key=_weight_shapes)]
            for alike in kinds:
                self.tally.count_as(alike[0], len(alike))
            setattr(self.model, name, nn.ModuleList(alike[0] for alike in kinds))
        self.per_sample: dict[tuple, int] = {}

    def batch_flops(self, batch: Batch) -> int:
        """Of both passes, without recomputing. A batch that only keeps the other ranks company has none."""
        shape = (batch.size, batch.text["encoder_hidden_states"].size(1))
        if shape not in self.per_sample:
            self.per_sample[shape] = self._count_first_sample(batch)
        return self.per_sample[shape] * len(batch.latents) * batch.weight

    @torch.no_grad()
    def _count_first_sample(self, batch: Batch) -> int:
        from diffusers.models.attention_dispatch import attention_backend

        # Made of real tensors: CogVideoX's scheduler moves its tables to the device of what it is given.
        text = {name: tensor[:1].float() for name, tensor in batch.text.items()}
        inputs, _ = self.family.example(batch.latents[:1], batch.noise[:1], batch.level[:1], batch.size, text)
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), inputs)
        self.tally.flops = 0
        with attention_backend("native"), self.tally:
            self.model(**inputs)
        return self.tally.flops
