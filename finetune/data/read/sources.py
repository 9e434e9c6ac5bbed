"""From `path[:weight],...` to files, and from each file to its reader."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from io import BufferedReader
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple, TextIO, cast

from finetune.args import DATA_VERSION
from finetune.data.read.folders import TEXT_SUFFIXES, fetch_files, list_folder, one_split_of
from finetune.data.read.json_rows import PANDAS_START, read_json, unfold_tables
from finetune.data.read.records import (
    ADVICE,
    FileError,
    NoHeader,
    Note,
    ReadOptions,
    Record,
    as_text_stream,
    encoding_note,
    find_encoding,
    first_bytes,
    read_documents,
)
from finetune.data.read.tables import (
    find_header,
    is_surely_a_table,
    no_header,
    read_arrow,
    read_delimited,
    read_parquet,
)
from finetune.data.read.workbooks import read_workbook
from finetune.errors import UserError, did_you_mean
from finetune.field_names import Wording

# --- From `path[:weight],...` to files, and to their bytes.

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


# --- Finds out what a file is, and hands it to its reader. The content decides; the name only breaks ties.

HEAD_CHARS = 65_536
UNREADABLE = {
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
}
NOT_DATA = "The file is not JSON, CSV, TSV, text, Parquet, Arrow or a workbook. Save it as one of those."
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ARROW_STARTS = (b"ARROW1\0\0", b"\xff\xff\xff\xff")
_JSON_START = re.compile(r"""\s*(\[\s*)*(\{\s*["'}]|\[\s*\]\s*$|\[\s*"[^\n]*"\s*[,\]])""")


def read_rows(file: IO[bytes], suffix: str, options: ReadOptions) -> Iterator[Record]:
    rest = (options.setting, options.encoding, options.sheet)
    for record in read_records(file, suffix, options.known_columns, *rest):
        if isinstance(record.value, NoHeader) and record.value.first_name and suffix not in TEXT_SUFFIXES:
            yield from read_records(file, suffix, {"completion": record.value.first_name}, *rest)
        else:
            yield record


def read_records(
    file: IO[bytes], suffix: str, columns: dict[str, str], setting: str, encoding: str = "", sheet: str = ""
) -> Iterator[Record]:
    """Faults are yielded, so that one run reports them all. One that ends the reading comes last."""
    line = 1
    try:
        for record in _read(file, suffix, columns, setting, encoding, sheet):
            line = record.line
            yield record
    except FileError as error:
        yield Record(line, error)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        yield Record(line, FileError("The gzip file is damaged or cut short. Copy it again.", str(error)))
    except UnicodeError as error:
        yield Record(line, FileError(f"The file cannot be decoded. {ADVICE}", str(error)))


def _read(
    file: IO[bytes], suffix: str, columns: dict[str, str], setting: str, given_encoding: str, sheet: str
) -> Iterator[Record]:
    if first_bytes(file).startswith(b"\x1f\x8b"):
        file = cast(IO[bytes], gzip.GzipFile(fileobj=file))
    start = first_bytes(file)
    if start.startswith(_WORKBOOK_STARTS):
        yield from read_workbook(file, columns, sheet)
        return
    if sheet:
        yield Record(1, Note("starts a file that is no workbook, so `data.sheet` has no effect on it"))
    if start.startswith(b"PAR1\x15"):
        yield from read_parquet(file)
        return
    if start.startswith(_ARROW_STARTS):
        yield from read_arrow(file)
        return
    for magic, what in UNREADABLE.items():
        if start.startswith(magic):
            raise FileError(NOT_DATA, f"it is {what}")
    encoding = find_encoding(file, given_encoding)
    note = encoding_note(file, encoding, given_encoding)
    if note:
        yield note
    with as_text_stream(file, encoding) as stream:
        head = stream.read(HEAD_CHARS)
        stream.seek(0)
        yield from _read_text(stream, head, suffix, columns, setting)


def _read_text(
    stream: TextIO, head: str, suffix: str, columns: dict[str, str], setting: str
) -> Iterator[Record]:
    lines = [line for line in head.split("\n") if line.strip()][:20]
    json_lines = sum(line.lstrip().startswith('{"') for line in lines)
    if not lines and len(head) < HEAD_CHARS:
        return iter([Record(1, Note("starts an empty file"))])
    if _JSON_START.match(head) or json_lines > len(lines) / 2:
        return _read_json(stream, columns)
    if len(re.findall(r"[\x00-\x08]", head)) > 2 + len(head) / 100:
        raise FileError(NOT_DATA, "it is binary")

    header = find_header(head, columns)
    if header and (suffix in (".csv", ".tsv") or is_surely_a_table(header, columns, setting)):
        return read_delimited(stream, header)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _read_json(stream, columns)
    if suffix in (".csv", ".tsv") or setting == "instruct_data":
        raise no_header(head)
    return read_documents(stream)


def _read_json(stream: TextIO, columns: dict[str, str]) -> Iterator[Record]:
    records = read_json(stream, columns)
    first = list(islice(records, 2))
    is_alone = len(first) == 1
    if is_alone or (first and PANDAS_START.match(str(first[0].value))):
        return unfold_tables(chain(first, records), columns, is_alone)
    return chain(first, records)
