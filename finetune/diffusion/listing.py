"""The media files in a dataset's folder, with their captions."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from finetune.data.read.encoding import ADVICE
from finetune.data.read.files import read_records
from finetune.data.read.folders import walk_folder
from finetune.data.read.json_values import parse_json
from finetune.data.read.records import NoHeader, Note
from finetune.data.types import RowError
from finetune.diffusion.entries import Entry
from finetune.diffusion.media import KINDS, kind_of
from finetune.diffusion.text_file import read_text
from finetune.errors import UserError
from finetune.field_names import fold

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
