"""From `data.dataset_config` to a list of media files with their captions."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

from finetune.config import convert
from finetune.data.read.files import find_encoding, read_records
from finetune.data.read.json_rows import object_from_pairs, parse_json
from finetune.data.read.paths import walk_folder
from finetune.data.read.records import Note
from finetune.data.types import RowError
from finetune.diffusion.families import Size
from finetune.diffusion.media import KINDS, kind_of
from finetune.errors import SettingError, UserError, did_you_mean
from finetune.field_names import fold

MAX_TEXT_BYTES = 256 * 2**20
MAX_CAPTION_CHARS = 100_000
LARGEST = Size(10_000, 16_384, 16_384)
CAPTION_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")
MEDIA_LISTS = ("video.txt", "videos.txt", "image.txt", "images.txt")
CAPTIONER_OPENING = re.compile(
    r"^(in (the|this) (image|video|scene),|(the|this) (image|video|scene) "
    r"(shows|features|depicts|displays|captures|showcases|presents|portrays))\s+",
    re.IGNORECASE,
)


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
        for kind, sides in (("image", Size._fields[1:]), ("video", Size._fields)):
            key, limits = f"{kind}_resolution_buckets", LARGEST[-len(sides) :]
            for bucket in getattr(self, key):
                if self.dataset_type not in (None, kind):
                    raise SettingError(key, f"has no use with `dataset_type` {self.dataset_type}. Remove it")
                if len(bucket) != len(sides) or any(
                    not 0 < n <= m for n, m in zip(bucket, limits, strict=True)
                ):
                    raise SettingError(key, f"has {bucket}. Write [{', '.join(sides)}], up to {list(limits)}")

    def buckets(self, kind: str) -> list[Size]:
        if kind == "image":
            return [Size(1, *sides) for sides in self.image_resolution_buckets]
        return [Size(*sides) for sides in self.video_resolution_buckets]


class Listed(NamedTuple):
    path: Path
    caption: str
    place: str  # where the caption stands
    entry: Entry


def read_text(path: Path) -> str:
    try:
        if not path.is_file() or path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(f"{path} is missing, or not a text file of at most {MAX_TEXT_BYTES >> 20} MiB")
        with path.open("rb") as file:
            encoding = find_encoding(file)
        text = path.read_text(encoding).removesuffix("\x1a")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path}: {error}. It must be text, best in UTF-8") from error
    if "\0" in text:
        raise UserError(f"{path} is not text. Save it as UTF-8")
    return text


def read_entries(dataset_config: str) -> list[Entry]:
    path = Path(dataset_config).expanduser()
    if not dataset_config or not os.path.exists(path):
        raise SettingError(
            "data.dataset_config", f"is `{dataset_config}`. Name a folder or a dataset JSON file"
        )
    if path.is_dir():
        return [Entry(str(path))]
    try:
        config = json.loads(read_text(path), object_pairs_hook=object_from_pairs)
    except (json.JSONDecodeError, RecursionError, RowError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    listed = config.get("datasets") if isinstance(config, dict) and len(config) == 1 else None
    if not (listed and isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed)):
        raise UserError(f'{path} must be {{"datasets": [{{"data_root": ...}}]}}; see docs/diffusion.md')
    entries, known = [], [each.name for each in fields(Entry)]
    for number, entry in enumerate(listed, 1):
        if "dataset_file" in entry and "data_root" not in entry:
            entry["data_root"] = entry.pop("dataset_file")
        try:
            if unknown := min(entry.keys() - known, default=""):
                raise SettingError(unknown, f"is not among {', '.join(known)}.{did_you_mean(unknown, known)}")
            entries.append(convert(entry, Entry, ""))
        except SettingError as error:
            raise UserError(f"{path}, dataset {number}: {error}") from error
    return entries


def list_media(entry: Entry, problems: list[str], notices: list[str]) -> list[Listed]:
    root = Path(entry.data_root).expanduser()
    files, kinds = walk_folder(root, set()), [entry.dataset_type] if entry.dataset_type else list(KINDS)

    def only_one(*names: str) -> Path | None:
        found = [path for path in files if path.parent == root and path.name.lower() in names]
        if len(found) > 1:
            raise UserError(f"{root} has both {found[0].name} and {found[1].name}. Keep one")
        return found[0] if found else None

    if table := only_one("metadata.csv", "metadata.jsonl", "metadata.json"):
        used, rows = {table}, list(_table_rows(table, problems, notices))
    elif (captions := only_one(*CAPTION_LISTS)) and (names := only_one(*MEDIA_LISTS)):
        used, rows = {captions, names}, _aligned_rows(names, captions)
    else:
        beside = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
        used, rows = set(), []
        for path in (path for path in files if kind_of(path) in kinds):
            if text := beside.get(path.with_suffix("")):
                used.add(text)
                rows.append((str(path.relative_to(root)), read_text(text), str(text)))
            else:
                problems.append(f"{path} has no caption. Write one in {path.with_suffix('.txt').name}")

    listed = []
    for name, caption, place in rows:
        path, caption = root / name, caption.strip()
        path = path if os.path.exists(path) else root / name.strip().replace("\\", "/")
        if entry.remove_common_llm_caption_prefixes:
            caption = CAPTIONER_OPENING.sub("", caption)
        caption = f"{entry.id_token} {caption}".strip()
        if not os.path.isfile(path):
            problems.append(f"{place}: there is no file {path}")
        elif kind_of(path) not in kinds:
            problems.append(f"{place}: {name} must end in {', '.join(e for k in kinds for e in KINDS[k])}")
        elif not 0 < len(caption) <= MAX_CAPTION_CHARS or re.search("[\ud800-\udfff]", caption):
            problems.append(f"{place}: the caption must be 1 to {MAX_CAPTION_CHARS:,} characters of UTF-8")
        else:
            listed.append(Listed(path, caption, place, entry))
    used |= {item.path for item in listed}
    if others := [str(path.relative_to(root)) for path in files if path not in used]:
        notices.append(f"{len(others)} file(s) in {root} are not used, such as {', '.join(others[:5])}")
    if not rows:
        problems.append(f"{table or root} has no captioned {' or '.join(kinds)} files; see docs/diffusion.md")
    return listed


def _aligned_rows(names: Path, captions: Path) -> list[tuple[str, str, str]]:
    left, right = (read_text(path).rstrip().split("\n") for path in (names, captions))
    if len(left) != len(right):
        raise UserError(f"{names} has {len(left)} lines, but {captions} has {len(right)}. Make them match")
    pairs = enumerate(zip(left, right, strict=True), 1)
    return [(name, text, f"{captions}, line {line}") for line, (name, text) in pairs if (name + text).strip()]


def _table_rows(path: Path, problems: list[str], notices: list[str]) -> Iterator[tuple[str, str, str]]:
    wanted = "A row needs `file_name` and `caption`, both as text; a CSV file names them in its header."
    with path.open("rb") as file:
        # The reader finds a table's header by the columns that it is told of.
        for line, value, _ in read_records(
            file, path.suffix.lower(), {"input": "file_name"}, "instruct_data"
        ):
            place = f"{path}, line {line}"
            try:
                row: Any = parse_json(value) if isinstance(value, str) else value
            except RowError as error:
                row = error
            cells = {fold(key): cell for key, cell in row.items()} if isinstance(row, dict) else {}
            name = cells.get("file_name")
            caption = next((cells[key] for key in ("caption", "text", "prompt") if key in cells), None)
            if name and isinstance(name, str) and isinstance(caption, str):
                yield name, caption, place
            elif isinstance(row, Note):
                notices.append(f"{place} {row.text}")
            else:
                is_about_file = isinstance(row, RowError) and "data.columns" not in row.cause
                problems.append(f"{place}: {row.cause if is_about_file else wanted}")
