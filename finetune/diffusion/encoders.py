"""Captions become embeddings, and pixels a distribution of latents."""

from collections.abc import Callable

import torch
from torch import Tensor

from finetune.diffusion.dataset import Sample
from finetune.diffusion.media import read_pixels
from finetune.diffusion.pipeline import Pipeline
from finetune.errors import UserError
from finetune.ranks.distributed import get_device

Encode = Callable[[Sample], dict[str, Tensor]]


def _finite(tensors: dict[str, Tensor], what: str) -> dict[str, Tensor]:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UserError(f"The encoding of {what} is not finite. Check the weights, and avoid float16")
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}


def text_encoder(pipeline: Pipeline, dtype: torch.dtype) -> Encode:
    """One caption at a time, so that no embedding depends on the rest of a batch."""
    family = pipeline.family
    device = get_device()
    pipe = pipeline.load(dtype, transformer=None, vae=None).to(device)

    @torch.no_grad()
    def encode(sample: Sample) -> dict[str, Tensor]:
        results = pipe.encode_prompt(sample.caption, device=device, **family.text_options)
        return _finite(dict(zip(family.text_names, results, strict=False)), f"the caption of {sample.path}")

    return encode


def latent_encoder(pipeline: Pipeline) -> Encode:
    family = pipeline.family
    device = get_device()
    vae = pipeline.load(torch.float32, transformer=None, **dict.fromkeys(pipeline.text_parts)).vae.to(device)

    @torch.no_grad()
    def encode(sample: Sample) -> dict[str, Tensor]:
        pixels = read_pixels(sample.path, sample.frames_in_file, sample.size, sample.reshape_mode)[None]
        if family.is_video:
            encoded = vae.encode(pixels.to(device)).latent_dist
            mean, std = encoded.mean, encoded.std
        else:  # this VAE has no axis for frames
            encoded = vae.encode(pixels.squeeze(2).to(device)).latent_dist
            mean, std = encoded.mean.unsqueeze(2), encoded.std.unsqueeze(2)
        mean, std = family.normalise(vae, mean, std)
        return _finite({"mean": mean, "std": std}, str(sample.path))

    return encode
