"""From samples to batches of noised latents, and the FLOPs that a batch takes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from finetune.args import LoraArgs
from finetune.diffusion.data import Sample
from finetune.diffusion.encode import Encode
from finetune.diffusion.families import Size
from finetune.diffusion.network import (
    add_adapters,
    stacks_of,
)
from finetune.diffusion.pipeline import Pipeline


class Draw(NamedTuple):
    sample: Sample
    seed: int  # seeds the noise added to this sample
    level: float  # how much noise is added, from 0 (none) to 1


class Batch(NamedTuple):
    size: Size
    text: dict[str, Tensor]
    latents: Tensor
    noise: Tensor
    level: Tensor
    weight: int = 1  # multiplies the loss. 0 for a dummy batch, run only to join other ranks' collectives


def as_sources(samples: Sequence[Sample], seq_len: int) -> list[Any]:
    """Presents the samples to the text Packer as rows of `seq_len` tokens, so each pack is one sample."""
    sizes = np.full(len(samples), seq_len)
    starts = np.arange(len(samples) + 1)
    neither = {"has_prompts": False, "images": lambda: ((), ())}  # prompts for rewards, or images in chats
    return [SimpleNamespace(sizes=sizes, row_starts=starts, weight=None, shuffle=True, **neither)]


def training_draw(sample: Sample, seed: int, step: int, place: int) -> Draw:
    """The noise depends only on the seed, the step, and the sample's place in the step."""
    noise_seed, level = np.random.SeedSequence(seed, spawn_key=(step, place)).generate_state(2).tolist()
    return Draw(sample, noise_seed, (level + 0.5) / 2**32)


def eval_draws(samples: Sequence[Sample], per_step: int) -> Iterator[list[Draw]]:
    """Yields each eval step's draws. Every run has the same noise, at levels spread evenly from 0 to 1."""
    ordered = sorted(samples, key=lambda sample: (sample.digest, sample.caption))
    draws = [Draw(sample, place, (place + 0.5) / len(samples)) for place, sample in enumerate(ordered)]
    return (draws[start : start + per_step] for start in range(0, len(draws), per_step))


def batches_of(draws: Sequence[Draw], encode_text: Encode, encode_pixels: Encode, most: int) -> list[Batch]:
    """Encodes draws into batches of up to `most`, each of one size and (for CogView4) one caption length."""
    groups: dict[tuple, list[Batch]] = {}
    for draw in draws:
        single = _batch_of_one(draw, encode_text, encode_pixels)
        shape = (single.size, single.text["encoder_hidden_states"].shape)
        groups.setdefault(shape, []).append(single)
    return [_joined(group[at : at + most]) for group in groups.values() for at in range(0, len(group), most)]


def _batch_of_one(draw: Draw, encode_text: Encode, encode_pixels: Encode) -> Batch:
    text = encode_text(draw.sample)
    encoded = encode_pixels(draw.sample)
    generator = torch.Generator().manual_seed(draw.seed)  # on the CPU, so that every device draws alike
    spread, noise = torch.randn(2, *encoded["mean"].shape, generator=generator)
    latents = encoded["mean"] + encoded["std"] * spread
    return Batch(draw.sample.size, text, latents, noise, torch.tensor([draw.level]))


def _joined(batches: Sequence[Batch]) -> Batch:
    sizes, texts, latents, noises, levels, _ = zip(*batches, strict=True)
    text = {name: torch.cat([each[name] for each in texts]) for name in texts[0]}
    return Batch(sizes[0], text, torch.cat(latents), torch.cat(noises), torch.cat(levels))


class _Tally(TorchFunctionMode):
    """Counts FLOPs: per use of a weight, 2 forward, 2 for the input's gradient, and 2 more if trained."""

    flops = 0
    repeats = 1  # the current block's FLOPs count this many times, for identical blocks not run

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
    """Counts a batch's FLOPs by tracing one pass for each shape of sample.

    It has a transformer of its own on the meta device, as the real one is sharded and compiled.
    """

    def __init__(self, pipeline: Pipeline, lora: LoraArgs) -> None:
        self.family = pipeline.family
        self.model = pipeline.without_weights("transformer").to("meta")
        if lora.enable:
            add_adapters(self.model, lora)
        self.tally = _Tally()
        # Even on the meta device a full pass takes seconds, so one block stands for each run of like blocks.
        for name, stack in stacks_of(self.model).items():
            kinds = [list(alike) for _, alike in groupby(stack, key=_weight_shapes)]
            for alike in kinds:
                self.tally.count_as(alike[0], len(alike))
            setattr(self.model, name, nn.ModuleList(alike[0] for alike in kinds))
        self.per_sample: dict[tuple, int] = {}

    def batch_flops(self, batch: Batch) -> int:
        """The FLOPs of the forward and backward passes, without recomputation. A dummy batch has none."""
        shape = (batch.size, batch.text["encoder_hidden_states"].size(1))
        if shape not in self.per_sample:
            self.per_sample[shape] = self._count_first_sample(batch)
        return self.per_sample[shape] * len(batch.latents) * batch.weight

    @torch.no_grad()
    def _count_first_sample(self, batch: Batch) -> int:
        from diffusers.models.attention_dispatch import attention_backend

        # Made before moving to meta: CogVideoX's scheduler moves its tables to its inputs' device.
        text = {name: tensor[:1].float() for name, tensor in batch.text.items()}
        inputs, _ = self.family.example(batch.latents[:1], batch.noise[:1], batch.level[:1], batch.size, text)
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), inputs)
        self.tally.flops = 0
        with attention_backend("native"), self.tally:
            self.model(**inputs)
        return self.tally.flops
