"""What a source's columns and answers hold. It is counted as the rows are read, and kept in the cache."""

import re
import unicodedata
import zlib
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from finetune.data.forms.examples import Example, flattened, read_example
from finetune.data.forms.rows import TEXT_OR_ANSWER
from finetune.data.forms.values import is_blank
from finetune.data.read.json_rows import parse_row
from finetune.data.read.records import AmbiguousRow, ReadOptions, text_of
from finetune.data.types import RowError, is_trained
from finetune.field_names import Columns, is_bookkeeping, meaning_of, unused_note

MAX_LABELS = 500
MAX_LABEL_CHARS = 80
MOST = 0.9  # the share of a column's values that decides its kind, so a few odd ones do not matter
MAX_VALUES = 4 * MAX_LABELS  # distinct values kept for each column
MAX_COLUMNS = 1000
# Where a label stands in a reply: it is the whole reply, or a string in the JSON of several columns.
WHOLE_REPLY = re.compile(r"(?P<key>)(?P<label>.+)", re.DOTALL)
JSON_MEMBER = re.compile(r'(?P<key>"(?:[^"\\]|\\.)*+": ")(?P<label>(?:[^"\\]|\\.)*+)')

Values = Counter[str]  # how many rows hold each value


def could_be_label(reply: str) -> bool:
    return len(reply) <= MAX_LABEL_CHARS and "\n" not in reply


def label_key(text: str) -> str:
    """The same for spellings that differ only in case, in spacing or in how an accent is encoded."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def are_few(replies: Values) -> bool:
    """Whether the replies repeat enough to be labels: few distinct ones, seen twice or more on average."""
    return len({label_key(reply) for reply in replies}) <= min(MAX_LABELS, replies.total() / 2)


def commonest_spellings(labels: Values) -> dict[str, str]:
    """Maps each `label_key` to the label's commonest spelling."""
    return {label_key(label): label for label, _ in reversed(labels.most_common())}


@lru_cache(maxsize=1)
def _by_key(spellings: tuple[str, ...]) -> dict[str, str]:
    """Maps each `label_key` to its spelling in `data.spellings`: the first, if several are listed."""
    return {label_key(spelling): spelling for spelling in reversed(spellings) if spelling}


@dataclass
class Survey:
    columns: dict[str, Values] = field(default_factory=dict)
    # Counts of the trained replies, under "". For JSON answers, counts of each key's values instead.
    answers: dict[str, Values] = field(default_factory=dict)
    present: Counter[str] = field(default_factory=Counter)  # for each field, the prompt rows that have it
    used: Counter[str] = field(default_factory=Counter)  # for each column, the rows that use it
    # For each column, the rows that leave it unused. A row where it only copies the used cells counts -1.
    unused: Counter[str] = field(default_factory=Counter)
    # Row counts, keyed by why a row's columns are ambiguous. The key "" counts the clear rows.
    doubts: Counter[str] = field(default_factory=Counter)
    systems: list[str] = field(default_factory=list)  # up to two distinct system prompts; "" for none

    @property
    def doubt(self) -> str:
        """Why most rows are ambiguous, or "". If only a minority are, they count as ordinary bad rows."""
        doubts = Counter({doubt: rows for doubt, rows in self.doubts.items() if doubt})
        return doubts.most_common(1)[0][0] if doubts.total() > self.doubts[""] else ""

    def read(self, value: Any, options: ReadOptions, notes: set[str]) -> Example:
        """Reads a record's value for training, counts its cells, and respells its labels."""
        row = parse_row(value)
        fields = flattened(row, options) if isinstance(row, dict) else {}
        cells = {name: cell for name, cell in fields.items() if not is_blank(cell)}
        try:
            example = read_example(row, options, notes)
        except RowError as error:
            is_ambiguous = isinstance(error, AmbiguousRow)
            self._count_cells(cells, opens_objects=is_ambiguous)
            self.doubts[error.cause] += is_ambiguous
            raise

        # Eval data may be plain text or conversations, so an unused field beside a text may be an answer.
        is_ambiguous = (
            not example.unworded
            and not options.has_prompts
            and options.setting == "eval_instruct_data"
            and "text" not in options.columns
            and any(unused_note(name) in notes and not is_bookkeeping(name) for name in cells)
        )
        self.doubts[TEXT_OR_ANSWER if is_ambiguous else ""] += 1
        if is_ambiguous or example.unworded:
            self._count_cells(cells)
            self._count_uses(cells, options.known_columns, notes)
        if len(example.answers) == 1:
            for reply in filter(is_trained, example.answers[0].messages):
                reply["content"] = self._respell(reply["content"], options, notes)
        if options.has_prompts and not options.needs_answer:  # the rewards may use any column
            notes.difference_update(map(unused_note, cells))
        return example

    def _respell(self, reply: str, options: ReadOptions, notes: set[str]) -> str:
        """Counts the reply's labels as they are written, and spells them as `data.spellings` does."""

        def respell(found: re.Match[str]) -> str:
            label = found["label"]
            _count(self.answers, found["key"], label)
            if not options.spellings or label in options.spellings or not could_be_label(label.strip()):
                return found[0]
            spelling = _by_key(options.spellings).get(label_key(label), label)
            if spelling != label:
                notes.add(f"the label `{label}` is read as `{spelling}`")
            return found["key"] + spelling

        return (JSON_MEMBER if options.wording.answers else WHOLE_REPLY).sub(respell, reply)

    def _count_cells(self, cells: dict[str, Any], prefix: str = "", opens_objects: bool = False) -> None:
        for name, cell in cells.items():
            if opens_objects and isinstance(cell, dict):
                self._count_cells(cell, f"{prefix}{name}.", opens_objects)
            else:
                _count(self.columns, f"{prefix}{name}", _text(cell))

    def _count_uses(self, cells: dict[str, Any], columns: Columns, notes: set[str]) -> None:
        unused = [name for name in cells if unused_note(name) in notes]
        texts = [name for name in cells if name not in unused and meaning_of(name, columns) != "images"]
        used = [name for name in texts if not isinstance(cells[name], list | dict)]
        self.used.update(texts)
        # A row with no prompt column is a conversation, whose extra fields are harmless.
        meanings = {meaning_of(name, columns) for name in used}
        has_only_images = len(texts) + len(unused) < len(cells) and meanings == {"completion"}
        if unused and (has_only_images or meanings & {"prompt", "input"}):
            for name in unused:
                text = _text(cells[name])
                is_copy = all(_text(cells[each]).strip() in text for each in used)  # like Alpaca's `text`
                self.unused[name] += -1 if is_copy else 1

    def note_system(self, *prompts: str) -> None:
        self.systems = list(dict.fromkeys([*self.systems, *prompts]))[:2]

    def add(self, other: dict[str, Any]) -> None:
        """Adds the fields of another survey, which may have been through JSON."""
        for group, tallies in (("columns", self.columns), ("answers", self.answers)):
            for name, values in other[group].items():
                has_room = len(tallies[name]) < MAX_VALUES if name in tallies else len(tallies) < MAX_COLUMNS
                if has_room:
                    tallies.setdefault(name, Counter()).update(values)
        for group in ("present", "used", "unused", "doubts"):
            getattr(self, group).update(other[group])
        self.note_system(*other["systems"])


def _count(tallies: dict[str, Values], name: str, text: str) -> None:
    """Counts `text` under `name`. A long text keeps its start, a hash, and its end (for a file's suffix)."""
    if len(text) > MAX_LABEL_CHARS:
        end = text.partition("?")[0][-8:]
        text = f"{text[:MAX_LABEL_CHARS]}\n{zlib.crc32(text.encode(errors='replace'))}{end}"
    tallies.setdefault(name, Counter())[text] += 1


def _text(cell: Any) -> str:
    if isinstance(cell, list | dict | bytes):
        return text_of(cell)
    return getattr(cell, "text", None) or str(cell)  # a JSON `Number` has its original text, such as 1.50
