"""Excel and OpenDocument workbooks."""

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial
from itertools import chain, islice
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import Element, iterparse
from zipfile import ZipFile

from finetune.data.read.cell_formats import Cell, iso_form, shown
from finetune.data.read.records import (
    BLOCK,
    MAX_ROW_CHARS,
    TOO_LARGE,
    FileError,
    NoHeader,
    Note,
    Record,
    first_bytes,
)
from finetune.data.read.tables import (
    ABOVE_HEADER,
    HEADER_SEARCH_ROWS,
    NO_HEADER,
    REPEATS_HEADER,
    count_known,
    require_distinct,
)
from finetune.data.types import RowError
from finetune.errors import UserError, did_you_mean, import_extra, in_brief

NOT_COMPUTED = "A formula has no stored result. Open the workbook in a spreadsheet program, and save it."
SHOWS_ERROR = "A cell shows an error. Fix its formula."
MAX_ROWS = 1 << 20  # a spreadsheet's own limit
MAX_ROW_SIZE = 2 * MAX_ROW_CHARS  # a row above this stops the file; one above MAX_ROW_CHARS is a bad row
ROW_START = re.compile(rb"<(?:\w+:)?(?:row|table-row|si)\b")  # a row's XML tag; `si` is a shared string
MAX_COLUMNS = 1 << 14  # a spreadsheet's own limit
MAX_GROWTH = 10  # limit on an .ods sheet's text size over its XML size, as repeat counts can inflate it
OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"
EXCEL = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
MAX_UNPACKED_BYTES = 1 << 30
UNREADABLE = (
    "The file is not an Excel or OpenDocument workbook, or it is damaged or has a password. "
    "Save it as .xlsx, .ods or CSV; if it is an archive, unpack it."
)


class Row(NamedTuple):
    number: int  # from 1, as the spreadsheet shows it
    cells: dict[int, Cell]  # by column, from 0. Empty ones may be left out
    merged: dict[int, int]  # for merged cells that start in this row: column -> their last row


Sheets = dict[str, Callable[[], Iterator[Row]]]  # by name, in the workbook's order


def read_workbook(file: IO[bytes], columns: dict[str, str], sheet: str) -> Iterator[Record]:
    try:
        sheets = _open(file)
        name = _choose(sheets, sheet)
        yield from _records(_filled_rows(sheets[name]()), name, columns)
    except (FileError, UserError):
        raise
    except Exception as error:  # the libraries raise all kinds of exception on a damaged file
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
    for name in sheets:  # ignoring case is safe: a workbook's sheet names never differ only in case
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
    """Skips empty rows, and copies a vertically merged cell into each row that it spans."""
    merged_down: dict[int, tuple[Cell, int]] = {}  # column -> (merged cell, the last row that it spans)
    for row in rows:
        if not any(map(_is_filled, row.cells.values())):
            continue
        merged_down = {column: each for column, each in merged_down.items() if each[1] >= row.number}
        row.cells.update({column: cell for column, (cell, _) in merged_down.items()})
        for column, last in row.merged.items():
            merged_down[column] = (row.cells.get(column, ""), last)
        yield row


def _is_filled(cell: Cell) -> bool:
    return isinstance(cell, RowError) or bool(cell.strip())


def _names(row: Row) -> dict[int, str]:
    """Column -> name, if this row were the header."""
    texts = {column: cell.strip() for column, cell in row.cells.items() if isinstance(cell, str)}
    return {column: text for column, text in sorted(texts.items()) if text}


def _records(rows: Iterator[Row], sheet: str, columns: dict[str, str]) -> Iterator[Record]:
    top = list(islice(rows, HEADER_SEARCH_ROWS))
    if not top:
        yield Record(1, Note("starts an empty sheet"))
        return
    header = max(top, key=lambda row: count_known(_names(row).values(), columns))
    if not count_known(_names(header).values(), columns):  # no known names: use the first row of 2+ names
        wide = [row for row in top if len(_names(row)) > 1]
        if len(wide) < 2:
            raise NoHeader(NO_HEADER, f"the sheet `{sheet}` starts with {list(_names(top[0]).values())}")
        header = wide[0]
    names = _names(header)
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


# --- A small workbook can unpack to a huge one. These limits are checked before the memory is spent.


def require_row_number(number: int) -> None:
    if number > MAX_ROWS:
        raise FileError(f"The sheet has more than {MAX_ROWS:,} rows. Save it as CSV.")


def require_row_size(size: int) -> None:
    if size > MAX_ROW_SIZE:
        raise FileError(f"A row or a text of the workbook is too large: over {MAX_ROW_SIZE:,} characters.")


class BoundedArchive(ZipFile):
    """A zip file that limits the row size while it is read, since an XML parser buffers a whole row."""

    def open(self, *args: Any, **kwargs: Any) -> IO[bytes]:
        return io.BufferedReader(_BoundedPart(super().open(*args, **kwargs)))


class _BoundedPart(io.RawIOBase):
    def __init__(self, part: IO[bytes]) -> None:
        self.part = part
        self.row_size = 0  # bytes since the last row began, to within a block

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self.part.read(min(len(buffer), BLOCK))
        self.row_size = 0 if ROW_START.search(block) else self.row_size + len(block)
        require_row_size(self.row_size)
        buffer[: len(block)] = block
        return len(block)


# --- Excel's .xlsx and .xlsm, by openpyxl, which gives each cell's number format and reads row by row.


def open_xlsx(file: IO[bytes], archive: ZipFile) -> Sheets:
    openpyxl = import_extra("openpyxl", "excel", "Reading an Excel workbook")
    reader = openpyxl.reader.excel.ExcelReader(file, read_only=True, data_only=True, keep_links=False)
    reader.archive = archive
    with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles and drawings that it drops
        reader.read()
    return {sheet.title: partial(_xlsx_rows, sheet) for sheet in reader.wb.worksheets}


def _xlsx_rows(sheet: Any) -> Iterator[Row]:
    """Uses openpyxl's parser directly, as `iter_rows` would build every empty cell and row too."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    merged, not_computed = _merged_and_not_computed(sheet)
    book = sheet.parent
    dates = {"date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}
    with sheet._get_source() as source:
        parser = WorkSheetParser(source, sheet._shared_strings, data_only=True, epoch=book.epoch, **dates)
        for number, stored in parser.parse():
            require_row_number(number)
            require_row_size(sum(len(str(cell["value"])) for cell in stored))
            cells = {
                cell["column"] - 1: _xlsx_cell(ReadOnlyCell(sheet, **cell), not_computed) for cell in stored
            }
            yield Row(number, cells, merged.get(number, {}))


def _xlsx_cell(cell: Any, not_computed: set[str]) -> Cell:
    from openpyxl.utils.escape import unescape

    if cell.value is None:
        return RowError(NOT_COMPUTED) if cell.coordinate in not_computed else ""
    if cell.data_type == "e":
        return RowError(SHOWS_ERROR, cell.value)
    value = unescape(cell.value) if isinstance(cell.value, str) else cell.value  # Excel's `_x000D_` is CR
    return shown(value, cell.number_format)


def _merged_and_not_computed(sheet: Any) -> tuple[dict[int, dict[int, int]], set[str]]:
    """Finds merged cells and formulas with no stored result, which read-only openpyxl shows as empty."""
    from openpyxl.utils import range_boundaries

    merged: dict[int, dict[int, int]] = defaultdict(dict)
    not_computed = set()
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag == f"{EXCEL}mergeCell":
                column, first_row, _, last_row = range_boundaries(element.attrib["ref"])
                merged[first_row][column - 1] = last_row
            elif element.tag == f"{EXCEL}c" and element.find(f"{EXCEL}f") is not None:
                if not element.findtext(f"{EXCEL}v") and element.get("t") != "str":
                    not_computed.add(element.get("r", ""))
            elif element.tag == f"{EXCEL}row":
                element.clear()
    return merged, not_computed


# --- Excel's old .xls, by xlrd. It holds at most 65,536 rows.


def open_xls(file: IO[bytes]) -> Sheets:
    xlrd = import_extra("xlrd", "excel", "Reading an Excel workbook")
    book = xlrd.open_workbook(file_contents=file.read(), formatting_info=True, logfile=io.StringIO())
    return {sheet.name: partial(_xls_rows, sheet) for sheet in book.sheets()}


def _xls_rows(sheet: Any) -> Iterator[Row]:
    merged: dict[int, dict[int, int]] = {}
    for first_index, last_row, column, _ in sheet.merged_cells:
        merged.setdefault(first_index + 1, {})[column] = last_row
    for number, row in enumerate(sheet.get_rows(), 1):
        cells = {column: _xls_cell(cell, sheet.book) for column, cell in enumerate(row)}
        yield Row(number, cells, merged.get(number, {}))


def _xls_cell(cell: Any, book: Any) -> Cell:
    import xlrd

    value = cell.value
    style = book.format_map.get(book.xf_list[cell.xf_index].format_key)
    number_format = (style and style.format_str) or ""
    if cell.ctype == xlrd.XL_CELL_ERROR:
        return RowError(SHOWS_ERROR, xlrd.error_text_from_code.get(value, ""))
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        value = bool(value)
    elif cell.ctype == xlrd.XL_CELL_DATE:
        is_duration = value < 1 or "[h" in number_format.lower()
        value = timedelta(days=value) if is_duration else xlrd.xldate_as_datetime(value, book.datemode)
    return shown(value, number_format)


# --- OpenDocument's .ods. We parse the XML ourselves, as the libraries drop each cell's displayed text.


def open_ods(archive: ZipFile) -> Sheets:
    names = dict.fromkeys(name for name, _ in _row_elements(archive))
    return {name: partial(_ods_rows, archive, name) for name in names}


def _row_elements(archive: ZipFile) -> Iterator[tuple[str, Element]]:
    """Each row's XML element, with the name of its sheet."""
    name = ""
    with archive.open("content.xml") as source:
        for event, element in iterparse(source, ("start", "end")):
            if event == "start" and element.tag == f"{TABLE}table":
                name = element.get(f"{TABLE}name", "")
            elif event == "end" and element.tag == f"{TABLE}table-row":
                yield name, element
                element.clear()


def _ods_rows(archive: ZipFile, sheet: str) -> Iterator[Row]:
    number = 1
    room = MAX_ROW_SIZE + MAX_GROWTH * archive.getinfo("content.xml").file_size
    for name, element in _row_elements(archive):
        if name != sheet:
            continue
        repeats = _count(element, f"{TABLE}number-rows-repeated")
        require_row_size(sum(_count(spaces, f"{TEXT}c") for spaces in element.iter(f"{TEXT}s")))
        cells, merged = _cells(element, number)
        if cells:
            require_row_number(number + repeats - 1)
            room -= repeats * sum(len(str(cell)) for cell in cells.values())
            if room < 0:
                raise FileError("The sheet repeats too many spaces, cells or rows. Save it as CSV.")
            yield from (Row(number + offset, dict(cells), merged) for offset in range(repeats))
        number += repeats


def _count(element: Element, attribute: str) -> int:
    return max(int(element.get(attribute, 1)), 0)


def _cells(row: Element, number: int) -> tuple[dict[int, Cell], dict[int, int]]:
    """A row's `cells` and `merged`. Equal neighbours, even empty ones, are stored once with a count."""
    cells: dict[int, Cell] = {}
    merged = {}
    column = 0
    for element in row:
        repeats = min(_count(element, f"{TABLE}number-columns-repeated"), MAX_COLUMNS - column)
        # Any other element is covered by a merged cell.
        if element.tag == f"{TABLE}table-cell" and (cell := _ods_cell(element)):
            cells |= dict.fromkeys(range(column, column + repeats), cell)
            merged[column] = number + _count(element, f"{TABLE}number-rows-spanned") - 1
        column += repeats
    return cells, merged


def _ods_cell(element: Element) -> Cell:
    text = "\n".join(_text(paragraph) for paragraph in element.findall(f"{TEXT}p"))
    kind = element.get(f"{OFFICE}value-type")
    if element.get(f"{CALC}value-type") == "error":
        return RowError(SHOWS_ERROR, text)
    if kind == "date":
        return iso_form(datetime.fromisoformat(element.attrib[f"{OFFICE}date-value"]), has_time=":" in text)
    clock = re.fullmatch(r"PT(\d+)H(\d+)M([\d.]+)S", element.get(f"{OFFICE}time-value", ""))
    if clock:
        hours, minutes, seconds = map(float, clock.groups())
        return iso_form(timedelta(hours=hours, minutes=minutes, seconds=seconds), has_time=True)
    if kind == "boolean":  # use the stored value, as the displayed TRUE or FALSE is translated
        return element.get(f"{OFFICE}boolean-value", text).upper()
    value = element.get(f"{OFFICE}value")
    if value and (not text or text == value):  # a script wrote the cell, and may have spelt 1 as 1.0
        return shown(float(value), "General")
    if not text and not kind and element.get(f"{TABLE}formula") and element.find(f"{TEXT}p") is None:
        return RowError(NOT_COMPUTED)
    return (text.strip() if value else text) or element.get(f"{OFFICE}string-value", "")


def _text(element: Element) -> str:
    if element.tag == f"{TEXT}s":
        return " " * _count(element, f"{TEXT}c")
    if element.tag == f"{TEXT}tab":
        return "\t"
    if element.tag == f"{TEXT}line-break":
        return "\n"
    return (element.text or "") + "".join(_text(child) + (child.tail or "") for child in element)
