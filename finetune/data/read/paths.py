"""From `path[:weight],...` to files, and to their bytes."""

import os
import re
from collections.abc import Sequence
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from finetune.data_args import DATA_VERSION
from finetune.errors import UserError, did_you_mean
from finetune.field_names import Wording

MAX_WEIGHT = 1e30  # so that their sum is finite
HUB = "hf://"
Stamps = list[tuple[int, int]]  # each file's size and time of change


class SourceSpec(NamedTuple):
    name: str  # the path as the user wrote it
    setting: str  # data, instruct_data or eval_instruct_data
    weight: float | None
    files: list[Path]
    left_out: list[Path]  # a folder's other files
    encoding: str = ""  # `data.encoding`
    sheet: str = ""  # `data.sheet`
    wording: Wording = Wording()
    has_pairs: bool = False  # whether `preference.loss` is set
    spellings: tuple[str, ...] = ()  # `data.spellings`
    version: int = DATA_VERSION  # `data.version`

    @property
    def is_eval(self) -> bool:
        return self.setting == "eval_instruct_data"


def parse_sources(value: str | list[str], setting: str, hub_commits: Sequence[str] = ()) -> list[SourceSpec]:
    specs: dict[Path | str, SourceSpec] = {}
    for item in _items(value):
        name, weight = _split_weight(item)
        if weight is not None and not 0 < weight <= MAX_WEIGHT:
            raise UserError(
                f"`data.{setting}`: the weight in `{item}` must be a number above 0, up to {MAX_WEIGHT}."
            )
        path = Path(os.path.expanduser(name))
        place: Path | str = name
        if name.startswith(HUB):
            from finetune.data.read.hub import fetch_files

            files, left_out = fetch_files(name, setting, hub_commits)
        elif name and _exists(name):
            place = path.resolve()
            files, left_out = _list_files(path, setting)
        else:
            raise UserError(f"`data.{setting}`: {_why_missing(name, path)}")
        if place in specs:
            raise UserError(f"`data.{setting}` lists {name} twice. To draw it more often, write `path:2`.")
        specs[place] = SourceSpec(name, setting, weight, files, left_out)
    return list(specs.values())


def with_one_split(spec: SourceSpec) -> SourceSpec:
    """A local folder follows the Hub's rule. A source on the Hub has been through it before its download."""
    folder = Path(os.path.expanduser(spec.name))
    if not folder.is_dir():
        return spec
    from finetune.data.read.folders import one_split_of

    files = one_split_of(folder, spec.files, spec.name)
    return spec._replace(files=files, left_out=spec.left_out + sorted(set(spec.files) - set(files)))


def source_names(value: str | list[str]) -> list[str]:
    return [_split_weight(item)[0] for item in _items(value)]


def hub_names(value: str | list[str]) -> list[str]:
    """The sources that are on the Hub."""
    return [name for name in source_names(value) if name.startswith(HUB)]


def _items(value: str | list[str]) -> list[str]:
    items = _split_at_commas(value) if isinstance(value, str) else value
    return [item for item in items if item.strip()]


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def _split_at_commas(text: str) -> list[str]:
    """A comma separates two sources, unless it is inside the name of something that exists."""
    pieces = text.split(",")
    items = []
    while pieces:
        count = len(pieces)  # the longest name wins
        while count > 1:
            name, _ = _split_weight(",".join(pieces[:count]))
            if _exists(name):
                break
            count -= 1
        items.append(",".join(pieces[:count]))
        pieces = pieces[count:]
    return items


def _split_weight(item: str) -> tuple[str, float | None]:
    """A colon starts a weight only if a number follows it and no file has that whole name."""
    if not _exists(item):
        item = item.strip()
    name, colon, tail = item.rpartition(":")
    if not colon or _exists(item):
        return item, None
    try:
        return name.strip(), float(tail)
    except ValueError:
        return item, None


def _why_missing(name: str, path: Path) -> str:
    page = re.match(r"https://(?:huggingface|hf)\.co/datasets/([^/]+/[^/?#]+)", name)
    if page:
        return f"a data set on the Hub is written `{HUB}datasets/{page[1]}`, and not as a URL."
    if "://" in name:
        return (
            f"a source must be a local file or folder, or `{HUB}datasets/...`, not a URL. Download it first."
        )
    before, _, tail = name.rpartition(":")
    if _exists(before):
        return f"the weight `{tail}` after {before} is not a number. Write it like `{before}:0.5`."
    neighbours = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
    where = "" if path.is_absolute() else f" (looked in {Path.cwd()})"
    hint = did_you_mean(path.name, neighbours)
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not re.search(r"\.[a-z]{2,7}$", name):
        hint += f" For the data set on the Hub, write `{HUB}datasets/{name}`."
    return f"there is no file or folder `{name}`{where}.{hint}"


def _list_files(path: Path, setting: str) -> tuple[list[Path], list[Path]]:
    if path.is_file():
        return [path], []
    if not path.is_dir():
        raise UserError(f"`data.{setting}`: {path} is a pipe or a device. Save the data to a file.")
    from finetune.data.read.folders import list_folder

    return list_folder(path, setting)


def stamps_of(files: list[Path]) -> Stamps:
    for path in files:
        if not os.path.isfile(path):
            raise UserError(f"Cannot read {path}: it is a broken link, or not a plain file.")
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]


def open_input(path: Path) -> BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
