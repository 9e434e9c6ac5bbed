"""What a file's first rows are, and which columns to train on if their names do not say."""

import json
import re
import shlex
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Any

from finetune.data.findings import printable
from finetune.data.forms.guesses import ANSWER_WORDS, PROMPT_WORDS
from finetune.data.forms.unclear import Columns
from finetune.data.forms.values import is_blank
from finetune.data.forms.wording import read_worded
from finetune.data.read.files import read_records
from finetune.data.read.json_values import parse_json
from finetune.data.read.paths import SourceSpec, open_input
from finetune.data.read.records import NoHeader, Rejected, suffix_of
from finetune.data.types import RowError
from finetune.errors import UserError
from finetune.field_names import BOOKKEEPING, Wording, fold

Row = dict[str, Any]
FIRST_ROWS = 1_000
MOST_LISTED = 30
ASKING = {*PROMPT_WORDS, "message", "body", "description", "review", "comment", "utterance", "request"}
ANSWERING = {*ANSWER_WORDS, "class", "intent", "sentiment", "topic", "tag", "type", "priority", "translation"}
DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d{4})([ T][\d:.+Z-]+)?")


def first_rows(spec: SourceSpec, columns: Columns) -> list[Row]:
    """None of a text file. Faults are left for the reading of the whole file, which names their lines."""
    rows: list[Any] = []
    path = spec.files[0]
    with open_input(path) as file:
        records = read_records(file, suffix_of(path), columns, "instruct_data", spec.encoding, spec.sheet)
        for _, value, _ in islice(records, FIRST_ROWS):
            if isinstance(value, NoHeader) and value.row and not columns:
                return first_rows(spec, {"prompt": next(iter(value.row))})  # one known name marks the header
            with suppress(RowError):
                rows.append(parse_json(value) if isinstance(value, str) else value)
    return [row for row in rows if isinstance(row, dict)]


def kind_of(rows: list[Row], columns: Columns, wording: Wording) -> str:
    """What most of them are read as: `chat`, `text` or `unread`."""
    kinds: Counter[str] = Counter()
    for row in rows:
        try:
            read, _ = read_worded(row, columns, "instruct_data", set(), wording)
            kinds["text" if isinstance(read, str) else "chat"] += 1
        except Rejected:
            kinds["chat"] += 1
        except RowError:
            kinds["unread"] += 1
    return max(kinds, key=kinds.__getitem__, default="unread")


def map_columns(name: str, rows: list[Row], given: Columns, has_prompt: bool) -> Columns:
    """The entries that `given` lacks. Empty if the rows are no plain table; raises if they are ambiguous."""
    cells: dict[str, list[Any]] = {}  # each column's filled ones
    for row in rows:
        for column, cell in row.items():
            if not is_blank(cell):
                cells.setdefault(column, []).append(cell)
    if len(cells) < 2 or any(isinstance(cell, list | dict) for each in cells.values() for cell in each):
        return {}
    if any(each.count(column) > 1 for column, each in cells.items()):
        raise UserError(f"{name} starts with a row of data. Add a header above it, such as `text,label`")

    taken = {fold(column) for column in given.values()}
    free = [each for each in cells if fold(each) not in taken and not _is_bookkeeping(each, cells[each])]
    missing = [] if has_prompt else ["prompt"]
    missing += [] if "completion" in given else ["completion"]
    if not missing or len(free) < len(missing):
        return {}
    free.sort(key=lambda column: _likeness_to_answer(column, cells[column]))
    if len(free) == len(missing):
        likeness = {_likeness_to_answer(column, cells[column]) for column in free}
        if len(likeness) == len(free):
            return dict(zip(missing, free, strict=True))
    raise UserError(printable(_ask_which(name, cells, free, missing)))


def _is_bookkeeping(column: str, cells: list[Any]) -> bool:
    """An id, a date, or the row's number."""
    if fold(column) in BOOKKEEPING or re.fullmatch(r".*_id|unnamed:.*|#|no\.?|row", fold(column)):
        return True
    is_named_a_date = re.search(r"created|updated|received|(^|_)(date|time|at)$", fold(column))
    return bool(is_named_a_date) and all(DATE.fullmatch(str(cell)) for cell in cells)


def _likeness_to_answer(column: str, cells: list[Any]) -> int:
    """Above 0 for an answer and below it for a prompt. Values that repeat are labels, whatever their name."""
    words = set(fold(column).split("_"))
    if len(words) > 1:
        words -= {"text", "a", "q"}  # in `label_text`, the other word tells
    repeats = len(cells) >= 4 and len(set(cells)) <= len(cells) / 2
    return bool(words & ANSWERING) - bool(words & ASKING) + repeats


def _ask_which(name: str, cells: dict[str, list[Any]], free: list[str], missing: list[str]) -> str:
    """`free` runs from the likeliest prompt to the likeliest answer."""
    lines = [f"{name} does not make clear which columns to train on. It has:"]
    for column, each in islice(cells.items(), MOST_LISTED):
        sample = json.dumps(each[0], ensure_ascii=False, default=str)[:60]
        lines.append(f"  {column[:24]:24}  {len(set(each)):>5,} different, such as {sample}")
    guess = {"prompt": free[0], "completion": free[-1]}
    flags = " ".join(f"--data.columns.{ours} {shlex.quote(guess[ours])}" for ours in missing)
    lines.append(f"Name them, as with: {flags}")
    if "prompt" in missing and len(free) > 2:
        template = shlex.quote(" ".join(f"{{{column}}}" for column in cells if column in free[:2]))
        lines.append(f"For a prompt of several columns, use --data.prompt_template {template}")
    return "\n".join(lines)
