"""What a file's first rows are, and which columns to train on if their names do not say."""

import json
import re
import shlex
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Any

from finetune.data.findings import printable
from finetune.data.forms.guesses import ANSWER_WORDS, BAD_ANSWER, PROMPT_WORDS
from finetune.data.forms.unclear import Columns
from finetune.data.forms.values import is_blank
from finetune.data.forms.wording import read_worded
from finetune.data.read.files import read_records
from finetune.data.read.json_values import Number, parse_json
from finetune.data.read.paths import SourceSpec, open_input
from finetune.data.read.records import NoHeader, Rejected, suffix_of
from finetune.data.types import RowError
from finetune.errors import UserError
from finetune.field_names import BOOKKEEPING, Wording, fold, meaning_of

Row = dict[str, Any]
Cells = dict[str, list[str]]  # each column's filled ones
FIRST_ROWS = 1_000
MOST_LISTED = 30
ASKING = {*PROMPT_WORDS, "message", "body", "description", "review", "comment", "utterance", "request"}
ANSWERING = {*ANSWER_WORDS, "class", "intent", "sentiment", "topic", "tag", "type", "priority", "translation"}
PAIR_FLAGS = "--data.columns.chosen NAME --data.columns.rejected NAME"
DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d{4})([ T][\d:.+Z-]+)?")


def first_rows(spec: SourceSpec, columns: Columns) -> list[Row]:
    """None of a text file. Faults are left for the reading of the whole file, which names their lines."""
    rows: list[Any] = []
    path = spec.files[0]
    with open_input(path) as file:
        records = read_records(file, suffix_of(path), columns, "instruct_data", spec.encoding, spec.sheet)
        for _, value, _ in islice(records, 2 * FIRST_ROWS):  # some are notes, or bad
            if isinstance(value, NoHeader) and value.row and not columns:
                return first_rows(spec, {"prompt": next(iter(value.row))})  # one known name marks the header
            with suppress(RowError):
                rows.append(parse_json(value) if isinstance(value, str) else value)
    return [row for row in rows if isinstance(row, dict)][:FIRST_ROWS]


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
    cells = _cells_of(rows)
    missing = [] if has_prompt else ["prompt"]
    missing += [] if "completion" in given else ["completion"]
    is_whole_file = len(rows) < FIRST_ROWS
    if len(cells) < 2 or not missing:
        return {}
    if any(each.count(column) > 1 for column, each in cells.items()):
        raise UserError(f"{name} starts with a row of data. Add a header above it, such as `text,label`")

    taken = {fold(column) for column in given.values()}
    untaken = {column: each for column, each in cells.items() if fold(column) not in taken}
    free = _candidates(untaken, len(missing), is_whole_file)
    worse = [column for column in free if BAD_ANSWER.search(fold(column))]
    free = [column for column in free if column not in worse]
    if len(free) == len(missing) and not worse:
        likeness = {column: _likeness_to_answer(column, cells[column]) for column in free}
        if len(set(likeness.values())) == len(free):
            return dict(zip(missing, sorted(free, key=likeness.__getitem__), strict=True))
    raise _ask_which(name, cells, free, missing, worse)


def _candidates(cells: Cells, needed: int, is_whole_file: bool) -> list[str]:
    """The columns that could be the prompt or the answer."""
    constant = [column for column in cells if _is_constant(cells[column])]
    ids = [column for column in cells if column not in constant and _is_bookkeeping(column, cells[column])]
    free = [column for column in cells if column not in constant + ids]
    has_answer = any(map(_is_named_an_answer, free))
    is_short = len(free) < needed
    for column in ids:  # `category_id` may be the label
        if _repeats(cells[column]) and (is_short or (_is_named_an_answer(column) and not has_answer)):
            free.append(column)
    if not is_whole_file:  # it may be sorted by its label
        free += [column for column in constant if _is_named_an_answer(column) or not has_answer]
    return free


def require_likely_prompt(name: str, rows: list[Row], given: Columns) -> None:
    """In `user,message,response`, `user` has a prompt's name but holds none."""
    cells = _cells_of(rows)
    meanings = {column: meaning_of(column, given) for column in cells}
    prompts = [column for column in cells if meanings[column] in ("prompt", "input", "messages")]
    if "prompt" in given or not prompts or any(map(_has_sentences, map(cells.__getitem__, prompts))):
        return
    rivals = [each for each in cells if meanings[each] in (None, "text") and _has_sentences(cells[each])]
    rivals = [each for each in rivals if not (_is_named_an_answer(each) or BAD_ANSWER.search(fold(each)))]
    if rivals:
        raise _ask_which(name, cells, rivals, ["prompt"], [])


def _cells_of(rows: list[Row]) -> Cells:
    """Empty if any holds an object, such as a message."""
    cells: Cells = {}
    for row in rows:
        for column, cell in row.items():
            if any(isinstance(item, dict) for item in (cell if isinstance(cell, list) else [cell])):
                return {}
            if not is_blank(cell):
                cells.setdefault(column, []).append(cell.text if isinstance(cell, Number) else str(cell))
    return cells


def _is_constant(cells: list[str]) -> bool:
    return len(cells) >= 4 and len(set(cells)) == 1


def _repeats(cells: list[str]) -> bool:
    return len(cells) >= 4 and len(set(cells)) <= len(cells) / 2


def _has_sentences(cells: list[str]) -> bool:
    return not _repeats(cells) and sum(" " in cell for cell in cells) > len(cells) / 2


def _is_bookkeeping(column: str, cells: list[str]) -> bool:
    """An id, a date, or the row's number."""
    if fold(column) in BOOKKEEPING or re.fullmatch(r".*_id|unnamed:.*|#|(.*_)?n[or]\.?|row", fold(column)):
        return True
    is_named_a_date = re.search(r"created|updated|received|(^|_)(date|time|at)$", fold(column))
    return bool(is_named_a_date) and all(DATE.fullmatch(cell) for cell in cells)


def _words_of(column: str) -> set[str]:
    words = set(fold(column).split("_"))
    return words - {"text", "a", "q"} if len(words) > 1 else words  # in `label_text`, the other word tells


def _is_named_an_answer(column: str) -> bool:
    return bool(_words_of(column) & ANSWERING)


def _likeness_to_answer(column: str, cells: list[str]) -> int:
    """Above 0 for an answer and below it for a prompt. Values that repeat are labels, whatever their name."""
    return _is_named_an_answer(column) - bool(_words_of(column) & ASKING) + _repeats(cells)


def _ask_which(name: str, cells: Cells, free: list[str], missing: list[str], worse: list[str]) -> UserError:
    """`worse` are the columns whose names say that they hold bad answers."""
    lines = [f"{name} does not make clear which columns to train on. It has:"]
    for column, each in islice(cells.items(), MOST_LISTED):
        sample = json.dumps(each[0], ensure_ascii=False)[:60]
        lines.append(f"  {column[:24]:24}  {len(set(each)):>5,} different, such as {sample}")
    if len(free) < len(missing):
        lines.append("Add --data.columns.prompt NAME --data.columns.completion NAME,")
        lines.append("or --data.columns.text NAME to train on one column as plain text.")
        return UserError(printable("\n".join(lines)))

    likenesses = [_likeness_to_answer(column, cells[column]) for column in free]
    if "completion" in missing and len(free) > len(missing) and max(likenesses) <= 0 and not worse:
        # Nothing marks an answer, and a guess might name a column of bad ones.
        prompt_flag = "--data.columns.prompt NAME " if "prompt" in missing else ""
        lines.append(f"Add {prompt_flag}--data.columns.completion NAME,")
        lines.append(f"or for a better and a worse answer, {prompt_flag}{PAIR_FLAGS}.")
        lines.append("A prompt of several columns is written --data.prompt_template '{NAME} {NAME}'.")
        return UserError(printable("\n".join(lines)))

    # An answer is there in every row, and a prompt has the most text.
    likeliest = sorted(free, key=lambda each: len(cells[each]) * (2 + _likeness_to_answer(each, cells[each])))
    answers = likeliest[-1:] if "completion" in missing else []
    others = [column for column in free if column not in answers]
    others.sort(key=lambda column: -sum(map(len, set(cells[column]))))
    flags = [f"--data.columns.completion {shlex.quote(column)}" for column in answers]
    prompt = [f"--data.columns.prompt {shlex.quote(others[0])}"] if "prompt" in missing else []
    lines.append(f"Name them, as with: {' '.join(prompt + flags)}")
    if worse and answers:
        pair = (
            f"--data.columns.chosen {shlex.quote(answers[0])} --data.columns.rejected {shlex.quote(worse[0])}"
        )
        lines.append(f"To learn from the worse answers too, use {' '.join([*prompt, pair])}")
    texts = [column for column in cells if column in others[:2] and _has_sentences(cells[column])]
    if prompt and len(texts) > 1:
        template = shlex.quote(" ".join(f"{{{column}}}" for column in texts))
        several = " ".join(["--data.prompt_template", template, *flags])
        lines.append(f"For a prompt of several columns, use {several}")
    return UserError(printable("\n".join(lines)))
