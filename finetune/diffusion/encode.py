"""Captions become embeddings and pixels become latents, at each step or once into a cache."""

import gc
import logging
import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm.auto import tqdm

from finetune.diffusion.data import CACHE, Sample
from finetune.diffusion.media import read_pixels
from finetune.diffusion.pipeline import Pipeline, digest_of
from finetune.errors import UserError
from finetune.ranks.group import fail_on_all_ranks, get_device, get_rank, get_world_size

logger = logging.getLogger(__name__)

# --- Captions become embeddings, and pixels a distribution of latents.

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


# --- `data.precompute`: all is encoded once into a cache, so that no encoder is in memory while training.


def cached_encoders(
    pipeline: Pipeline, samples: Sequence[Sample], dtype: torch.dtype, cache_folder: Path
) -> tuple[Encode, Encode]:
    """For text and for latents. Call it on every rank."""

    def folder_for(parts: Sequence[str], *details: Any) -> Path:
        digests = [pipeline.digests[part] for part in parts]
        return cache_folder / CACHE / digest_of(pipeline.kind.__name__, digests, details)[:32]

    texts = _Cache(folder_for(pipeline.text_parts, str(dtype)), lambda sample: sample.caption)
    frames_per_patch = pipeline.family.config.get("patch_size_t")
    latents = _Cache(folder_for(["vae"], frames_per_patch), lambda sample: sample.pixels_key)
    texts.fill("captions", samples, lambda: text_encoder(pipeline, dtype))
    latents.fill("files", samples, lambda: latent_encoder(pipeline))
    return texts.read, latents.read


class _Cache:
    """A file for each distinct `key` of a sample."""

    def __init__(self, folder: Path, key: Callable[[Sample], Any]) -> None:
        self.folder = folder
        self.key = key

    def path_of(self, sample: Sample) -> Path:
        return self.folder / f"{digest_of(self.key(sample))[:32]}.safetensors"

    def fill(self, what: str, samples: Sequence[Sample], load_encoder: Callable[[], Encode]) -> None:
        distinct = list({self.path_of(sample): sample for sample in samples}.values())
        with fail_on_all_ranks():
            self._encode_missing(what, distinct[get_rank() :: get_world_size()], load_encoder)
        # A second round finds work only where machines do not share the cache.
        local_rank = int(os.getenv("LOCAL_RANK", get_rank()))
        local_ranks = int(os.getenv("LOCAL_WORLD_SIZE", get_world_size()))
        with fail_on_all_ranks():
            self._encode_missing(what, distinct[local_rank::local_ranks], load_encoder)

    def _encode_missing(self, what: str, samples: list[Sample], load_encoder: Callable[[], Encode]) -> None:
        missing = [sample for sample in samples if not _is_whole(self.path_of(sample))]
        if not missing:
            return
        logger.info(f"Encoding {len(missing):,} {what} into {self.folder}")
        encode = load_encoder()
        for sample in tqdm(missing, unit=f" {what}", disable=True if get_rank() else None):
            _store(encode(sample), self.path_of(sample))
        del encode
        gc.collect()
        torch.cuda.empty_cache()

    def read(self, sample: Sample) -> dict[str, Tensor]:
        try:
            return load_file(self.path_of(sample))
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"The cache in {self.folder} was changed ({error}). Run the same command"
            ) from error


def _is_whole(path: Path) -> bool:
    try:
        with safe_open(path, "pt"):
            return True
    except (OSError, SafetensorError):
        return False


def _store(tensors: dict[str, Tensor], path: Path) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}.partial")  # another run may be writing the same entry
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, draft)
        draft.replace(path)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write {path}: {error}. Set `cache_dir`, or `data.precompute: false`"
        ) from error
