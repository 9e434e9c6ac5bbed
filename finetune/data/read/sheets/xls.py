"""Excel's old .xls, by xlrd. It holds at most 65,536 rows."""

import io
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import IO, Any

from finetune.data.read.sheets.cells import SHOWS_ERROR, Cell, Row, Sheets, shown
from finetune.data.types import RowError
from finetune.errors import import_extra


def open_xls(file: IO[bytes]) -> Sheets:
    xlrd = import_extra("xlrd", "excel", "Reading an Excel workbook")
    book = xlrd.open_workbook(file_contents=file.read(), formatting_info=True, logfile=io.StringIO())
    return {sheet.name: partial(_rows, sheet) for sheet in book.sheets()}


def _rows(sheet: Any) -> Iterator[Row]:
    merged: dict[int, dict[int, int]] = {}
    for first_index, last_row, column, _ in sheet.merged_cells:
        merged.setdefault(first_index + 1, {})[column] = last_row
    for number, row in enumerate(sheet.get_rows(), 1):
        cells = {column: _cell(cell, sheet.book) for column, cell in enumerate(row)}
        yield Row(number, cells, merged.get(number, {}))


def _cell(cell: Any, book: Any) -> Cell:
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
