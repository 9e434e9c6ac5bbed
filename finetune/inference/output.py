"""Where results go: the terminal, or the file that `--out` names."""

import csv
import io
import json
import logging
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from finetune.args import DataArgs, require
from finetune.data.findings import printable
from finetune.data.read.json_rows import Number, parse_json
from finetune.data.read.records import suffix_of
from finetune.data.read.sources import open_input, read_records
from finetune.data.source import Source, starts_of
from finetune.data.types import RowError
from finetune.errors import UserError
from finetune.field_names import meaning_of
from finetune.files import whole_text_file
from finetune.inference.replies import without_empty_thoughts
from finetune.ranks.group import fail_on_all_ranks, get_rank

logger = logging.getLogger(__name__)

# --- Results on standard output and all else on standard error, from one rank.


def log_to_stderr() -> None:
    """Standard output is for results alone."""
    logger = logging.getLogger("finetune")
    if not logger.hasHandlers():  # a caller who set logging up keeps their own handlers
        logging.basicConfig(format="%(message)s")
    if get_rank() > 0:
        logger.setLevel(logging.ERROR)
    elif logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


def say(text: str, end: str = "\n") -> None:
    """From one rank, and with nothing that a terminal would obey or could not print."""
    if get_rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def say_labelled(texts: Mapping[str, str]) -> None:
    for label, text in texts.items():
        say(f"{label.capitalize() + ':':10}" + text.strip().replace("\n", "\n" + " " * 10))
    say("")


class GrowingText:
    """Prints only what was added since the last call."""

    def __init__(self) -> None:
        self.shown = 0

    def show(self, text: str, is_whole: bool) -> None:
        text = text + "\n" if is_whole else text.rstrip("\ufffd")  # a character may span tokens
        say(text[self.shown :], end="")
        self.shown = max(self.shown, len(text))


# --- The file that `--out` names. It is checked before the work starts, and never overwrites another.


def require_new_file(out: str) -> None:
    path = Path(out).expanduser()
    require(
        not os.path.lexists(path), "--out", f"is {out}, which exists. Nothing is overwritten: name another"
    )
    writable = path.parent.is_dir() and os.access(path.parent, os.W_OK)
    require(writable, "--out", f"is {out}, whose folder is missing or read-only. Name another")


def wants_csv(out: str) -> bool:
    """Any other name gets JSON, unless it promises another kind of table."""
    suffix = Path(out).suffix.lower()
    is_other_table = suffix in (".xlsx", ".xls", ".ods", ".tsv", ".parquet")
    require(not is_other_table, "--out", f"cannot write {suffix}. Name a .csv file, or a .json one")
    return suffix == ".csv"


@contextmanager
def explaining_write_errors(out: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise UserError(f"Cannot write {out}: {cause}. Mend that, and run the same command") from error


def write_new_file(out: str, text: str) -> None:
    with fail_on_all_ranks(), explaining_write_errors(out):
        if get_rank() == 0:
            with whole_text_file(Path(out).expanduser(), may_replace=False) as file:
                file.write(text)
    logger.info(f"Wrote {out}")


# --- `--out FILE.csv`. Each answer stands beside the columns of the row that it came from.

FORMULA = re.compile(r"[\s\ufeff\u200b]*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\n]")  # also in full width
NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")
MAX_CELL_UNITS = 32_000  # of UTF-16. Excel spills a cell of more than 32,767 into the next row
Cells = dict[str, str]  # by column


def input_rows(source: Source, samples: list[int], folder: Path, data: DataArgs) -> list[Cells]:
    """The cells of the row that each of these samples came from. Its files' paths start from `folder`."""
    cached = source.cached
    first_samples = starts_of(cached.rows["samples"])[:-1]
    first_tokens = starts_of(cached.samples["length"])[first_samples]  # [cached rows]
    offsets = [source.token_offset(sample) for sample in samples]
    numbers = (np.searchsorted(first_tokens, offsets, side="right") - 1).tolist()
    places = cached.rows[["file", "line"]].tolist()

    # A JSON list may have many rows on one line. They are told apart by their order.
    good_rows: dict[tuple[int, int], list[int]] = {places[number]: [] for number in numbers}
    for number, place in enumerate(places):
        if place in good_rows:
            good_rows[place].append(number)
    values = defaultdict(list)
    columns = data.known_columns
    for index in {file for file, _ in good_rows}:
        path = folder / source.files[index]
        with open_input(path) as file:
            options = (columns, "eval_instruct_data", data.encoding, data.sheet)
            for line, value, _ in read_records(file, suffix_of(path), *options):
                if (index, line) in good_rows and isinstance(value, str | dict):
                    values[index, line].append(value)
    found: dict[int, str | dict[str, Any]] = {}
    for place, on_line in good_rows.items():
        if len(on_line) == len(values[place]):
            found |= dict(zip(on_line, values[place], strict=True))
    if not found.keys() >= set(numbers):
        logger.warning(f"Rows of {source.name} share a line with a skipped row, so their columns stay empty")
    return [cells_of(found.get(number, {}), data.column_names) for number in numbers]


def cells_of(value: Any, columns: dict[str, str]) -> Cells:
    """Of a row, or of its JSON."""
    try:
        row = parse_json(value) if isinstance(value, str) else value
    except RowError:
        return {}
    if not isinstance(row, dict):
        return {}
    return {name: _text(cell) for name, cell in row.items() if meaning_of(name, columns) != "messages"}


def _text(cell: Any) -> str:
    if isinstance(cell, Number):
        return cell.text
    if isinstance(cell, dict | list | bool):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if cell is None else str(cell)


def as_csv(replies: list[dict[str, Any]]) -> str:
    """Of `eval`'s replies, which have their `input`."""
    return _beside([reply["input"] for reply in replies], [_marked_cells(reply) for reply in replies])


def generated_as_csv(records: list[dict[str, Any]], inputs: list[Cells]) -> str:
    """Of `generate`'s records. An answer holds its tool calls as the model wrote them."""
    return _beside(inputs, [_answer_cells(record) for record in records])


def _beside(inputs: list[Cells], ours: list[Cells]) -> str:
    names = dict.fromkeys(name for cells in inputs for name in cells)
    kept = [name for name in names if not _is_repeated(name, inputs, ours)]
    header: list[str] = []
    for name in kept:
        while name in ours[0] or name in header:
            name = f"input {name}"
        header.append(name)

    rows = [[*header, *ours[0]]]
    for theirs, cells in zip(inputs, ours, strict=True):
        rows.append([*(theirs.get(name, "") for name in kept), *cells.values()])
    return _table(rows)


def _table(rows: list[list[str]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)  # some programs also split at a bare ; or tab
    writer.writerows(map(_harmless, row) for row in rows)
    return "\ufeff" + text.getvalue()  # Excel needs the byte-order mark to read UTF-8


def _answer_cells(record: dict[str, Any]) -> Cells:
    cells: Cells = {key: str(record[key]) for key in ("source", "line", "prompt") if key in record}
    for fields, prefix in ((record, ""), (record.get("base"), "base_")):
        if fields:
            cells[f"{prefix}answer"] = without_empty_thoughts(fields["answer"])
            cells[f"{prefix}finish"] = fields["finish"]
    return cells


def _marked_cells(reply: dict[str, Any]) -> Cells:
    cells = {"prompt": reply["prompt"], "expected": without_empty_thoughts(reply["expected"])}
    for model, prefix in (("tuned", ""), ("base", "base_")):
        if model in reply:
            cells[f"{prefix}answer"] = without_empty_thoughts(reply[model]["answer"])
            cells[f"{prefix}right"] = "false" if reply[model]["mistake"] else "true"
            cells[f"{prefix}mistake"] = reply[model]["mistake"]
    return cells | {"source": reply["source"], "line": str(reply["line"])}


def _is_repeated(name: str, inputs: list[Cells], ours: list[Cells]) -> bool:
    """Whether the input's column holds just the prompts, or just the expected answers."""
    column = [cells.get(name, "").strip() for cells in inputs]
    keys = ours[0].keys() & {"prompt", "expected"}
    return any(column == [cells[key].strip() for cells in ours] for key in keys)


def _harmless(cell: str) -> str:
    """After an apostrophe, a spreadsheet takes what would be a formula for text."""
    cell = printable(cell.replace("\r\n", "\n"))
    units = cell.encode("utf-16-le")
    if len(units) > 2 * MAX_CELL_UNITS:
        cell = units[: 2 * MAX_CELL_UNITS].decode("utf-16-le", "ignore") + " ..."
    is_formula = FORMULA.match(cell) and not NEGATIVE_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
