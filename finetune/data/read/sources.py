"""From `path[:weight],...` to files, and from each file to its reader."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from io import BufferedReader
from pathlib import Path
from typing import IO, NamedTuple, TextIO, cast

from finetune.data.read.folders import (
    TEXT_SUFFIXES,
    fetch_files,
    is_image,
    list_folder,
    one_split_of,
    require_label_folders,
)
from finetune.data.read.json_rows import read_json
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
    suffix_of,
)
from finetune.data.read.tables import (
    NO_HEADER,
    find_header,
    first_row_as_header,
    is_surely_a_table,
    read_arrow,
    read_delimited,
)
from finetune.data.read.workbooks import read_workbook
from finetune.errors import UserError, did_you_mean

MAX_WEIGHT = 1e30  # keeps the sum of the weights finite
HUB = "hf://"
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
WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
ARROW_STARTS = (b"PAR1\x15", b"ARROW1\0\0", b"\xff\xff\xff\xff")  # Parquet, and Arrow's two formats
JSON_START = re.compile(r"""\s*(\[\s*)*(\{\s*["'}]|\[\s*\]\s*$|\[\s*"[^\n]*"\s*[,\]])""")

Stamps = list[tuple[int, int]]  # each file's size and modification time


class SourceSpec(NamedTuple):
    name: str  # the path as the user wrote it
    setting: str  # data, instruct_data or eval_instruct_data
    weight: float | None
    files: list[Path]
    left_out: list[Path]  # files in the folder that are not read
    has_pairs: bool = False  # whether `preference.loss` is set
    needs_answer: bool = True  # false if a prompt alone will do, and its other columns go to the rewards

    @property
    def is_eval(self) -> bool:
        return self.setting == "eval_instruct_data"


def parse_sources(value: str | list[str], setting: str, hub_commits: Sequence[str] = ()) -> list[SourceSpec]:
    specs: dict[Path | str, SourceSpec] = {}
    for name, weight in _names_and_weights(value):
        if weight is not None and not 0 < weight <= MAX_WEIGHT:
            raise UserError(f"`data.{setting}`: the weight of {name} must be above 0, up to {MAX_WEIGHT}.")
        path = Path(os.path.expanduser(name))
        if name.startswith(HUB):
            files, left_out = fetch_files(name, setting, hub_commits)
        elif not _exists(name):
            raise UserError(f"`data.{setting}`: {_why_missing(name, path)}")
        elif path.is_dir():
            files, left_out = list_folder(path, setting)
        elif path.is_file():
            files, left_out = [path], []
        else:
            raise UserError(f"`data.{setting}`: {path} is a pipe or a device. Save the data to a file.")
        place = name if name.startswith(HUB) else path.resolve()
        if place in specs:
            raise UserError(f"`data.{setting}` lists {name} twice. To draw it more often, write `path:2`.")
        specs[place] = SourceSpec(name, setting, weight, files, left_out)
    return list(specs.values())


def with_one_split(spec: SourceSpec) -> SourceSpec:
    """Narrows a local folder to one split, or refuses it. Hub sources were narrowed before download."""
    folder = Path(os.path.expanduser(spec.name))
    if is_image(spec.files[0]):
        require_label_folders(folder, spec.files)
        return spec
    files = one_split_of(folder, spec.files, spec.name) if folder.is_dir() else spec.files
    return spec._replace(files=files, left_out=spec.left_out + sorted(set(spec.files) - set(files)))


def source_names(value: str | list[str]) -> list[str]:
    return [name for name, _ in _names_and_weights(value)]


def hub_names(value: str | list[str]) -> list[str]:
    return [name for name in source_names(value) if name.startswith(HUB)]


def _names_and_weights(value: str | list[str]) -> list[tuple[str, float | None]]:
    items = _split_at_commas(value) if isinstance(value, str) else value
    return [_split_weight(item) for item in items if item.strip()]


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def _split_at_commas(text: str) -> Iterator[str]:
    """A comma separates two sources, unless it is inside the name of something that exists."""
    pieces = text.split(",")
    while pieces:
        count = len(pieces)  # try the longest run of pieces first
        while count > 1 and not _exists(_split_weight(",".join(pieces[:count]))[0]):
            count -= 1
        yield ",".join(pieces[:count])
        pieces = pieces[count:]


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
    if "://" in name:
        return f"a source is a local file or folder, or `{HUB}datasets/OWNER/NAME`, and not a URL."
    before, _, tail = name.rpartition(":")
    if _exists(before):
        return f"the weight `{tail}` after {before} is not a number. Write it like `{before}:0.5`."
    neighbours = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
    where = "" if path.is_absolute() else f" (looked in {Path.cwd()})"
    hint = did_you_mean(path.name, neighbours) or f" A data set on the Hub is `{HUB}datasets/OWNER/NAME`."
    return f"there is no file or folder `{name}`{where}.{hint}"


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


def read_file(path: Path, options: ReadOptions) -> Iterator[Record]:
    with open_input(path) as file:
        yield from read_opened(file, path, options)


def read_opened(file: IO[bytes], path: Path, options: ReadOptions) -> Iterator[Record]:
    """An image is one row, whose answer is the name of its folder."""
    if not is_image(path):
        return read_rows(file, suffix_of(path), options)
    image = path.absolute()
    return iter([Record(1, {"image": str(image), "completion": image.parent.name})])


def read_rows(file: IO[bytes], suffix: str, options: ReadOptions) -> Iterator[Record]:
    """Yields errors as records, so that one run reports them all. An error that stops reading comes last."""
    line = 1
    try:
        for record in _read_bytes(file, suffix, options):
            line = record.line
            yield record
    except FileError as error:
        yield Record(line, error)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        yield Record(line, FileError("The gzip file is damaged or cut short. Copy it again.", str(error)))
    except UnicodeError as error:
        yield Record(line, FileError(f"The file cannot be decoded. {ADVICE}", str(error)))


def _read_bytes(file: IO[bytes], suffix: str, options: ReadOptions) -> Iterator[Record]:
    """The content decides what a file is. Its suffix only breaks ties."""
    if first_bytes(file).startswith(b"\x1f\x8b"):
        file = cast(IO[bytes], gzip.GzipFile(fileobj=file))
    start = first_bytes(file)
    for magic, what in UNREADABLE.items():
        if start.startswith(magic):
            raise FileError(NOT_DATA, f"it is {what}")
    if start.startswith(WORKBOOK_STARTS):
        yield from read_workbook(file, options.known_columns, options.sheet)
        return
    if options.sheet:
        yield Record(1, Note("starts a file that is no workbook, so `data.sheet` has no effect on it"))
    if start.startswith(ARROW_STARTS):
        yield from read_arrow(file)
        return
    encoding = find_encoding(file, options.encoding)
    if note := encoding_note(file, encoding, options.encoding):
        yield note
    with as_text_stream(file, encoding) as stream:
        yield from _read_text(stream, suffix, options)


def _read_text(stream: TextIO, suffix: str, options: ReadOptions) -> Iterator[Record]:
    columns = options.known_columns
    head = stream.read(HEAD_CHARS)
    stream.seek(0)
    lines = [line for line in head.split("\n") if line.strip()][:20]
    json_lines = sum(line.lstrip().startswith('{"') for line in lines)
    if not lines and len(head) < HEAD_CHARS:
        return iter([Record(1, Note("starts an empty file"))])
    if JSON_START.match(head) or json_lines > len(lines) / 2:
        return read_json(stream, columns)
    if len(re.findall(r"[\x00-\x08]", head)) > 2 + len(head) / 100:
        raise FileError(NOT_DATA, "it is binary")

    is_csv = suffix in (".csv", ".tsv")
    header = find_header(head, columns)
    if header and (is_csv or is_surely_a_table(header, columns, options.setting)):
        return read_delimited(stream, header)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return read_json(stream, columns)
    if not is_csv and options.setting != "instruct_data":
        return read_documents(stream)
    if suffix not in TEXT_SUFFIXES and (header := first_row_as_header(head)):
        return read_delimited(stream, header)
    raise NoHeader(NO_HEADER, f"it starts with {head.strip()[:80]!r}")
