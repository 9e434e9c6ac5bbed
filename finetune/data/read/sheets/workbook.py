"""Excel and OpenDocument workbooks: which sheet is read, and its rows under their header."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

from finetune.data.read.encoding import first_bytes
from finetune.data.read.records import MAX_ROW_CHARS, TOO_LARGE, FileError, Note, Record
from finetune.data.read.sheets.cells import Cell, Row, Sheets
from finetune.data.read.sheets.limits import BoundedArchive
from finetune.data.read.sheets.ods import open_ods
from finetune.data.read.sheets.xls import open_xls
from finetune.data.read.sheets.xlsx import open_xlsx
from finetune.data.read.table_rows import (
    ABOVE_HEADER,
    HEADER_SEARCH_ROWS,
    REPEATS_HEADER,
    count_known,
    require_distinct,
    unknown_header,
)
from finetune.data.types import RowError
from finetune.errors import UserError, did_you_mean, in_brief

MAX_UNPACKED_BYTES = 1 << 30
UNREADABLE = (
    "The file is not an Excel or OpenDocument workbook, or it is damaged or has a password. "
    "Save it as .xlsx, .ods or CSV; if it is an archive, unpack it."
)


def read_workbook(file: IO[bytes], columns: dict[str, str], sheet: str) -> Iterator[Record]:
    try:
        sheets = _open(file)
        name = _choose(sheets, sheet)
        yield from _records(_filled_rows(sheets[name]()), name, columns)
    except (FileError, UserError):
        raise
    except Exception as error:  # the libraries raise every kind for a damaged file
        raise FileError(UNREADABLE, in_brief(error)) from error


def _open(file: IO[bytes]) -> Sheets:
    if not first_bytes(file).startswith(b"PK"):
        return open_xls(file)
    archive = BoundedArchive(file)
    if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise FileError(f"The file unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB. Save it as CSV.")
    names = archive.namelist()
    if "content.xml" in names and b"spreadsheet" in archive.read("mimetype"):
        return open_ods(archive)
    if any(name.startswith("xl/") for name in names):
        return open_xlsx(file, archive)
    raise FileError(UNREADABLE, f"it is a zip archive of {', '.join(names[:3])}")


def _choose(sheets: Sheets, wanted: str) -> str:
    for name in sheets:  # no two names in a workbook differ in case alone
        if wanted and name.strip().casefold() == wanted.strip().casefold():
            return name
    if len(sheets) == 1 and not wanted:
        return next(iter(sheets))
    filled = [name for name, rows in sheets.items() if any(_filled_rows(rows()))]
    listed = ", ".join(f"`{name}`" for name in filled)
    if wanted:
        detail = f"it has {listed}.{did_you_mean(wanted, filled)}"
        raise FileError(f"The workbook has no sheet `{wanted}`. Correct `data.sheet`.", detail)
    if len(filled) > 1:
        raise FileError(f"The workbook has several filled sheets: {listed}. Choose one with `data.sheet`.")
    return filled[0] if filled else next(iter(sheets))


def _filled_rows(rows: Iterator[Row]) -> Iterator[Row]:
    """A cell that is merged down a column stands in each of its rows."""
    reaching: dict[int, tuple[Cell, int]] = {}  # by column, with its last row
    for row in rows:
        if not any(map(_is_filled, row.cells.values())):
            continue
        reaching = {column: (cell, last) for column, (cell, last) in reaching.items() if last >= row.number}
        for column, (cell, _) in reaching.items():
            row.cells[column] = cell
        for column, last in row.merged.items():
            reaching[column] = (row.cells.get(column, ""), last)
        yield row


def _is_filled(cell: Cell) -> bool:
    return isinstance(cell, RowError) or bool(cell.strip())


def _names(row: Row) -> dict[int, str]:
    """By column, if the row were the header."""
    texts = {column: cell.strip() for column, cell in row.cells.items() if isinstance(cell, str)}
    return {column: text for column, text in sorted(texts.items()) if text}


def _records(rows: Iterator[Row], sheet: str, columns: dict[str, str]) -> Iterator[Record]:
    top = list(islice(rows, HEADER_SEARCH_ROWS))
    if not top:
        yield Record(1, Note("starts an empty sheet"))
        return
    header = max(top, key=lambda row: count_known(_names(row).values(), columns))
    names = _names(header)
    if not count_known(names.values(), columns):
        widest = max(map(_names, top), key=len)
        texts = [[cells.get(column, "") for column in widest] for cells in map(_names, top)]
        raise unknown_header(texts, f"the sheet `{sheet}` starts with {list(widest.values())}")
    require_distinct(list(names.values()))
    yield Record(header.number, Note("is the header of the sheet", sheet))
    for row in chain(top, rows):
        if row.number < header.number:
            yield Record(row.number, ABOVE_HEADER)
        elif _names(row) != names:
            yield from _row_records(row, names, columns)
        elif row is not header:
            yield Record(row.number, REPEATS_HEADER)


def _row_records(row: Row, names: dict[int, str], columns: dict[str, str]) -> Iterator[Record]:
    fields = dict.fromkeys(names.values(), "")
    has_stray_cell = False
    for column, cell in row.cells.items():
        if column not in names:
            has_stray_cell |= _is_filled(cell)
        elif isinstance(cell, str):
            fields[names[column]] = cell
        elif count_known([names[column]], columns):
            yield Record(row.number, RowError(cell.cause, f"under `{names[column]}` {cell.detail}".strip()))
            return
    if has_stray_cell:
        yield Record(row.number, Note("has a cell in a column without a header, which is not used"))
    size = sum(map(len, fields.values()))
    if size:
        yield Record(row.number, fields if size <= MAX_ROW_CHARS else RowError(TOO_LARGE), size)
