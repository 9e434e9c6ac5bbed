"""OpenDocument's .ods. Its XML holds each cell's text as it is shown, which the libraries for it drop."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import partial
from xml.etree.ElementTree import Element, iterparse
from zipfile import ZipFile

from finetune.data.read.records import FileError
from finetune.data.read.sheets.cells import NOT_COMPUTED, SHOWS_ERROR, Cell, Row, Sheets, iso_form, shown
from finetune.data.read.sheets.limits import MAX_ROW_SIZE, require_row_number, require_row_size
from finetune.data.types import RowError

MAX_COLUMNS = 1 << 14  # a spreadsheet's own limit
MAX_GROWTH = 10  # of a sheet's text over its XML, in which spaces, cells and rows are repeated by a count
OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"


def open_ods(archive: ZipFile) -> Sheets:
    names = dict.fromkeys(name for name, _ in _row_elements(archive))
    return {name: partial(_rows, archive, name) for name in names}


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


def _rows(archive: ZipFile, sheet: str) -> Iterator[Row]:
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
        cell = _cell(element) if element.tag == f"{TABLE}table-cell" else ""  # else a merged cell covers it
        if cell:
            cells |= dict.fromkeys(range(column, column + repeats), cell)
            merged[column] = number + _count(element, f"{TABLE}number-rows-spanned") - 1
        column += repeats
    return cells, merged


def _cell(element: Element) -> Cell:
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
