"""What a source's columns and answers hold. It is counted as the rows are read, and kept in the cache."""

import json
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from finetune.data.labels import MAX_LABEL_CHARS, MAX_LABELS
from finetune.field_names import Columns, meaning_of, unused_note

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
