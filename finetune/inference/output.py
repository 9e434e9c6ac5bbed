"""The results of `generate` and `eval`: in the terminal, or in the new file that `--out` names."""

import csv
import io
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from finetune.args import TrainArgs
from finetune.console import printable, say
from finetune.data.forms.examples import read_examples
from finetune.data.read.json_rows import Number
from finetune.data.read.records import ReadOptions
from finetune.data.source import Source
from finetune.errors import UserError, require
from finetune.field_names import meaning_of
from finetune.files import whole_text_file
from finetune.ranks.group import fail_on_all_ranks, get_rank

logger = logging.getLogger(__name__)

# How a cell that a spreadsheet may run as a formula starts: = + - @ (also full-width), a tab or a newline.
FORMULA = re.compile(r"[\s\ufeff\u200b]*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\n]")
NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")
MAX_CELL_UNITS = 32_000  # UTF-16 code units. Excel spills a cell of over 32,767 into the next row
Cells = dict[str, str]  # one row's texts, by column name


def say_labelled(texts: Mapping[str, str]) -> None:
    for label, text in texts.items():
        say(f"{label.capitalize() + ':':10}" + text.strip().replace("\n", "\n" + " " * 10))
    say()


def wants_csv(out: str) -> bool:
    """Whether `out` names a CSV file. Other table formats are refused; any other name gets JSON."""
    suffix = Path(out).suffix.lower()
    is_other_table = suffix in (".xlsx", ".xls", ".ods", ".tsv", ".parquet")
    require(not is_other_table, "--out", f"cannot write {suffix}. Name a .csv file, or a .json one")
    return suffix == ".csv"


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


def write_new_file(out: str, text: str) -> None:
    with fail_on_all_ranks(), explaining_write_errors(out):
        if get_rank() == 0:
            with whole_text_file(Path(out).expanduser(), may_replace=False) as file:
                file.write(text)
    logger.info(f"Wrote {out}")


def input_cells(samples: list[tuple[Source, int]], folder: Path, args: TrainArgs) -> list[Cells]:
    """The cells of the row that each sample came from. The files' paths start from `folder`."""
    options = ReadOptions.of(args.data, "eval_instruct_data", has_pairs=bool(args.preference.loss))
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


def cells_of(row: Any, columns: dict[str, str]) -> Cells:
    fields = row if isinstance(row, dict) else {}
    return {name: _text(cell) for name, cell in fields.items() if meaning_of(name, columns) != "messages"}


def _text(cell: Any) -> str:
    if isinstance(cell, Number):
        return cell.text
    if isinstance(cell, dict | list | bool):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if cell is None else str(cell)


def as_csv(inputs: list[Cells], results: list[Cells]) -> str:
    """CSV text with each result beside its input row. Omits input columns that repeat prompt or expected."""

    def column(rows: list[Cells], name: str) -> list[str]:
        return [cells.get(name, "").strip() for cells in rows]

    repeats = [column(results, name) for name in ("prompt", "expected") if name in results[0]]
    header: dict[str, str] = {}  # from each CSV heading to the input column that it shows
    for name in dict.fromkeys(name for cells in inputs for name in cells):
        title = name
        while title in results[0] or title in header:
            title = f"input {title}"
        if column(inputs, name) not in repeats:
            header[title] = name

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)  # some programs also split at a bare ; or tab
    writer.writerow(map(_as_plain_text, [*header, *results[0]]))
    for cells, result in zip(inputs, results, strict=True):
        kept = [cells.get(name, "") for name in header.values()]
        writer.writerow(map(_as_plain_text, [*kept, *result.values()]))
    return "\ufeff" + text.getvalue()  # Excel needs the byte-order mark to read UTF-8


def _as_plain_text(cell: str) -> str:
    """Makes a cell safe for spreadsheets: truncates it, and escapes a formula with a leading apostrophe."""
    cell = printable(cell.replace("\r\n", "\n"))
    units = cell.encode("utf-16-le")
    if len(units) > 2 * MAX_CELL_UNITS:
        cell = units[: 2 * MAX_CELL_UNITS].decode("utf-16-le", "ignore") + " ..."
    is_formula = FORMULA.match(cell) and not NEGATIVE_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
