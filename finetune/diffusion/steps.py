"""Which samples make up each step, with what noise, and which of them this rank takes."""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.data.order import Packer
from finetune.diffusion.dataset import Sample
from finetune.diffusion.encoders import Encode
from finetune.diffusion.families import Size


class Draw(NamedTuple):
    sample: Sample
    seed: int  # of its noise
    level: float  # of its noise, from 0 to 1


class Batch(NamedTuple):
    size: Size
    text: dict[str, Tensor]
    latents: Tensor
    noise: Tensor
    level: Tensor
    weight: int = 1  # 0 in a pass that only keeps the other ranks company


def as_sources(samples: Sequence[Sample], seq_len: int) -> list[Any]:
    """For the Packer: one pool of rows, each of which fills a pack."""
    sizes = np.full(len(samples), seq_len)
    starts = np.arange(len(samples) + 1)
    return [SimpleNamespace(sizes=sizes, row_starts=starts, weight=None, shuffle=True)]


def _draw(sample: Sample, seed: int, step: int, place: int) -> Draw:
    noise_seed, level = np.random.SeedSequence(seed, spawn_key=(step, place)).generate_state(2).tolist()
    return Draw(sample, noise_seed, (level + 0.5) / 2**32)


def training_draws(
    samples: Sequence[Sample], packer: Packer, per_step: int, seed: int, steps_done: int
) -> Iterator[list[Draw]]:
    for step in count(steps_done + 1):
        packs = list(islice(packer, per_step))
        if not packs:
            return
        drawn = [samples[index] for pack in packs for _, index in pack]  # one to a pack
        yield [_draw(sample, seed, step, place) for place, sample in enumerate(drawn)]


def eval_draws(samples: Sequence[Sample], per_step: int) -> Iterator[list[Draw]]:
    """The same noise in every run, at levels that cover the range evenly."""
    shuffled = sorted(samples, key=lambda sample: (sample.digest, sample.caption))
    draws = [Draw(sample, place, (place + 0.5) / len(samples)) for place, sample in enumerate(shuffled)]
    return (draws[start : start + per_step] for start in range(0, len(draws), per_step))


def batches_of(draws: Sequence[Draw], encode_text: Encode, encode_pixels: Encode, most: int) -> list[Batch]:
    """A batch holds samples of one size. CogView4's captions must also come to one length."""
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
