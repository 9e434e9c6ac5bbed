"""Captions become embeddings and pixels become latents, at each step or once into a cache."""

import gc
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor
from tqdm.auto import tqdm

from finetune.diffusion.data import CACHE, Sample
from finetune.diffusion.media import read_pixels
from finetune.diffusion.pipeline import Pipeline, digest_of
from finetune.errors import UserError
from finetune.files import write_atomically
from finetune.ranks.group import fail_on_all_ranks, get_device, get_rank, get_world_size

logger = logging.getLogger(__name__)

Encode = Callable[[Sample], dict[str, Tensor]]


def _finite(tensors: dict[str, Tensor], what: str) -> dict[str, Tensor]:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UserError(f"The encoding of {what} is not finite. Check the weights, and avoid float16")
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}


def text_encoder(pipeline: Pipeline, dtype: torch.dtype) -> Encode:
    """Loads the text encoders. Each caption is encoded alone, so its embedding never depends on a batch."""
    family = pipeline.family
    device = get_device()
    pipe = pipeline.load(dtype, transformer=None, vae=None).to(device)

    @torch.no_grad()
    def encode(sample: Sample) -> dict[str, Tensor]:
        results = pipe.encode_prompt(sample.caption, device=device, **family.text_options)
        return _finite(dict(zip(family.text_names, results, strict=False)), f"the caption of {sample.path}")

    return encode


def latent_encoder(pipeline: Pipeline) -> Encode:
    """Loads the VAE. The function returned gives the latents' mean and std, which each step samples anew."""
    family = pipeline.family
    device = get_device()
    vae = pipeline.load(torch.float32, transformer=None, **dict.fromkeys(pipeline.text_parts)).vae.to(device)

    @torch.no_grad()
    def encode(sample: Sample) -> dict[str, Tensor]:
        pixels = read_pixels(sample.path, sample.frames_in_file, sample.size, sample.reshape_mode)[None]
        encoded = vae.encode((pixels if family.is_video else pixels.squeeze(2)).to(device)).latent_dist
        # An image model's VAE has no axis for frames.
        mean, std = (x if family.is_video else x.unsqueeze(2) for x in (encoded.mean, encoded.std))
        mean, std = family.normalise(vae, mean, std)
        return _finite({"mean": mean, "std": std}, str(sample.path))

    return encode


def cached_encoders(
    pipeline: Pipeline, samples: Sequence[Sample], dtype: torch.dtype, cache_folder: Path
) -> tuple[Encode, Encode]:
    """Encodes all samples to disk, and returns the readers of text and of latents. Call it on every rank.

    The encoders are unloaded afterwards.
    """

    def folder_for(parts: Sequence[str], *details: Any) -> Path:
        digests = [pipeline.digests[part] for part in parts]
        return cache_folder / CACHE / digest_of(pipeline.kind.__name__, digests, details)[:32]

    text_folder = folder_for(pipeline.text_parts, str(dtype))
    latent_folder = folder_for(["vae"], pipeline.family.config.get("patch_size_t"))
    return (
        _cached(samples, text_folder, lambda sample: sample.caption, lambda: text_encoder(pipeline, dtype)),
        _cached(samples, latent_folder, lambda sample: sample.pixels_key, lambda: latent_encoder(pipeline)),
    )


def _cached(
    samples: Sequence[Sample], folder: Path, key: Callable[[Sample], Any], load_encoder: Callable[[], Encode]
) -> Encode:
    """Fills `folder` with a file for each distinct `key`, and gives the function that reads them."""

    def path_of(sample: Sample) -> Path:
        return folder / f"{digest_of(key(sample))[:32]}.safetensors"

    def read(sample: Sample) -> dict[str, Tensor]:
        try:
            return load_file(path_of(sample))
        except (OSError, SafetensorError) as error:
            raise UserError(f"The cache in {folder} was changed ({error}). Run the same command") from error

    entries = list({path_of(sample): sample for sample in samples}.items())
    rank, ranks = get_rank(), get_world_size()
    local_rank, local_ranks = int(os.getenv("LOCAL_RANK", rank)), int(os.getenv("LOCAL_WORLD_SIZE", ranks))
    # The second round finds work only where machines do not share the cache.
    for own in (entries[rank::ranks], entries[local_rank::local_ranks]):
        with fail_on_all_ranks():
            missing = {path: sample for path, sample in own if not _is_whole(path)}
            if missing:
                logger.info(f"Encoding {len(missing):,} captions or files into {folder}")
                _encode_into(missing, load_encoder())
                gc.collect()
                torch.cuda.empty_cache()
    return read


def _encode_into(entries: dict[Path, Sample], encode: Encode) -> None:
    for path, sample in tqdm(entries.items(), disable=True if get_rank() else None):
        content = save(encode(sample))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content, is_shared=True)  # another run may be writing the same entry
        except OSError as error:
            fix = "Set `cache_dir`, or `data.precompute: false`"
            raise UserError(f"Cannot write {path}: {error}. {fix}") from error


def _is_whole(path: Path) -> bool:
    try:
        with safe_open(path, "pt"):
            return True
    except (OSError, SafetensorError):
        return False
