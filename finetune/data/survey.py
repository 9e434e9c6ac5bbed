"""What a source's columns and answers hold, counted as it is tokenised."""

import json
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from finetune.field_names import Columns, meaning_of, unused_note

# --- Answers that are one of a small set of labels, and their spellings.

MAX_LABELS = 500
MAX_LABEL_CHARS = 80
MOST = 0.9  # a few odd answers do not change what the others are
# Where a label stands in a reply: it is the whole, or a text in the JSON of several columns.
WHOLE_REPLY = re.compile(r"(?P<key>)(?P<label>.+)", re.DOTALL)
JSON_MEMBER = re.compile(r'(?P<key>"(?:[^"\\]|\\.)*+": ")(?P<label>(?:[^"\\]|\\.)*+)')


def could_be_label(reply: str) -> bool:
    return len(reply) <= MAX_LABEL_CHARS and "\n" not in reply


def label_key(text: str) -> str:
    """The same for spellings that differ only in case, in spacing or in how an accent is encoded."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def are_few(replies: Counter[str]) -> bool:
    """Whether there are few enough different ones for labels: on average, each comes at least twice."""
    return len({label_key(reply) for reply in replies}) <= min(MAX_LABELS, replies.total() / 2)


def commonest_spellings(labels: Counter[str]) -> dict[str, str]:
    """By `label_key`."""
    spellings: dict[str, str] = {}
    for label, _ in labels.most_common():
        spellings.setdefault(label_key(label), label)
    return spellings


class Speller:
    """Gives a reply's labels the spelling that `data.spellings` lists."""

    def __init__(self, spellings: Sequence[str], is_json: bool) -> None:
        self.listed = set(spellings)
        self.by_key = {label_key(spelling): spelling for spelling in reversed(spellings)}
        self.places = JSON_MEMBER if is_json else WHOLE_REPLY

    def respell(self, reply: str, notes: set[str]) -> str:
        def spell(found: re.Match[str]) -> str:
            label = found["label"]
            if label in self.listed or not could_be_label(label.strip()):
                return found[0]
            spelling = self.by_key.get(label_key(label), label)
            if spelling != label:
                notes.add(f"the label `{label}` is read as `{spelling}`")
            return found["key"] + spelling

        return self.places.sub(spell, reply) if self.listed else reply


# --- What a source's columns and answers hold. It is counted as the rows are read, and kept in the cache.

MAX_VALUES = 4 * MAX_LABELS  # that are kept of one column
MAX_COLUMNS = 1000
Values = Counter[str]  # a long one is cut, and gets a line with its hash and its end


@dataclass
class Survey:
    columns: dict[str, Values] = field(default_factory=dict)
    answers: dict[str, Values] = field(default_factory=dict)  # the trained replies, or each key of their JSON
    used: Counter[str] = field(default_factory=Counter)  # rows, by column
    unused: Counter[str] = field(default_factory=Counter)  # rows of a table, less those in which it is a copy
    doubts: Counter[str] = field(default_factory=Counter)  # rows, by why they are ambiguous; "" if not
    systems: list[str] = field(default_factory=list)  # two of the conversations' system prompts; "" for none

    @property
    def doubt(self) -> str:
        """About most rows. Fewer ambiguous ones are only bad rows."""
        doubts = Counter({doubt: rows for doubt, rows in self.doubts.items() if doubt})
        return doubts.most_common(1)[0][0] if doubts.total() > self.doubts[""] else ""

    def count_cells(self, cells: dict[str, Any], prefix: str = "", opens_objects: bool = False) -> None:
        for name, cell in cells.items():
            if opens_objects and isinstance(cell, dict):
                self.count_cells(cell, f"{prefix}{name}.", opens_objects)
            else:
                count_value(self.columns, f"{prefix}{name}", _text(cell))

    def count_uses(self, cells: dict[str, Any], columns: Columns, notes: set[str]) -> None:
        """For a row that was read. `notes` say which of its fields were not."""
        unused = [name for name in cells if unused_note(name) in notes]
        used = [name for name in cells if name not in unused and not isinstance(cells[name], list | dict)]
        self.used.update(cells.keys() - unused)
        # Without a prompt of text, it is a conversation with extra fields.
        if unused and any(meaning_of(name, columns) in ("prompt", "input") for name in used):
            for name in unused:
                text = _text(cells[name])
                is_copy = all(_text(cells[each]).strip() in text for each in used)  # as Alpaca's `text` is
                self.unused[name] += -1 if is_copy else 1

    def note_system(self, *prompts: str) -> None:
        self.systems = list(dict.fromkeys([*self.systems, *prompts]))[:2]

    def add(self, other: dict[str, Any]) -> None:
        """Takes the fields of another survey, which may have been through JSON."""
        for group, tallies in (("columns", self.columns), ("answers", self.answers)):
            for name, values in other[group].items():
                if len(tallies.get(name, ())) < MAX_VALUES and (
                    name in tallies or len(tallies) < MAX_COLUMNS
                ):
                    tallies.setdefault(name, Counter()).update(values)
        for group in ("used", "unused", "doubts"):
            getattr(self, group).update(other[group])
        self.note_system(*other["systems"])


def count_value(tallies: dict[str, Values], name: str, text: str) -> None:
    if len(text) > MAX_LABEL_CHARS:
        text = f"{text[:MAX_LABEL_CHARS]}\n{zlib.crc32(text.encode(errors='replace'))}{text[-8:]}"
    tallies.setdefault(name, Counter())[text] += 1


def _text(cell: Any) -> str:
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return getattr(cell, "text", None) or str(cell)  # a number keeps its spelling
