"""Excel's .xlsx and .xlsm, by openpyxl, which gives each cell's number format and reads row by row."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import IO, Any
from xml.etree.ElementTree import iterparse
from zipfile import ZipFile

from finetune.data.read.sheets.cells import NOT_COMPUTED, SHOWS_ERROR, Cell, Row, Sheets, shown
from finetune.data.read.sheets.limits import require_row_number, require_row_size
from finetune.data.types import RowError
from finetune.errors import import_extra

_TAG = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"


def open_xlsx(file: IO[bytes], archive: ZipFile) -> Sheets:
    openpyxl = import_extra("openpyxl", "excel", "Reading an Excel workbook")
    reader = openpyxl.reader.excel.ExcelReader(file, read_only=True, data_only=True, keep_links=False)
    reader.archive = archive
    with warnings.catch_warnings(action="ignore"):  # of styles and drawings that it would not save again
        reader.read()
    return {sheet.title: partial(_rows, sheet) for sheet in reader.wb.worksheets}


def _rows(sheet: Any) -> Iterator[Row]:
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
            cells = {cell["column"] - 1: _cell(ReadOnlyCell(sheet, **cell), not_computed) for cell in stored}
            yield Row(number, cells, merged.get(number, {}))


def _cell(cell: Any, not_computed: set[str]) -> Cell:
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
