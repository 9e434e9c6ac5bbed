"""From `path[:weight],...` to files."""

import math
import os
from pathlib import Path
from typing import NamedTuple

from finetune.errors import UserError, did_you_mean

ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
TEXT_SUFFIXES = (".txt", ".md")
NOT_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos"}


class SourceSpec(NamedTuple):
    name: str  # the path as the user wrote it
    setting: str  # data, instruct_data or eval_instruct_data
    weight: float | None
    files: list[Path]
    left_out: list[Path]  # a folder's other files


def parse_sources(value: str | list[str], setting: str) -> list[SourceSpec]:
    specs: dict[Path, SourceSpec] = {}
    for item in _split_at_commas(value) if isinstance(value, str) else value:
        if not item.strip():
            continue
        name, weight = _split_weight(item)
        if weight is not None and not 0 < weight < math.inf:
            raise UserError(f"`data.{setting}`: the weight in `{item}` must be a number above 0.")
        path = Path(os.path.expanduser(name))
        if not name or not _exists(name):
            raise UserError(f"`data.{setting}`: {_why_missing(name, path)}")
        if path.resolve() in specs:
            raise UserError(f"`data.{setting}` lists {name} twice. To draw it more often, write `path:2`.")
        specs[path.resolve()] = SourceSpec(name, setting, weight, *_list_files(path, setting))
    return list(specs.values())


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def _split_at_commas(text: str) -> list[str]:
    """A comma separates two sources, unless it is inside the name of something that exists."""
    pieces, items = text.split(","), []
    while pieces:
        longest_first = range(len(pieces), 1, -1)
        count = next((n for n in longest_first if _exists(_split_weight(",".join(pieces[:n]))[0])), 1)
        items.append(",".join(pieces[:count]))
        pieces = pieces[count:]
    return items


def _split_weight(item: str) -> tuple[str, float | None]:
    """A colon starts a weight only if a number follows it and no file has that whole name."""
    item = item if _exists(item) else item.strip()
    name, colon, tail = item.rpartition(":")
    if not colon or _exists(item):
        return item, None
    try:
        return name.strip(), float(tail)
    except ValueError:
        return item, None


def _why_missing(name: str, path: Path) -> str:
    if "://" in name:
        return "a source must be a local file or folder, not a URL. Download it first."
    before, _, tail = name.rpartition(":")
    if _exists(before):
        return f"the weight `{tail}` after {before} is not a number. Write it like `{before}:0.5`."
    neighbours = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
    where = "" if path.is_absolute() else f" (looked in {Path.cwd()})"
    return f"there is no file or folder `{name}`{where}.{did_you_mean(path.name, neighbours)}"


def _list_files(path: Path, setting: str) -> tuple[list[Path], list[Path]]:
    if path.is_file():
        return [path], []
    if not path.is_dir():
        raise UserError(f"`data.{setting}`: {path} is a pipe or a device. Save the data to a file.")
    suffixes = ROW_SUFFIXES if setting == "instruct_data" else ROW_SUFFIXES + TEXT_SUFFIXES
    files: list[Path] = []
    left_out: list[Path] = []
    for file in walk_folder(path, set()):
        is_data = suffix_of(file) in suffixes and file.stem.lower() not in NOT_DATA
        (files if is_data else left_out).append(file)
    if not files:
        raise UserError(f"`data.{setting}`: the folder {path} has no file ending in {', '.join(suffixes)}.")
    return files, left_out


def walk_folder(folder: Path, seen: set[Path]) -> list[Path]:
    """Every file that is not hidden, by name. `seen` stops a loop of links."""
    seen.add(folder.resolve())
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    except OSError as error:
        raise UserError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    files = []
    for entry in entries:
        if not entry.is_dir():
            files.append(entry)
        elif entry.resolve() not in seen:
            files += walk_folder(entry, seen)
    return files
