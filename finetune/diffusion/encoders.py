"""Captions become embeddings, and pixels a distribution of latents: at each step, or once into a cache."""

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

from finetune.args import TrainArgs
from finetune.diffusion.dataset import CACHE, Sample
from finetune.diffusion.digests import digest_of
from finetune.diffusion.media import read_pixels
from finetune.diffusion.pipeline import Pipeline
from finetune.errors import UserError
from finetune.ranks.distributed import get_device, get_rank, get_world_size, together

logger = logging.getLogger(__name__)

Encode = Callable[[Sample], dict[str, Tensor]]


def _finite(tensors: dict[str, Tensor], what: str) -> dict[str, Tensor]:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise UserError(f"The encoding of {what} is not finite. Check the weights, and avoid float16")
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}


def text_encoder(pipeline: Pipeline, dtype: torch.dtype) -> Encode:
    """One caption at a time, so that no embedding depends on the rest of a batch."""
    family, device = pipeline.family, get_device()
    pipe = pipeline.load(dtype, transformer=None, vae=None).to(device)

    @torch.no_grad()
    def encode(sample: Sample) -> dict[str, Tensor]:
        results = pipe.encode_prompt(sample.caption, device=device, **family.text_options)
        return _finite(dict(zip(family.text_names, results, strict=False)), f"the caption of {sample.path}")

    return encode


def latent_encoder(pipeline: Pipeline) -> Encode:
    family, device = pipeline.family, get_device()
    vae = pipeline.load(torch.float32, transformer=None, **dict.fromkeys(pipeline.text_parts)).vae.to(device)

    @torch.no_grad()
    def encode(sample: Sample) -> dict[str, Tensor]:
        pixels = read_pixels(sample.path, sample.frames_in_file, sample.size, sample.reshape_mode)[None]
        encoded = vae.encode((pixels if family.is_video else pixels.squeeze(2)).to(device)).latent_dist
        mean, std = (x if family.is_video else x.unsqueeze(2) for x in (encoded.mean, encoded.std))
        mean, std = family.normalise(vae, mean, std)
        return _finite({"mean": mean, "std": std}, str(sample.path))

    return encode


def open_encoders(
    args: TrainArgs, pipeline: Pipeline, samples: Sequence[Sample], dtype: torch.dtype
) -> tuple[Encode, Encode]:
    """For text and for latents. Call it on every rank."""
    if not args.data.precompute:
        with together():
            return text_encoder(pipeline, dtype), latent_encoder(pipeline)

    def folder_for(parts: Sequence[str], *details: Any) -> Path:
        digests = [pipeline.digests[part] for part in parts]
        return args.cache_folder / CACHE / digest_of(pipeline.kind.__name__, digests, details)[:32]

    texts = folder_for(pipeline.text_parts, str(dtype))
    latents = folder_for(["vae"], pipeline.family.config.get("patch_size_t"))
    return (
        _precomputed("captions", samples, lambda: text_encoder(pipeline, dtype), texts, lambda s: s.caption),
        _precomputed("files", samples, lambda: latent_encoder(pipeline), latents, lambda s: s[2:]),
    )


def _precomputed(
    what: str,
    samples: Sequence[Sample],
    load: Callable[[], Encode],
    folder: Path,
    key: Callable[[Sample], Any],
) -> Encode:
    def path_of(sample: Sample) -> Path:
        return folder / f"{digest_of(key(sample))[:32]}.safetensors"

    wanted = list({path_of(sample): sample for sample in samples}.items())
    everywhere = get_rank(), get_world_size()
    on_machine = (
        int(os.getenv("LOCAL_RANK", everywhere[0])),
        int(os.getenv("LOCAL_WORLD_SIZE", everywhere[1])),
    )
    # The second round finds work only where machines do not share the cache.
    for rank, ranks in (everywhere, on_machine):
        with together():
            if missing := [(path, sample) for path, sample in wanted[rank::ranks] if not _is_whole(path)]:
                logger.info(f"Encoding {len(missing):,} {what} into {folder}")
                encode = load()
                for path, sample in tqdm(missing, unit=f" {what}", disable=True if get_rank() else None):
                    _store(encode(sample), path)
                del encode
                gc.collect()
                torch.cuda.empty_cache()

    def read(sample: Sample) -> dict[str, Tensor]:
        try:
            return load_file(path_of(sample))
        except (OSError, SafetensorError) as error:
            raise UserError(f"The cache in {folder} was changed ({error}). Run the same command") from error

    return read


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
