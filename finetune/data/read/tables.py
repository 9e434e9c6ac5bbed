"""CSV, TSV, Parquet and Arrow files. CSV and TSV cells stay text: no type is inferred."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import IO, Any, NamedTuple, TextIO

from finetune.data.read.json_rows import parse_json
from finetune.data.read.records import (
    IMAGE_CHARS,
    MAX_ROW_CHARS,
    TOO_LARGE,
    FileError,
    Note,
    Record,
    first_bytes,
    text_of,
)
from finetune.data.types import RowError
from finetune.errors import import_extra
from finetune.field_names import meaning_of

HEADER_SEARCH_ROWS = 20
BATCH_ROWS = 64  # rows converted at a time from Parquet and Arrow
DELIMITERS = ",;\t|"
BAD_QUOTES = 'A quoted cell does not end properly. Close it, and write each " inside it as "".'
MORE_CELLS = "The row has more cells than the header. Put quotes around a cell that holds the delimiter."
NO_DELIMITER = "\x1f"  # a character that text lacks, so a one-column table is not split at its commas
NO_HEADER = (
    "The file has no header with known column names. Add one, such as `prompt,completion`, or name its "
    "columns in `data.columns`. Plain text goes in a .txt file under `data.data`."
)
OPEN_QUOTE = re.compile(r'(^|\t)"(?:[^"]|"")*+$')  # a TSV line that ends inside a quoted cell
ABOVE_HEADER = Note("stands above the table's header, and is left out")
REPEATS_HEADER = Note("repeats the table's header, and is left out")


class Header(NamedTuple):
    rows_above: int
    names: list[str]
    delimiter: str
    padded: bool  # a space follows each delimiter


def find_header(head: str, columns: dict[str, str]) -> Header | None:
    """Finds the row and delimiter that give the most known column names. Title rows may come before it."""
    best = None
    best_score = (0, 0, 0)
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
        for index, cells in enumerate(islice(reader, HEADER_SEARCH_ROWS)):
            known = count_known(cells, columns)
            score = (known, -index, len(cells))
            if known and score > best_score:
                header_line = head.split("\n")[reader.line_num - 1]
                padded = len(cells) > 1 and header_line.count(delimiter + " ") >= len(cells) - 1
                names = [cell.strip() for cell in cells]
                best = Header(index, names, delimiter if len(cells) > 1 else NO_DELIMITER, padded)
                best_score = score
    return best


def first_row_as_header(head: str) -> Header | None:
    """The header of a table with no known column names, so that its columns can be listed for the user."""
    delimiter = max(DELIMITERS, key=head.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
    rows = [[cell for cell in cells if cell.strip()] for cells in islice(reader, HEADER_SEARCH_ROWS)]
    wide = [cells for cells in rows if len(cells) > 1]
    return find_header(head, {"completion": wide[0][0]}) if len(wide) > 1 else None


def is_surely_a_table(header: Header, columns: dict[str, str], setting: str) -> bool:
    """Tells a table from prose, which can also have a line like "Question, answer" or a Markdown table."""
    could_be_prose = header.rows_above > 0 or header.padded or header.delimiter == "|"
    if len(header.names) < 2 or (could_be_prose and setting != "instruct_data"):
        return False
    meanings = {meaning_of(name, columns) for name in header.names}
    return not meanings.isdisjoint(("completion", "messages", "text", "chosen"))


def count_known(names: Iterable[str], columns: dict[str, str]) -> int:
    return sum(bool(meaning_of(name, columns)) for name in names)


def require_distinct(names: list[str]) -> None:
    repeated = [name for name in names if name and names.count(name) > 1]
    if repeated:
        raise FileError("Two columns have the same name. Rename one.", f"`{repeated[0]}`")


def read_delimited(stream: TextIO, header: Header) -> Iterator[Record]:
    names = header.names
    require_distinct(names)
    width = max(index for index, name in enumerate(names) if name) + 1
    for index, (line, cells) in enumerate(_split_cells(stream, header)):
        is_empty = isinstance(cells, list) and not "".join(cells).strip(" \t\n\x1a")
        if index == header.rows_above or is_empty:
            continue
        if index < header.rows_above:
            yield Record(line, ABOVE_HEADER)
        elif isinstance(cells, RowError):
            yield Record(line, cells)
        elif [cell.strip('\ufeff "') for cell in cells] == names:
            yield Record(line, REPEATS_HEADER)
        elif "".join(cells[width:]).strip():
            yield Record(line, RowError(MORE_CELLS, f"{len(cells)} cells for {width} columns"))
        else:
            cells += [""] * (width - len(cells))
            row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield Record(line, row, sum(map(len, cells)))


def _split_cells(stream: TextIO, header: Header) -> Iterator[tuple[int, list[str] | RowError]]:
    row_lines: list[str] = []

    def lines() -> Iterator[str]:
        room = 0
        while text := stream.readline(MAX_ROW_CHARS + 1):
            if not row_lines:  # a new row starts
                room = MAX_ROW_CHARS
            room -= len(text)
            if room < 0:
                raise FileError(TOO_LARGE, "or a quote in it is never closed")
            row_lines.append(text)
            yield text

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    is_unquoted = header.delimiter == "\t" and _has_lone_quotes(stream, header)
    stream.seek(0)
    reader = csv.reader(
        lines(),
        delimiter=header.delimiter,
        skipinitialspace=header.padded,
        strict=True,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
    )
    while True:
        line = reader.line_num + 1
        row_lines.clear()
        try:
            cells: list[str] | RowError = next(reader)
        except StopIteration:
            return
        except FileError as error:
            yield line, error
            return
        except csv.Error as error:
            cells = FileError(BAD_QUOTES, str(error))
        # TSV is often written with no quoting at all, so that a quote is only text.
        if header.delimiter == "\t" and all(text.count("\t") == len(header.names) - 1 for text in row_lines):
            if len(row_lines) > 1:
                cells = FileError(BAD_QUOTES, f"it swallows {len(row_lines) - 1} more rows")
            elif isinstance(cells, RowError):
                cells = row_lines[0].removesuffix("\n").split("\t")
        yield line, cells


def _has_lone_quotes(stream: TextIO, header: Header) -> bool:
    """Whether a TSV file's quotes are plain text: each line is a whole row, and parsing quotes fails."""
    next_line = partial(stream.readline, MAX_ROW_CHARS + 1)
    leaves_one_open = False
    for line in islice(iter(next_line, ""), header.rows_above, None):
        if line.strip() and line.count("\t") != len(header.names) - 1:
            return False
        leaves_one_open |= '"' in line and bool(OPEN_QUOTE.search(line))
    if leaves_one_open:
        stream.seek(0)
        try:
            deque(csv.reader(iter(next_line, ""), delimiter="\t", strict=True), maxlen=0)
        except csv.Error:
            return True
    return False


def read_arrow(file: IO[bytes]) -> Iterator[Record]:
    """Reads an Arrow or Parquet file, a batch at a time."""
    kind = "Parquet" if first_bytes(file).startswith(b"PAR1") else "Arrow"
    arrow = import_extra("pyarrow", "parquet", f"Reading {kind}")
    number = 0
    try:
        for batch in _batches(file, arrow):
            batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on damaged ones
            json_types = {field.name: field.type for field in batch.schema if "arrow.json" in str(field.type)}
            has_bytes = any("binary" in str(field.type) for field in batch.schema)
            for start in range(0, len(batch), BATCH_ROWS):
                for row in batch.slice(start, BATCH_ROWS).to_pylist():
                    number += 1
                    yield _arrow_record(number, row, json_types, has_bytes)
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise FileError(f"The {kind} file is damaged. Copy or write it again.", str(error)) from error


def _batches(file: IO[bytes], arrow: Any) -> Iterable[Any]:
    if first_bytes(file).startswith(b"PAR1"):
        parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        return table.iter_batches(batch_size=BATCH_ROWS, use_threads=False)
    if first_bytes(file).startswith(b"ARROW1"):  # Arrow's file format, rather than its stream format
        reader = arrow.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return arrow.ipc.open_stream(file)


def _arrow_record(number: int, row: dict[str, Any], json_types: dict[str, Any], has_bytes: bool) -> Record:
    size = len(text_of(row) if has_bytes else str(row))
    if size > MAX_ROW_CHARS:
        return Record(number, RowError(TOO_LARGE), size)
    size += IMAGE_CHARS if has_bytes else 0
    row = without_padding(row)
    try:
        parsed = {
            name: _with_json_parsed(row[name], json_types[name]) for name in json_types.keys() & row.keys()
        }
    except RowError as error:
        return Record(number, error, size)
    return Record(number, row | parsed, size)


def without_padding(value: Any) -> Any:
    """Drops the nulls with which Parquet pads objects to the same keys, and turns its maps into dicts."""
    if isinstance(value, dict):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return {str(key): without_padding(item) for key, item in value}
    return [without_padding(item) for item in value] if isinstance(value, list) else value


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """Parses values of type `arrow.json`, in which `datasets` stores objects whose keys vary."""
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return parse_json(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    if isinstance(value, dict) and str(kind).startswith("struct"):
        return {key: _with_json_parsed(item, kind[key].type) for key, item in value.items()}
    return value
