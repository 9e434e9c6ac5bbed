"""`data.dataset_config`: from folders of media and captions to the samples of a run."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from operator import le
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from finetune.args import TrainArgs
from finetune.config import convert
from finetune.console import printable
from finetune.data.dataset import fold_of
from finetune.data.findings import count_of
from finetune.data.read.folders import walk_folder
from finetune.data.read.json_rows import object_from_pairs, parse_json
from finetune.data.read.records import ADVICE, NoHeader, Note, ReadOptions, encoding_note, find_encoding
from finetune.data.read.sources import read_rows
from finetune.data.types import RowError
from finetune.diffusion.families import Family, Size, fit_size
from finetune.diffusion.media import KINDS, kind_of, measure
from finetune.diffusion.pipeline import digest_of, shared_among_ranks
from finetune.errors import SettingError, UserError, did_you_mean, require
from finetune.field_names import fold
from finetune.ranks.group import fail_on_all_ranks
from finetune.run.record import checksum

MAX_TEXT_BYTES = 256 * 2**20
LARGEST = Size(10_000, 16_384, 16_384)
MAX_CAPTION_CHARS = 100_000
TABLES = ("metadata.csv", "metadata.jsonl", "metadata.json")
CAPTION_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")
MEDIA_LISTS = ("video.txt", "videos.txt", "image.txt", "images.txt")
CAPTIONER_OPENING = re.compile(
    r"^(in (the|this) (image|video|scene),|(the|this) (image|video|scene) "
    r"(shows|features|depicts|displays|captures|showcases|presents|portrays))\s+",
    re.IGNORECASE,
)
CACHE = "diffusion/v1"  # raise the version with any change to what is stored
SHOWN_PROBLEMS = 100
SHOWN_SIZES = 12

Row = tuple[str, str, str]  # a media file's name, its caption, and where they were written (for errors)


def read_text(path: Path, encoding: str, notices: list[str]) -> str:
    """Reads a text file. If it has to guess the encoding, it says so in `notices`, once per code page."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(f"{path} is missing, or not a text file of at most {MAX_TEXT_BYTES >> 20} MiB")
        with path.open("rb") as file:
            found = find_encoding(file, encoding)
            note = None if encoding else encoding_note(file, found, "")
        text = path.read_text(found).removesuffix("\x1a")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    except UnicodeError as error:
        raise UserError(f"Cannot read {path}: {error}. {ADVICE}") from error
    if "\0" in text:
        raise UserError(f"{path} is not text. Save it as UTF-8")
    if note and isinstance(note.value, Note) and not any(note.value.text in said for said in notices):
        notices.append(note.value.at(path, note.line))
    return text


# --- The JSON file that names folders, and says how to read each.


@dataclass
class Entry:
    """One of the `datasets` in the JSON file."""

    data_root: str = ""
    dataset_type: Literal["image", "video"] | None = None  # None accepts both images and videos
    id_token: str = ""
    image_resolution_buckets: list[list[int]] = field(default_factory=list)
    video_resolution_buckets: list[list[int]] = field(default_factory=list)
    reshape_mode: Literal["bicubic", "center_crop", "resize_crop"] = "bicubic"
    remove_common_llm_caption_prefixes: bool = False

    def __post_init__(self) -> None:
        is_folder = bool(self.data_root) and os.path.isdir(Path(self.data_root).expanduser())
        fix = "Correct it, or download a Hub dataset first"
        require(
            is_folder, "data_root", f"is `{self.data_root}`, which is not a folder in {Path.cwd()}. {fix}"
        )
        for kind, sides in {"image": Size._fields[1:], "video": Size._fields}.items():
            key = f"{kind}_resolution_buckets"
            limits = [getattr(LARGEST, side) for side in sides]
            for bucket in getattr(self, key):
                require(
                    kind in self.kinds, key, f"has no use with `dataset_type` {self.dataset_type}. Remove it"
                )
                fits = len(bucket) == len(sides) and min(bucket) > 0 and all(map(le, bucket, limits))
                require(fits, key, f"has {bucket}. Write [{', '.join(sides)}], up to {limits}")

    @property
    def kinds(self) -> list[str]:
        return [self.dataset_type] if self.dataset_type else list(KINDS)

    def buckets(self, kind: str) -> list[Size]:
        if kind == "image":
            return [Size(1, *sides) for sides in self.image_resolution_buckets]
        return [Size(*sides) for sides in self.video_resolution_buckets]


def read_entries(dataset_config: str, encoding: str, notices: list[str]) -> list[Entry]:
    path = Path(dataset_config).expanduser()
    exists = bool(dataset_config) and os.path.exists(path)
    require(exists, "data.dataset_config", f"is `{dataset_config}`. Name a folder or a dataset JSON file")
    if path.is_dir():
        return [Entry(str(path))]
    try:
        config = json.loads(read_text(path, encoding, notices), object_pairs_hook=object_from_pairs)
    except (json.JSONDecodeError, RecursionError, RowError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    listed = config.get("datasets") if isinstance(config, dict) and len(config) == 1 else None
    if not (listed and isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed)):
        raise UserError(f'{path} must be {{"datasets": [{{"data_root": ...}}]}}; see docs/diffusion.md')
    known = [each.name for each in fields(Entry)]
    entries = []
    for number, given in enumerate(listed, 1):
        if "dataset_file" in given and "data_root" not in given:
            given["data_root"] = given.pop("dataset_file")
        try:
            for key in given:
                require(key in known, key, f"is not among {', '.join(known)}.{did_you_mean(key, known)}")
            entries.append(convert(given, Entry, ""))
        except SettingError as error:
            raise UserError(f"{path}, dataset {number}: {error}") from error
    return entries


# --- The media files in a dataset's folder, with their captions.


class Listed(NamedTuple):
    path: Path
    caption: str
    entry: Entry


def list_media(entry: Entry, problems: list[str], notices: list[str], encoding: str = "") -> list[Listed]:
    root = Path(entry.data_root).expanduser()
    files = walk_folder(root, set())
    table = _only_one(root, files, TABLES)
    if table:
        rows = list(_table_rows(table, problems, notices, encoding))
        used = {table}
    else:
        read = partial(read_text, encoding=encoding, notices=notices)
        rows, used = _text_rows(root, files, entry.kinds, problems, read)

    listed = []
    for name, caption, place in rows:
        path = root / (name if os.path.exists(root / name) else name.strip().replace("\\", "/"))
        caption = caption.strip()
        if entry.remove_common_llm_caption_prefixes:
            caption = CAPTIONER_OPENING.sub("", caption)
        item = Listed(path, f"{entry.id_token} {caption}".strip(), entry)
        fault = _fault_of(item)
        if fault:
            problems.append(f"{place}: {fault}")
        else:
            listed.append(item)

    used |= {item.path for item in listed}
    others = [str(path.relative_to(root)) for path in files if path not in used]
    if others:
        notices.append(f"{len(others)} file(s) in {root} are not used, such as {', '.join(others[:5])}")
    if not rows:
        kinds = " or ".join(entry.kinds)
        problems.append(f"{table or root} has no captioned {kinds} files; see docs/diffusion.md")
    return listed


def _only_one(root: Path, files: Sequence[Path], names: Sequence[str]) -> Path | None:
    found = [path for path in files if path.parent == root and path.name.lower() in names]
    if len(found) > 1:
        raise UserError(f"{root} has both {found[0].name} and {found[1].name}. Keep one")
    return found[0] if found else None


def _fault_of(item: Listed) -> str:
    if not os.path.isfile(item.path):
        return f"there is no file {item.path}"
    if kind_of(item.path) not in item.entry.kinds:
        suffixes = [suffix for kind in item.entry.kinds for suffix in KINDS[kind]]
        return f"{item.path.name} must end in {', '.join(suffixes)}"
    if not 0 < len(item.caption) <= MAX_CAPTION_CHARS:
        return f"the caption must be 1 to {MAX_CAPTION_CHARS:,} characters"
    if re.search("[\ud800-\udfff]", item.caption):
        return f"the caption has bytes that cannot be decoded. {ADVICE}"
    return ""


def _text_rows(
    root: Path, files: Sequence[Path], kinds: Sequence[str], problems: list[str], read: Callable[[Path], str]
) -> tuple[list[Row], set[Path]]:
    """Captions from parallel lists of names and captions, or else from a .txt beside each media file.

    Returns the rows, and the text files that were read.
    """
    captions = _only_one(root, files, CAPTION_LISTS)
    names = _only_one(root, files, MEDIA_LISTS) if captions else None
    if captions and names:
        left, right = (read(path).rstrip().split("\n") for path in (names, captions))
        if len(left) != len(right):
            raise UserError(
                f"{names} has {len(left)} lines, but {captions} has {len(right)}. Make them match"
            )
        pairs = enumerate(zip(left, right, strict=True), 1)
        rows = [
            (name, text, f"{captions}, line {line}") for line, (name, text) in pairs if (name + text).strip()
        ]
        return rows, {captions, names}

    texts = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
    rows = []
    used = set()
    for path in files:
        if kind_of(path) not in kinds:
            continue
        text = texts.get(path.with_suffix(""))
        if text:
            used.add(text)
            rows.append((str(path.relative_to(root)), read(text), str(text)))
        else:
            problems.append(f"{path} has no caption. Write one in {path.with_suffix('.txt').name}")
    return rows, used


def _table_rows(path: Path, problems: list[str], notices: list[str], encoding: str) -> Iterator[Row]:
    wanted = "A row needs `file_name` and `caption`, both as text; a CSV file names them in its header."
    options = ReadOptions(columns={"input": "file_name"}, encoding=encoding)  # identifies the header row
    with path.open("rb") as file:
        for line, value, _ in read_rows(file, path.suffix.lower(), options):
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
                notices.append(row.at(path, line))
            else:
                is_about_file = isinstance(row, RowError) and not isinstance(row, NoHeader)
                problems.append(f"{place}: {row.cause if is_about_file else wanted}")


# --- The samples of a run: each file is decoded once before training, and given the size of a bucket.


class Sample(NamedTuple):
    path: Path
    caption: str
    digest: str  # a hash of the file's bytes
    frames_in_file: int
    size: Size
    reshape_mode: str

    @property
    def pixels_key(self) -> tuple[str, int, Size, str]:
        """Everything that determines the sample's pixels: the key of its cached latents."""
        return self.digest, self.frames_in_file, self.size, self.reshape_mode


class Dataset(NamedTuple):
    train: list[Sample]
    eval: list[Sample]
    notices: list[str]

    @property
    def fingerprint(self) -> str:
        """A hash of the training samples' captions, contents and sizes. The files' paths play no part."""
        return digest_of([(sample.caption, *sample.pixels_key) for sample in self.train])

    @property
    def eval_fingerprint(self) -> str:
        """A hash of the eval samples, in any order. Empty if there are none."""
        scored = sorted((sample.pixels_key, sample.caption) for sample in self.eval)
        return hashlib.sha256(repr(scored).encode()).hexdigest() if scored else ""

    def summary(self) -> str:
        lines = []
        for use, samples in (("Train", self.train), ("Eval", self.eval)):
            if samples:
                sizes = Counter(sample.size for sample in samples).most_common()
                listed = [f"{count:,} at {size}" for size, count in sizes[:SHOWN_SIZES]]
                if len(sizes) > SHOWN_SIZES:
                    listed.append("...")
                lines.append(f"{use}: {count_of(len(samples), 'sample')}; {', '.join(listed)}")
        return "\n".join([*lines, "Sizes are frames x height x width"])


def _inspect(path: Path, cache: Path) -> tuple[str, Size] | str:
    """The file's digest and size, or what is wrong with it. The same bytes are decoded only once."""
    try:
        digest = checksum(path)
        cached = cache / "sizes" / digest / kind_of(path)
        with suppress(OSError, ValueError, TypeError):
            return digest, Size(*json.loads(cached.read_bytes()))
        size = measure(path)
    except (UserError, OSError) as error:
        return str(error)
    with suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        cached.write_text(json.dumps(size))
    return digest, size


def _read_samples(args: TrainArgs, family: Family, notices: list[str]) -> list[Sample]:
    problems: list[str] = []
    encoding = args.data.code_page
    with fail_on_all_ranks():
        entries = read_entries(args.data.dataset_config, encoding, notices)
        listed = [item for entry in entries for item in list_media(entry, problems, notices, encoding)]
    paths = [item.path for item in listed]
    found = shared_among_ranks(lambda path: _inspect(path, args.cache_folder / CACHE), paths)

    samples = []
    files_by_remark: dict[str, list[Path]] = {}
    for item, facts in zip(listed, found, strict=True):
        if isinstance(facts, str):
            problems.append(facts)
            continue
        digest, own = facts
        size, remarks = fit_size(own, item.entry.buckets(kind_of(item.path)), family)
        for remark in remarks:
            files_by_remark.setdefault(remark, []).append(item.path)
        mode = item.entry.reshape_mode
        if mode == "center_crop" and (own.height < size.height or own.width < size.width):
            problems.append(f"{item.path} is {own}, too small for `center_crop` to {size}. Use `resize_crop`")
        samples.append(Sample(item.path, item.caption, digest, own.frames, size, mode))
    for remark, files in files_by_remark.items():
        notices.append(f"{remark} ({count_of(len(files), 'file')}, such as {files[0]})")
    if len(problems) > SHOWN_PROBLEMS:
        problems[SHOWN_PROBLEMS:] = [f"and {len(problems) - SHOWN_PROBLEMS:,} more"]
    with fail_on_all_ranks():
        if problems:
            raise UserError(printable("\n  ".join(["The data has faults:", *problems])))
    return samples


def _digests_to_hold_out(digests: Sequence[str], fraction: float) -> set[str]:
    """Picks eval files by content hash, so copies stay together and new files do not reshuffle the split."""
    if not fraction:
        return set()
    draws = {digest: int(digest[:12], 16) / 16**12 for digest in digests}
    limit = max(fraction, min(draws.values()))  # at least one is held out
    if max(draws.values()) <= limit:
        raise UserError("`data.eval_fraction` holds out every file. Lower it, or add files that differ")
    return {digest for digest, draw in draws.items() if draw <= limit}


def load_dataset(args: TrainArgs, family: Family) -> Dataset:
    """Reads and checks the samples, and splits them into train and eval. Call it on every rank."""
    notices: list[str] = []
    samples = _read_samples(args, family, notices)
    digests = [sample.digest for sample in samples]
    with fail_on_all_ranks():
        if args.eval_fold:
            held = set(fold_of(np.array(digests), args.eval_fold, args.folds))
        else:
            held = _digests_to_hold_out(digests, args.data.eval_fraction)
    train = [sample for sample in samples if sample.digest not in held]
    held_out = [sample for sample in samples if sample.digest in held]
    if held_out and args.no_eval:
        notices.append(f"`data.eval_fraction` holds out {len(held_out):,} sample(s), despite `no_eval`")
        held_out = []
    return Dataset(train, held_out, [printable(notice) for notice in notices])
