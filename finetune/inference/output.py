"""The results of `generate` and `eval`: in the terminal, or in the new file that `--out` names."""

import csv
import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO

from finetune.args import TrainArgs
from finetune.console import printable, say
from finetune.data.forms.examples import read_examples
from finetune.data.read.cell_formats import Shown
from finetune.data.read.json_rows import Number
from finetune.data.read.records import ReadOptions
from finetune.data.read.workbooks import MAX_ROWS
from finetune.data.source import Source
from finetune.errors import UserError, import_extra, require
from finetune.field_names import Columns, fold, meaning_of
from finetune.files import whole_text_file
from finetune.ranks.group import fail_on_all_ranks, get_rank

logger = logging.getLogger(__name__)

# How a cell that a spreadsheet may run as a formula starts: = + - @ (also full-width), a tab or a newline.
FORMULA = re.compile(r"[\s\ufeff\u200b]*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\n]")
NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")
MAX_CELL_UNITS = 32_000  # UTF-16 code units. Excel spills a cell of over 32,767 into the next row
# Texts that a workbook shows unchanged if it holds them as a number (it keeps 15 digits), or as a date.
PLAIN_NUMBER = re.compile(r"(?!-[0.]*$)-?(?=[0-9.]{1,15}$)(0|[1-9][0-9]*)(\.[0-9]+)?")
ISO_DATE = re.compile(r"(19[1-9]|[2-9]\d\d)\d-\d\d-\d\d(T\d\d:\d\d:\d\d)?", re.ASCII)
NOT_IN_XML = {0xFFFE: r"\ufffe", 0xFFFF: r"\uffff"}
MAX_OWN_COLUMNS = 100  # a model may make up any number of JSON fields, and each would get a column
ASKING = ("prompt", "input", "text", "messages", "images")  # the kinds of column that show a prompt
Cells = dict[str, Any]  # one row's texts and numbers, by column name


def say_labelled(texts: Mapping[str, str]) -> None:
    for label, text in texts.items():
        say(f"{label.capitalize() + ':':10}" + text.strip().replace("\n", "\n" + " " * 10))
    say()


def wants_sheet(out: str) -> bool:
    """Whether `out` names a .csv or .xlsx file. Other tables are refused; any other name gets JSON."""
    suffix = Path(out).suffix.lower()
    is_other_table = suffix in (".xls", ".xlsm", ".ods", ".tsv", ".parquet")
    require(not is_other_table, "--out", f"cannot write {suffix}. Name a .csv, .xlsx or .json file")
    if _is_workbook(out):
        import_extra("openpyxl", "excel", "Writing .xlsx")
    return suffix in (".csv", ".xlsx")


def _is_workbook(out: str) -> bool:
    return Path(out).suffix.lower() == ".xlsx"


def require_room(out: str, rows: int) -> None:
    fits = rows < MAX_ROWS or not _is_workbook(out)
    require(fits, "--out", f"would have {rows:,} rows, more than a workbook holds. Name a .csv file")


def require_new_file(out: str) -> None:
    path = Path(out).expanduser()
    is_new = not os.path.lexists(path)
    require(is_new, "--out", f"is {out}, which exists. Nothing is overwritten: name another")
    is_writable = path.parent.is_dir() and os.access(path.parent, os.W_OK)
    require(is_writable, "--out", f"is {out}, whose folder is missing or read-only. Name another")


@contextmanager
def explaining_write_errors(out: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise UserError(f"Cannot write {out}: {cause}. Fix that, and run the same command") from error


def write_new_file(out: str, write: Callable[[TextIO], object]) -> None:
    """Calls `write` on rank 0, with a file that becomes `out` once it is whole."""
    with fail_on_all_ranks(), explaining_write_errors(out):
        if get_rank() == 0:
            with whole_text_file(Path(out).expanduser(), may_replace=False) as file:
                write(file)
    logger.info(f"Wrote {out}")


def input_cells(samples: list[tuple[Source, int]], folder: Path, args: TrainArgs) -> list[Cells]:
    """The cells of the row that each sample came from. The files' paths start from `folder`."""
    options = ReadOptions.for_run(args, "eval_instruct_data")
    cells = []
    for source in dict.fromkeys(source for source, _ in samples):
        numbers = [int(source.row_of(index)["number"]) for owner, index in samples if owner is source]
        fields = _fields_of_rows(source, numbers, folder, options)
        if not fields.keys() >= set(numbers):
            logger.warning(
                f"Rows of {source.name} share a line with a skipped row, so their columns stay empty"
            )
        cells += [cells_of(fields.get(number), args.data.column_names) for number in numbers]
    return cells


def _fields_of_rows(source: Source, numbers: list[int], folder: Path, options: ReadOptions) -> dict[int, Any]:
    """Rereads rows' fields, keyed by cached row number. Rows that share a line are matched in order."""
    places = source.cached.rows[["file", "line"]].tolist()
    on_line: dict[tuple[int, int], list[int]] = {places[number]: [] for number in numbers}
    for number, place in enumerate(places):
        if place in on_line:
            on_line[place].append(number)
    read = defaultdict(list)
    for file in {file for file, _ in on_line}:
        for line, example in read_examples(folder / source.files[file], options):
            if (file, line) in on_line:
                read[file, line].append(example.fields)
    matched = [place for place in on_line if len(on_line[place]) == len(read[place])]
    return {number: row for place in matched for number, row in zip(on_line[place], read[place], strict=True)}


def cells_of(row: Any, columns: Columns) -> Cells:
    """A row's fields as text. A list of messages in JSON is no column of a sheet, and is left out."""
    fields = row if isinstance(row, dict) else {}
    return {
        name: _text(cell)
        for name, cell in fields.items()
        if isinstance(cell, str) or meaning_of(name, columns) != "messages"
    }


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, Number):
        return cell.text
    if isinstance(cell, dict | list | bool):
        return json.dumps(cell, ensure_ascii=False, default=_text)
    if isinstance(cell, bytes):  # such as an image in a Parquet file
        return f"({len(cell):,} bytes)"
    return "" if cell is None else str(cell)


def write_sheet(out: str, inputs: list[Cells], results: list[Cells], columns: Columns, word: str) -> None:
    """Writes each input row, and after it our results. Their `prompt` is left out if the inputs show it.

    If an input column has the name of one of ours, all of ours get `word` in front. That keeps `answer`
    and `finish` a pair, by which training knows an answer that was cut off.
    """
    fullest = max(inputs, key=len)  # gives the columns' order, as other rows may lack some
    theirs = list(dict.fromkeys(chain(fullest, *inputs)))
    uses = Counter(chain(*results))
    commonest = dict(uses.most_common(MAX_OWN_COLUMNS))
    ours = [name for name in uses if name in commonest]
    asking = {name for name in theirs if meaning_of(name, columns) in ASKING}
    if all(asking & cells.keys() for cells in inputs):
        ours.remove("prompt")

    taken = set(map(fold, theirs))
    prefixes = chain(["", f"{word}_"], (f"{word}{number}_" for number in count(2)))
    prefix = next(each for each in prefixes if taken.isdisjoint(fold(each + name) for name in ours))
    if prefix:
        logger.info(f"The new columns start with `{prefix}`, as the input has one of their names")
    header = theirs + [prefix + name for name in ours]
    rows = (
        [*map(cells.get, theirs), *map(result.get, ours)]
        for cells, result in zip(inputs, results, strict=True)
    )
    write_new_file(out, partial(_write_workbook if _is_workbook(out) else _write_csv, chain([header], rows)))


def _write_csv(rows: Iterable[list[Any]], file: TextIO) -> None:
    def escaped(value: Any) -> str:
        text = _fitted(_text(value))
        return f"'{text}" if FORMULA.match(text) and not NEGATIVE_NUMBER.fullmatch(text) else text

    file.write("\ufeff")  # Excel needs the byte-order mark to read UTF-8
    writer = csv.writer(file, quoting=csv.QUOTE_ALL)  # some programs also split at a bare ; or tab
    writer.writerows(map(escaped, row) for row in rows)


def _write_workbook(rows: Iterable[list[Any]], file: TextIO) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    def as_cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        typed, number_format = _typed(value)
        cell = WriteOnlyCell(sheet, typed)
        cell.number_format = number_format
        if isinstance(typed, str):
            cell.data_type = "s"  # or "=1+1" would be a formula, and "#N/A" an error
        return cell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Answers")
    sheet.freeze_panes = "A2"
    for row in rows:
        sheet.append(list(map(as_cell, row)))
    book.save(file.buffer)


def _typed(text: str) -> tuple[Any, str]:
    """A workbook's value and number format that show exactly `text`."""
    if isinstance(text, Shown):
        return (_fitted(text) if isinstance(text.value, str) else text.value), text.number_format or "General"
    if PLAIN_NUMBER.fullmatch(text):
        return float(text), "0" + re.sub("[0-9]", "0", text.lstrip("-0123456789"))
    if ISO_DATE.fullmatch(text):
        with suppress(ValueError):  # no such day
            return datetime.fromisoformat(text), "yyyy-mm-dd hh:mm:ss" if "T" in text else "yyyy-mm-dd"
    return _fitted(text) or None, "@"  # that format keeps it text when it is edited


def _fitted(text: str) -> str:
    """The text as a spreadsheet's cell can hold it: with control codes escaped, and cut if it is too long."""
    text = printable(text.replace("\r\n", "\n")).translate(NOT_IN_XML)
    units = text.encode("utf-16-le")
    if len(units) <= 2 * MAX_CELL_UNITS:
        return text
    return units[: 2 * MAX_CELL_UNITS].decode("utf-16-le", "ignore") + " ..."
