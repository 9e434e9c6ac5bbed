"""The frozen vision tower, which transformers runs once for each image, and the cache of its rows."""

import gc
import hashlib
import json
import logging
import os
import re
import shutil
import time
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from finetune.errors import UserError, import_extra
from finetune.files import write_atomically
from finetune.model.args import ModelArgs
from finetune.model.formats.reader import WeightReader
from finetune.model.formats.tensors import load_as_declared
from finetune.model.images import ImageTokens
from finetune.ranks.group import fail_on_all_ranks, get_device, get_rank, get_world_size, keeping_random_state
from finetune.vision.markers import FIRST_IMAGE_ID, ROW_BITS, Vision
from finetune.vision.pictures import Picture

logger = logging.getLogger(__name__)

CACHE_VERSION = 1  # raise it when the same image would give other rows
TOWER_PARTS = re.compile("vision|visual|connector|multi_modal_projector")  # in the names of its tensors
OTHER_PARTS = ("language_model", "text_model", "audio_tower", "embed_audio")
PREPARED_AHEAD = 4  # images that threads decode and resize while the tower runs


class Tower:
    """transformers' image processor, and its model with everything but the tower and projector removed."""

    def __init__(self, vision: Vision, weights: WeightReader, dtype: torch.dtype) -> None:
        transformers = import_extra("transformers", "vision", "An image")
        self.sizing = vision.sizing
        self.dtype = dtype
        self.device = get_device()
        self.processor = getattr(transformers, self.sizing.processor).from_dict(dict(self.sizing.settings))
        config = transformers.AutoConfig.for_model(**json.loads(weights.args.config_json))
        whole = transformers.MODEL_MAPPING[type(config)]

        def build_tower(model: Any, config: Any) -> None:
            whole.__init__(model, config)
            for name in OTHER_PARTS:
                setattr(model, name, None)

        # It keeps the name and module of its parent, by which transformers renames older files' tensors.
        only_tower: Any = type(
            whole.__name__, (whole,), {"__init__": build_tower, "__module__": whole.__module__}
        )
        with _quiet(transformers), keeping_random_state():
            self.model, found = only_tower.from_pretrained(
                None,
                config=config,
                state_dict=dict(tower_tensors(weights)),
                dtype=dtype,
                output_loading_info=True,
            )
        if found["missing_keys"]:
            raise UserError(f"{weights.folder} lacks {min(found['missing_keys'])}, so it cannot see images")
        self.model.to(self.device)

    def prepare(self, picture: Picture) -> dict[str, Tensor]:
        made = self.processor(images=[picture.open()], return_tensors="pt", **self.sizing.options)
        return {name: made[name] for name in self.sizing.tower_inputs}

    @torch.no_grad()
    def encode(self, prepared: dict[str, Tensor]) -> Tensor:
        """(tokens, dim). Each image has a pass to itself, so its rows do not depend on the others."""
        inputs = {name: tensor.to(self.device) for name, tensor in prepared.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self.dtype)
        return (
            self.model.get_image_features(**inputs, return_dict=True).pooler_output[0].to("cpu", self.dtype)
        )


def tower_tensors(weights: WeightReader) -> Iterator[tuple[str, Tensor]]:
    for name in sorted(filter(TOWER_PARTS.search, weights.carried)):
        yield name, load_as_declared(weights.carried[name])


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Hides transformers' progress bar and report while it loads."""
    log = transformers.logging
    level, has_bar = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if has_bar:
            log.enable_progress_bar()


class ImageRows:
    """The tower's rows for the pictures that `vision` has met. Each image's are a file in `cache`."""

    def __init__(self, vision: Vision, weights: WeightReader, dtype: torch.dtype, cache: Path) -> None:
        self.vision = vision
        self.weights = weights
        self.dtype = dtype
        self.cache = cache
        self._tower: Tower | None = None

    @cached_property
    def folder(self) -> Path:
        """Named by all that the rows depend on, other than the image."""
        import_extra("transformers", "vision", "An image")
        config = json.loads(self.weights.args.config_json) | {"text_config": None}
        described = [CACHE_VERSION, version("transformers"), self.vision.fingerprint, str(self.dtype), config]
        digest = hashlib.sha256(json.dumps(described).encode())
        for _, tensor in tower_tensors(self.weights):
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        return self.cache / "images" / digest.hexdigest()[:32]

    def encode_all(self, needed: Iterable[Picture] | None = None) -> None:
        """Fills the cache, and unloads the tower. Call it on every rank, before the model is loaded."""
        pictures = sorted(set(self.vision.pictures.values() if needed is None else needed), key=str)
        if not pictures:
            return
        with fail_on_all_ranks():
            self._require_room(self._missing(pictures))
        # The second round finds work only if the machines have separate caches.
        local = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        for rank, ranks in ((get_rank(), get_world_size()), local if get_world_size() > 1 else (0, 1)):
            with fail_on_all_ranks():
                self._encode(self._missing(pictures[rank::ranks]))
        if self._tower:
            self._tower = None
            gc.collect()
            torch.cuda.empty_cache()

    def look_up(self, tokens: np.ndarray) -> ImageTokens:
        """A picture that is not in the cache is encoded now, and the tower then stays loaded."""
        places = np.flatnonzero(tokens >= FIRST_IMAGE_ID)
        keys, numbers = np.divmod(tokens[places].astype(np.int64), 2**ROW_BITS)
        distinct, which = np.unique(keys, return_inverse=True)
        pictures = [self.vision.pictures[key] for key in distinct.tolist()]
        self._encode(self._missing(pictures))

        rows = torch.empty(len(places), self.weights.args.dim, dtype=self.dtype)
        for index, picture in enumerate(pictures):
            stored = torch.from_numpy(np.fromfile(self.folder / picture.digest, np.uint8))
            own = np.flatnonzero(which == index)
            rows[own] = stored.view(self.dtype).view(-1, rows.size(1))[numbers[own]]
        grids = np.array([self.vision.grid_of(picture) for picture in pictures], np.int64).reshape(-1, 2)
        return ImageTokens(places, numbers, grids[which], rows)

    def _bytes_of(self, picture: Picture) -> int:
        return self.vision.tokens_of(picture) * self.weights.args.dim * self.dtype.itemsize

    def _missing(self, pictures: list[Picture]) -> list[Picture]:
        def is_cached(picture: Picture) -> bool:
            path = self.folder / picture.digest
            return path.is_file() and path.stat().st_size == self._bytes_of(picture)

        return [picture for picture in pictures if not is_cached(picture)]

    def _require_room(self, pictures: list[Picture]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        needed, free = sum(map(self._bytes_of, pictures)), shutil.disk_usage(self.folder).free
        if needed > free:
            raise UserError(
                f"The encoded images need {needed / 1e9:,.1f} GB in {self.cache}, which has "
                f"{free / 1e9:,.1f} GB free. Set `cache_dir` to a larger disk, or lower `data.image_size`"
            )

    def _encode(self, pictures: list[Picture]) -> None:
        if not pictures:
            return
        tower = self._tower = self._tower or Tower(self.vision, self.weights, self.dtype)
        start = time.perf_counter()
        is_hidden = get_rank() > 0 or len(pictures) == 1
        with (
            warnings.catch_warnings(),  # the threads' own uses of this may overlap, and leave a filter behind
            ThreadPoolExecutor(PREPARED_AHEAD) as threads,
            tqdm(pictures, "Encoding images", unit="image", delay=1, disable=is_hidden) as bar,
        ):
            if not is_hidden and not bar.fp.isatty():
                bar.mininterval = 10
            upcoming = (threads.submit(tower.prepare, picture) for picture in pictures)
            waiting = list(islice(upcoming, PREPARED_AHEAD))
            for picture in bar:
                waiting += islice(upcoming, 1)
                self._store(picture, tower.encode(waiting.pop(0).result()))
        if not is_hidden:
            logger.info(f"Encoded {len(pictures):,} images in {time.perf_counter() - start:.1f} s")

    def _store(self, picture: Picture, rows: Tensor) -> None:
        expected = self.vision.tokens_of(picture)
        if rows.shape != (expected, self.weights.args.dim):
            raise UserError(
                f"The vision tower gives {list(rows.shape)} values for an image of {expected} tokens. "
                "Use the processor's files that the model was published with"
            )
        if not rows.isfinite().all():
            raise UserError("The vision tower's output is not finite. Use `param_dtype: float32` or bfloat16")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            content = rows.contiguous().view(torch.uint8).numpy().tobytes()
            write_atomically(self.folder / picture.digest, content, is_shared=True)
        except OSError as error:
            problem = f"Cannot write encoded images in {self.cache}: {error.strerror or error}"
            raise UserError(f"{problem}. Set `cache_dir` to a writable folder with more room") from error


def cost_of(vision: Vision, model: ModelArgs, dtype: torch.dtype) -> tuple[int, float]:
    """The cache's bytes for the pictures that `vision` has met, and roughly the tower's FLOPs."""
    tower = json.loads(model.config_json).get("vision_config") or {}
    width = tower.get("hidden_size", 1024)
    layers = tower.get("depth") or tower.get("num_hidden_layers", 24)
    weights = width * (4 * width + 2 * tower.get("intermediate_size", 4 * width))  # of one layer
    sizing = vision.sizing
    tokens = flops = 0
    for grid in map(vision.grid_of, vision.pictures.values()):
        tokens += sizing.tokens(grid)
        attended = sizing.tokens_per_tile(grid) * sizing.patches_per_token
        flops += (
            sizing.tokens(grid) * sizing.patches_per_token * layers * (2 * weights + 4 * attended * width)
        )
    return tokens * model.dim * dtype.itemsize, flops
