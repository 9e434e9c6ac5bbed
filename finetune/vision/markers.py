"""From a picture to token ids, and back. The id of an image's row is `key << ROW_BITS | row`.

The key comes from the image's bytes, so whatever compares or hashes tokens tells images apart, and a
prefix tree shares one image among its questions. These ids need 64 bits.
"""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from finetune.errors import require
from finetune.files import json_bytes, read_json
from finetune.model.args import ModelArgs
from finetune.vision.families import SIZINGS, Fields, Grid, Sizing
from finetune.vision.pictures import ImageError, Picture

FIRST_IMAGE_ID = 2**30  # above any vocabulary
ROW_BITS = 14
KEY_BITS = 63 - ROW_BITS
# Older models keep the image processor's settings in the first file, and newer ones inside the second.
IMAGE_FILE, OUTER_FILE, NESTED = "preprocessor_config.json", "processor_config.json", "image_processor"
USUAL_SIZE = 1024  # the largest size that is chosen unasked. It costs up to about 1,000 tokens an image
SEEING = "SmolVLM, Ministral 3, Qwen3.5, Gemma 3 or Gemma 4"


def key_of(picture: Picture) -> int:
    # One bit is always set, so that an id is out of any vocabulary's range even if cut to 32 bits.
    return int(picture.digest, 16) % 2**KEY_BITS | FIRST_IMAGE_ID >> ROW_BITS


class Vision:
    """How one model takes images, and the pictures met so far. `refusal` says why it takes none."""

    sizing: Sizing

    def __init__(self, refusal: str = "The model takes no images.") -> None:
        self.refusal = refusal
        self.pictures: dict[int, Picture] = {}  # by key
        self.files: dict[str, Fields] = {}  # the processor's, by name, with the size limit written in

    @property
    def can_see(self) -> bool:
        return not self.refusal

    @property
    def fingerprint(self) -> str:
        """A text that changes whenever an image's tokens or pixels could."""
        if self.refusal:
            return self.refusal
        return json.dumps([self.sizing.processor, self.sizing.settings, self.sizing.outer], sort_keys=True)

    def grid_of(self, picture: Picture) -> Grid:
        return self.sizing.grid(picture.width, picture.height)

    def tokens_of(self, picture: Picture) -> int:
        return self.sizing.tokens(self.grid_of(picture))

    def add(self, pictures: Iterable[Picture]) -> None:
        """Remembers the pictures. Raises ImageError for one that the model cannot take."""
        for picture in pictures:
            if self.refusal:
                raise ImageError(self.refusal)
            sides = f"{picture.width} by {picture.height} pixels"
            tokens = self.tokens_of(picture)
            if tokens < 2:  # transformers' Mistral fails on a single token
                raise ImageError(
                    "The image is too small or too thin for this model. Enlarge or crop it.", sides
                )
            if tokens > 2**ROW_BITS:
                raise ImageError(
                    f"The image takes over {2**ROW_BITS:,} tokens. Lower `data.image_size`.", sides
                )
            if self.pictures.get(key_of(picture), picture) != picture:  # about once in 500 sets of a million
                raise ImageError("Two images have the same short hash. Save this one again.", picture.digest)
            self.pictures[key_of(picture)] = picture

    def expanded(self, pieces: list[str], pictures: Sequence[Picture]) -> str:
        """Joins the pieces of text between a template's markers with the tokens of each picture."""
        images = [self.sizing.text(self.grid_of(picture)) for picture in pictures]
        return "".join(piece + image for piece, image in zip(pieces, [*images, ""], strict=True))

    def with_image_ids(self, tokens: np.ndarray, placeholder: int, pictures: Sequence[Picture]) -> np.ndarray:
        """Gives each `placeholder` its own id. `tokens` may end before the later pictures."""
        ids = [(key_of(each) << ROW_BITS) + np.arange(self.tokens_of(each)) for each in pictures]
        places = np.flatnonzero(tokens == placeholder)
        if len(places) not in np.cumsum([0, *map(len, ids)]):
            name = self.sizing.placeholder
            raise ImageError(f"The tokenizer does not give one {name} for each of an image's tokens.")
        tokens = tokens.astype(np.int64)
        tokens[places] = np.concatenate(ids)[: len(places)]
        return tokens

    def pictures_in(self, tokens: Sequence[int] | np.ndarray) -> list[Picture]:
        keys, rows = np.divmod(np.asarray(tokens, np.int64), 2**ROW_BITS)
        is_first = (keys >= FIRST_IMAGE_ID >> ROW_BITS) & (rows == 0)
        return [self.pictures[key] for key in keys[is_first].tolist()]

    def choose_size(self, pictures: Iterable[Picture]) -> tuple[int, str]:
        """A value for `data.image_size`, and the reason for it."""
        sizing = self.sizing
        if len(sizing.sizes) == 1:
            return sizing.size, "the only size that this model takes"
        sides = sorted(max(picture.width, picture.height) for picture in pictures)
        # If all images are enlarged to the limit, a few large ones must not set it.
        share, side = (
            ("90% of", sides[math.ceil(0.9 * len(sides)) - 1]) if sizing.scales_up else ("all", sides[-1])
        )
        most = min(USUAL_SIZE, sizing.size)
        size = min(sizing.sizes, key=lambda size: abs(math.log(size / min(side, most))))
        advice = ". Raise it if small print matters" if side > most and size < sizing.sizes[-1] else ""
        fit = "larger sizes are slow" if side > most else "this is the model's nearest size"
        return size, f"{share} the images are at most {side:,} pixels long, and {fit}{advice}"

    def save(self, folder: Path) -> None:
        """Writes the processor's files, so that a server sizes images as we did."""
        for name, fields in self.files.items():
            (folder / name).write_bytes(json_bytes(fields))


def open_vision(folder: Path, model: ModelArgs, name: str, image_size: int = 0) -> Vision:
    """How the model in `folder` takes images. `name` is for messages. An `image_size` of 0 is the model's."""
    files = {file: read_json(folder / file) for file in (IMAGE_FILE, OUTER_FILE)}
    outer = {key: value for key, value in files[OUTER_FILE].items() if not isinstance(value, dict)}
    settings = files[OUTER_FILE].get(NESTED) or files[IMAGE_FILE]
    vision = Vision(_why_blind(model, name.rpartition("/")[2] if Path(name).is_absolute() else name))
    if vision.can_see:
        try:
            vision.sizing = SIZINGS[model.wrapper](settings, outer)
        except (KeyError, TypeError, ValueError):  # only a run with images needs these files
            vision.refusal = f"The model's {IMAGE_FILE} is missing or damaged. Copy or download it again."
    require(vision.can_see or not image_size, "data.image_size", f"has no use. {vision.refusal}")
    if not vision.can_see:
        return vision

    limit = {}
    if image_size not in (0, vision.sizing.size):
        sizes = vision.sizing.sizes
        allowed = f"from {sizes[0]} to {sizes[-1]}" if len(sizes) > 9 else " or ".join(map(str, sizes))
        require(image_size in sizes, "data.image_size", f"must be {allowed} for this model")
        limit = vision.sizing.limit(image_size)
        vision.sizing = SIZINGS[model.wrapper](settings | limit, outer)
    vision.files = {name: fields for name, fields in files.items() if fields}
    if files[IMAGE_FILE]:
        files[IMAGE_FILE].update(limit)
    settings.update(limit)  # this may lie in OUTER_FILE
    return vision


def _why_blind(model: ModelArgs, name: str) -> str:
    if model.is_fallback:
        return (
            f"{name} runs through transformers, which is given no images. Use {SEEING} with `backend: own`."
        )
    if model.wrapper not in SIZINGS:
        return f"{name}, a {model.wrapper or model.family} model, takes no images here. Use {SEEING}."
    return ""
