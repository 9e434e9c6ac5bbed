"""`data.precompute`: all is encoded once into a cache, so that no encoder is in memory while training."""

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

from finetune.diffusion.dataset import CACHE, Sample
from finetune.diffusion.digests import digest_of
from finetune.diffusion.encoders import Encode, latent_encoder, text_encoder
from finetune.diffusion.pipeline import Pipeline
from finetune.errors import UserError
from finetune.ranks.distributed import get_rank, get_world_size, together

logger = logging.getLogger(__name__)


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
        with together():
            self._encode_missing(what, distinct[get_rank() :: get_world_size()], load_encoder)
        # A second round finds work only where machines do not share the cache.
        local_rank = int(os.getenv("LOCAL_RANK", get_rank()))
        local_ranks = int(os.getenv("LOCAL_WORLD_SIZE", get_world_size()))
        with together():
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
