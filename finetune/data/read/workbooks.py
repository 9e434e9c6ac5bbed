"""Excel and OpenDocument workbooks."""

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import partial
from itertools import chain, islice
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import Element, iterparse
from zipfile import ZipFile

from finetune.data.read.records import BLOCK, MAX_ROW_CHARS, TOO_LARGE, FileError, Note, Record, first_bytes
from finetune.data.read.tables import (
    ABOVE_HEADER,
    HEADER_SEARCH_ROWS,
    REPEATS_HEADER,
    count_known,
    require_distinct,
    unknown_header,
)
from finetune.data.types import RowError
from finetune.errors import UserError, did_you_mean, import_extra, in_brief

# --- What the readers of workbooks hand on, and a cell's value as its user sees it.

Cell = str | RowError  # an error counts only in a column that is read


class Row(NamedTuple):
    number: int  # from 1, as the spreadsheet shows it
    cells: dict[int, Cell]  # by column, from 0. Empty ones may be left out
    merged: dict[int, int]  # column: the last row of a merged cell that starts here


Sheets = dict[str, Callable[[], Iterator[Row]]]  # by name, in the workbook's order

NOT_COMPUTED = "A formula has no stored result. Open the workbook in a spreadsheet program, and save it."
SHOWS_ERROR = "A cell shows an error. Mend its formula."
_UNKNOWN_FORMAT = "A cell's number format is not read. Format it as text, or save the sheet as CSV."
# A format's parts: quoted text, an escape, a gap or a filling, a [colour] or [$currency], digits, a sign.
_PART = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|General|[0#?][0#?,]*(?:\.[0#?]*)?|\.[0#?]+|.', re.IGNORECASE)
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


def shown(value: object, number_format: str) -> Cell:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, number_format)
    if isinstance(value, datetime | date | time | timedelta):
        codes = re.sub(r'".*?"|\[.*?\]', "", number_format.lower())
        return iso_form(value, has_time="h" in codes or "s" in codes)
    return str(value).replace("\r\n", "\n")


def iso_form(value: date | time | timedelta, has_time: bool) -> str:
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        sign = "-" if value < timedelta() else ""
        return f"{sign}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, datetime) and (not has_time or value.time() == time()):
        return value.date().isoformat()
    if isinstance(value, datetime | time):
        return value.isoformat(timespec="seconds")
    return value.isoformat()


def _number(value: float, number_format: str) -> Cell:
    """Padding, decimals, thousands, percent and any text around them. The separators are the English ones."""
    number = Decimal(f"{value:.15g}")  # a spreadsheet keeps 15 digits, so 0.1 + 0.2 is 0.3
    parts, sign = _section(number_format or "General", number)
    number = abs(number) * 100 ** parts.count("%")
    if re.fullmatch(r"0(\.0+)?E\+00", "".join(parts)):
        mantissa, exponent = f"{number:.{parts[0].count('0') - 1}E}".split("E")
        return f"{sign}{mantissa}E{int(exponent) if number else 0:+03}"

    places = [index for index, part in enumerate(parts) if re.match(r"\.?[0#?]", part)]
    patterns = [parts[index] for index in places]  # a postcode or a telephone number has several
    has_condition = re.search(r"\[[<>=]", number_format)
    is_scaled = any(part.endswith(",") and not part.startswith("\\") for part in parts)
    is_oddly_split = len(places) > 1 and ({"/", "E", "e"} & set(parts) or set("".join(patterns)) - set("0#"))
    if has_condition or is_scaled or is_oddly_split:
        return RowError(_UNKNOWN_FORMAT, f"{value} as {number_format}")

    texts = [_literal(part, number) for part in parts]
    digits = _digits(number, "".join(patterns))
    if places and not digits.strip("0.,"):  # it rounds to zero
        sign = ""
    for index in reversed(places):
        size = len(digits) if index == places[0] else len(parts[index])
        texts[index] = digits[-size:]
        digits = digits[:-size]
    return sign + "".join(texts).strip()


def _section(number_format: str, number: Decimal) -> tuple[list[str], str]:
    """The parts that apply, of `positive;negative;zero`, and the sign to put before them."""
    sections: list[list[str]] = [[]]
    for part in _PART.findall(number_format):
        if part == ";":
            sections.append([])
        else:
            sections[-1].append(part)
    if number < 0 and len(sections) > 1 and sections[1] != ["@"]:
        return sections[1], ""
    if number == 0 and len(sections) > 2:
        return sections[2], ""
    return sections[0], "-" if number < 0 else ""


def _digits(number: Decimal, pattern: str) -> str:
    whole_pattern, point, decimal_pattern = pattern.partition(".")
    rounded = _EXACT.quantize(number, Decimal(1).scaleb(-len(decimal_pattern)))
    whole, _, decimals = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(whole_pattern.count("0"))
    if "," in whole_pattern:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    return whole + point + decimals.rstrip("0").ljust(decimal_pattern.count("0"), "0")


def _literal(part: str, number: Decimal) -> str:
    if part.lower() in ("general", "@"):
        return f"{number:f}"
    if part.startswith("[$"):
        return part[2:-1].partition("-")[0]
    if part.startswith(("[", "_", "*")):
        return ""
    if part.startswith('"'):
        return part[1:-1]
    return part.removeprefix("\\")


# --- A small workbook can unpack to a huge one. These limits are checked before the memory is spent.

MAX_ROWS = 1 << 20  # a spreadsheet's own limit
MAX_ROW_SIZE = 2 * MAX_ROW_CHARS  # a row between the two is read, and can be skipped as a bad row
_ROW_START = re.compile(rb"<(?:\w+:)?(?:row|table-row|si)\b")  # `si` is one of Excel's shared strings


def require_row_number(number: int) -> None:
    if number > MAX_ROWS:
        raise FileError(f"The sheet has more than {MAX_ROWS:,} rows. Save it as CSV.")


def require_row_size(size: int) -> None:
    if size > MAX_ROW_SIZE:
        raise FileError(
            f"A row or another part of the workbook is too large: over {MAX_ROW_SIZE:,} characters."
        )


class BoundedArchive(ZipFile):
    """An XML parser holds a whole row before it hands any of it on, so the size is checked as it reads."""

    def open(self, *args: Any, **kwargs: Any) -> IO[bytes]:
        return io.BufferedReader(_BoundedPart(super().open(*args, **kwargs)))


class _BoundedPart(io.RawIOBase):
    def __init__(self, part: IO[bytes]) -> None:
        self.part = part
        self.row_size = 0  # to within a block

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self.part.read(min(len(buffer), BLOCK))
        self.row_size = 0 if _ROW_START.search(block) else self.row_size + len(block)
        require_row_size(self.row_size)
        buffer[: len(block)] = block
        return len(block)


# --- Excel's .xlsx and .xlsm, by openpyxl, which gives each cell's number format and reads row by row.

_TAG = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"


def open_xlsx(file: IO[bytes], archive: ZipFile) -> Sheets:
    openpyxl = import_extra("openpyxl", "excel", "Reading an Excel workbook")
    reader = openpyxl.reader.excel.ExcelReader(file, read_only=True, data_only=True, keep_links=False)
    reader.archive = archive
    with warnings.catch_warnings(action="ignore"):  # of styles and drawings that it would not save again
        reader.read()
    return {sheet.title: partial(_xlsx_rows, sheet) for sheet in reader.wb.worksheets}


def _xlsx_rows(sheet: Any) -> Iterator[Row]:
    """It avoids `iter_rows`, which makes an empty cell or row for each one that is not stored."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    merged, not_computed = _survey(sheet)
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
    value = unescape(cell.value) if isinstance(cell.value, str) else cell.value  # `_x000D_` is "\r"
    return shown(value, cell.number_format)


def _survey(sheet: Any) -> tuple[dict[int, dict[int, int]], set[str]]:
    """Merged cells, and formulas without a result. Row by row, openpyxl shows both as empty cells."""
    from openpyxl.utils import range_boundaries

    merged: dict[int, dict[int, int]] = defaultdict(dict)
    not_computed = set()
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag == f"{_TAG}mergeCell":
                column, first_row, _, last_row = range_boundaries(element.attrib["ref"])
                merged[first_row][column - 1] = last_row
            elif element.tag == f"{_TAG}c" and element.find(f"{_TAG}f") is not None:
                if not element.findtext(f"{_TAG}v") and element.get("t") != "str":
                    not_computed.add(element.get("r", ""))
            elif element.tag == f"{_TAG}row":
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


# --- OpenDocument's .ods. Its XML holds each cell's text as it is shown, which the libraries for it drop.

MAX_COLUMNS = 1 << 14  # a spreadsheet's own limit
MAX_GROWTH = 10  # of a sheet's text over its XML, in which spaces, cells and rows are repeated by a count
OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"


def open_ods(archive: ZipFile) -> Sheets:
    names = dict.fromkeys(name for name, _ in _row_elements(archive))
    return {name: partial(_ods_rows, archive, name) for name in names}


def _row_elements(archive: ZipFile) -> Iterator[tuple[str, Element]]:
    """Each with the name of its sheet."""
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
    """Equal neighbours are stored once, with a count; so are the empty cells up to the sheet's edge."""
    cells: dict[int, Cell] = {}
    merged = {}
    column = 0
    for element in row:
        repeats = min(_count(element, f"{TABLE}number-columns-repeated"), MAX_COLUMNS - column)
        cell = (
            _ods_cell(element) if element.tag == f"{TABLE}table-cell" else ""
        )  # else a merged cell covers it
        if cell:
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
    if kind == "boolean":  # its text is in the user's language
        return element.get(f"{OFFICE}boolean-value", text).upper()
    value = element.get(f"{OFFICE}value")
    if value and (not text or text == value):  # a script wrote it, and may have spelt 1 as 1.0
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


# --- Excel and OpenDocument workbooks: which sheet is read, and its rows under their header.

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
