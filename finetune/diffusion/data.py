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
from pathlib import Path
from typing import Any, Literal, NamedTuple

from finetune.config import convert
from finetune.data.findings import count_of, printable
from finetune.data.read.folders import walk_folder
from finetune.data.read.json_rows import object_from_pairs, parse_json
from finetune.data.read.records import ADVICE, NoHeader, Note, Record, encoding_note, find_encoding
from finetune.data.read.sources import read_records
from finetune.data.types import RowError
from finetune.diffusion.families import Family, Size, fit_size
from finetune.diffusion.media import KINDS, kind_of, measure
from finetune.diffusion.pipeline import digest_of, shared_among_ranks
from finetune.errors import SettingError, UserError, did_you_mean
from finetune.field_names import fold
from finetune.ranks.group import fail_on_all_ranks
from finetune.run.record import checksum

# --- A caption, a list or a JSON file that the user wrote, in any common encoding.

MAX_TEXT_BYTES = 256 * 2**20


def read_text(path: Path, given_encoding: str = "", notices: list[str] | None = None) -> str:
    """`notices` gets a line of the first file that is found to be in each code page."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(f"{path} is missing, or not a text file of at most {MAX_TEXT_BYTES >> 20} MiB")
        with path.open("rb") as file:
            encoding = find_encoding(file, given_encoding)
            if not given_encoding and notices is not None:
                _note_once(path, encoding_note(file, encoding, ""), notices)
        text = path.read_text(encoding).removesuffix("\x1a")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    except UnicodeError as error:
        raise UserError(f"Cannot read {path}: {error}. {ADVICE}") from error
    if "\0" in text:
        raise UserError(f"{path} is not text. Save it as UTF-8")
    return text


def _note_once(path: Path, found: Record | None, notices: list[str]) -> None:
    if found and isinstance(found.value, Note) and not any(found.value.text in said for said in notices):
        notices.append(found.value.at(path, found.line))


# --- `data.dataset_config`: a folder, or a JSON file that names folders and says how to read each.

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


# --- The media files in a dataset's folder, with their captions.

MAX_CAPTION_CHARS = 100_000
TABLES = ("metadata.csv", "metadata.jsonl", "metadata.json")
CAPTION_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")
MEDIA_LISTS = ("video.txt", "videos.txt", "image.txt", "images.txt")
CAPTIONER_OPENING = re.compile(
    r"^(in (the|this) (image|video|scene),|(the|this) (image|video|scene) "
    r"(shows|features|depicts|displays|captures|showcases|presents|portrays))\s+",
    re.IGNORECASE,
)


class Listed(NamedTuple):
    path: Path
    caption: str
    place: str  # where the caption stands
    entry: Entry


class _Row(NamedTuple):
    """As the user wrote it."""

    name: str
    caption: str
    place: str


def list_media(entry: Entry, problems: list[str], notices: list[str], encoding: str = "") -> list[Listed]:
    root = Path(entry.data_root).expanduser()
    files = walk_folder(root, set())
    table = _only_one(root, files, TABLES)
    if table:
        rows = list(_table_rows(table, problems, notices, encoding))
        used = {table}
    else:
        read = partial(read_text, given_encoding=encoding, notices=notices)
        rows, used = _text_rows(root, files, entry.kinds, problems, read)

    listed = []
    for row in rows:
        item = Listed(_find_file(root, row.name), _full_caption(row.caption, entry), row.place, entry)
        fault = _fault_of(item, row.name)
        if fault:
            problems.append(f"{row.place}: {fault}")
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


def _find_file(root: Path, name: str) -> Path:
    if os.path.exists(root / name):
        return root / name
    return root / name.strip().replace("\\", "/")


def _full_caption(written: str, entry: Entry) -> str:
    caption = written.strip()
    if entry.remove_common_llm_caption_prefixes:
        caption = CAPTIONER_OPENING.sub("", caption)
    return f"{entry.id_token} {caption}".strip()


def _fault_of(item: Listed, name: str) -> str:
    if not os.path.isfile(item.path):
        return f"there is no file {item.path}"
    if kind_of(item.path) not in item.entry.kinds:
        suffixes = [suffix for kind in item.entry.kinds for suffix in KINDS[kind]]
        return f"{name} must end in {', '.join(suffixes)}"
    if not 0 < len(item.caption) <= MAX_CAPTION_CHARS:
        return f"the caption must be 1 to {MAX_CAPTION_CHARS:,} characters"
    if re.search("[\ud800-\udfff]", item.caption):
        return f"the caption has bytes that cannot be decoded. {ADVICE}"
    return ""


def _text_rows(
    root: Path, files: Sequence[Path], kinds: Sequence[str], problems: list[str], read: Callable[[Path], str]
) -> tuple[list[_Row], set[Path]]:
    """From two lists, or else from a text file beside each media file. Also the text files that were read."""
    captions = _only_one(root, files, CAPTION_LISTS)
    names = _only_one(root, files, MEDIA_LISTS) if captions else None
    if captions and names:
        return _aligned_rows(names, captions, read), {captions, names}

    texts = {path.with_suffix(""): path for path in files if path.suffix.lower() == ".txt"}
    rows = []
    used = set()
    for path in files:
        if kind_of(path) not in kinds:
            continue
        text = texts.get(path.with_suffix(""))
        if text:
            used.add(text)
            rows.append(_Row(str(path.relative_to(root)), read(text), str(text)))
        else:
            problems.append(f"{path} has no caption. Write one in {path.with_suffix('.txt').name}")
    return rows, used


def _aligned_rows(names: Path, captions: Path, read: Callable[[Path], str]) -> list[_Row]:
    left, right = (read(path).rstrip().split("\n") for path in (names, captions))
    if len(left) != len(right):
        raise UserError(f"{names} has {len(left)} lines, but {captions} has {len(right)}. Make them match")
    return [
        _Row(name, caption, f"{captions}, line {line}")
        for line, (name, caption) in enumerate(zip(left, right, strict=True), 1)
        if name.strip() or caption.strip()
    ]


def _table_rows(path: Path, problems: list[str], notices: list[str], encoding: str) -> Iterator[_Row]:
    wanted = "A row needs `file_name` and `caption`, both as text; a CSV file names them in its header."
    with path.open("rb") as file:
        # The reader finds a table's header by the columns that it is told of.
        for line, value, _ in read_records(
            file, path.suffix.lower(), {"input": "file_name"}, "instruct_data", encoding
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
                yield _Row(name, caption, place)
            elif isinstance(row, Note):
                notices.append(row.at(path, line))
            else:
                is_about_file = isinstance(row, RowError) and not isinstance(row, NoHeader)
                problems.append(f"{place}: {row.cause if is_about_file else wanted}")


# --- The samples of a run: each file is read once before training, and given the size of a bucket.

CACHE = "diffusion/v1"  # raise the version with any change to what is stored
SHOWN_PROBLEMS = 100
SHOWN_SIZES = 12


class Sample(NamedTuple):
    path: Path
    caption: str
    digest: str  # of the file
    frames_in_file: int
    size: Size
    reshape_mode: str

    @property
    def pixels_key(self) -> tuple[str, int, Size, str]:
        """All that decides its pixels."""
        return self.digest, self.frames_in_file, self.size, self.reshape_mode


class Dataset(NamedTuple):
    train: list[Sample]
    eval: list[Sample]
    notices: list[str]

    @property
    def eval_fingerprint(self) -> str:
        """Empty if there is no eval data."""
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
        note = cache / "sizes" / digest / kind_of(path)
        with suppress(OSError, ValueError, TypeError):
            return digest, Size(*json.loads(note.read_bytes()))
        size = measure(path)
    except (UserError, OSError) as error:
        return str(error)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(size))
    return digest, size


def read_samples(
    dataset_config: str, cache_folder: Path, family: Family, encoding: str = ""
) -> tuple[list[Sample], list[str]]:
    """And notices. Call it on every rank."""
    problems: list[str] = []
    notices: list[str] = []
    with fail_on_all_ranks():
        entries = read_entries(dataset_config, encoding, notices)
        listed = [item for entry in entries for item in list_media(entry, problems, notices, encoding)]
    paths = [item.path for item in listed]
    found = shared_among_ranks(lambda path: _inspect(path, cache_folder / CACHE), paths)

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
    with fail_on_all_ranks():
        if problems:
            raise UserError(_describe_problems(problems))
    return samples, notices


def _describe_problems(problems: list[str]) -> str:
    lines = ["The data has faults:", *problems[:SHOWN_PROBLEMS]]
    if len(problems) > SHOWN_PROBLEMS:
        lines.append(f"and {len(problems) - SHOWN_PROBLEMS:,} more")
    return printable("\n  ".join(lines))


def digests_to_hold_out(digests: Sequence[str], fraction: float) -> set[str]:
    """A file's side depends on its content alone: copies stay together, and new files move no old one."""
    if not fraction:
        return set()
    draws = {digest: int(digest[:12], 16) / 16**12 for digest in digests}
    limit = max(fraction, min(draws.values()))  # at least one is held out
    if max(draws.values()) <= limit:
        raise UserError("`data.eval_fraction` holds out every file. Lower it, or add files that differ")
    return {digest for digest, draw in draws.items() if draw <= limit}


def fingerprint(samples: Sequence[Sample]) -> str:
    """Of what is trained on, wherever its files lie."""
    return digest_of([(sample.caption, *sample.pixels_key) for sample in samples])
