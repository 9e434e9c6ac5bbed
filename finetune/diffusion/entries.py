"""`data.dataset_config`: a folder, or a JSON file that names folders and says how to read each."""

import json
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from finetune.config import convert
from finetune.data.read.json_values import object_from_pairs
from finetune.data.types import RowError
from finetune.diffusion.families import Size
from finetune.diffusion.media import KINDS
from finetune.diffusion.text_file import read_text
from finetune.errors import SettingError, UserError, did_you_mean

LARGEST = Size(10_000, 16_384, 16_384)


@dataclass
class Entry:
    """One of the `datasets` in the JSON file."""

    data_root: str = ""
    dataset_type: Literal["image", "video"] | None = None  # both
    id_token: str = ""
    image_resolution_buckets: list[list[int]] = field(default_factory=list)
    video_resolution_buckets: list[list[int]] = field(default_factory=list)
    reshape_mode: Literal["bicubic", "center_crop", "resize_crop"] = "bicubic"
    remove_common_llm_caption_prefixes: bool = False

    def __post_init__(self) -> None:
        if not self.data_root or not os.path.isdir(Path(self.data_root).expanduser()):
            where = f"(looked in {Path.cwd()}). Correct it, or download a Hub dataset first"
            raise SettingError("data_root", f"is `{self.data_root}`, which is not a folder {where}")
        self._check_buckets("image", self.image_resolution_buckets, ["height", "width"])
        self._check_buckets("video", self.video_resolution_buckets, ["frames", "height", "width"])

    def _check_buckets(self, kind: str, buckets: list[list[int]], sides: list[str]) -> None:
        key = f"{kind}_resolution_buckets"
        if buckets and kind not in self.kinds:
            raise SettingError(key, f"has no use with `dataset_type` {self.dataset_type}. Remove it")
        limits = [getattr(LARGEST, side) for side in sides]
        for bucket in buckets:
            is_within_limits = all(0 < side <= limit for side, limit in zip(bucket, limits, strict=False))
            if len(bucket) != len(sides) or not is_within_limits:
                raise SettingError(key, f"has {bucket}. Write [{', '.join(sides)}], up to {limits}")

    @property
    def kinds(self) -> list[str]:
        return [self.dataset_type] if self.dataset_type else list(KINDS)

    def buckets(self, kind: str) -> list[Size]:
        if kind == "image":
            return [Size(1, *sides) for sides in self.image_resolution_buckets]
        return [Size(*sides) for sides in self.video_resolution_buckets]


def read_entries(dataset_config: str, encoding: str = "", notices: list[str] | None = None) -> list[Entry]:
    path = Path(dataset_config).expanduser()
    if not dataset_config or not os.path.exists(path):
        raise SettingError(
            "data.dataset_config", f"is `{dataset_config}`. Name a folder or a dataset JSON file"
        )
    if path.is_dir():
        return [Entry(str(path))]
    try:
        config = json.loads(read_text(path, encoding, notices), object_pairs_hook=object_from_pairs)
    except (json.JSONDecodeError, RecursionError, RowError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    listed = config.get("datasets") if isinstance(config, dict) and len(config) == 1 else None
    if not (listed and isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed)):
        raise UserError(f'{path} must be {{"datasets": [{{"data_root": ...}}]}}; see docs/diffusion.md')
    entries = []
    for number, given in enumerate(listed, 1):
        try:
            entries.append(_as_entry(given))
        except SettingError as error:
            raise UserError(f"{path}, dataset {number}: {error}") from error
    return entries


def _as_entry(given: dict[str, Any]) -> Entry:
    if "dataset_file" in given and "data_root" not in given:
        given["data_root"] = given.pop("dataset_file")
    known = [each.name for each in fields(Entry)]
    unknown = min(given.keys() - known, default="")
    if unknown:
        raise SettingError(unknown, f"is not among {', '.join(known)}.{did_you_mean(unknown, known)}")
    return convert(given, Entry, "")
