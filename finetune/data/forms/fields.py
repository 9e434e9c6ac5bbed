"""A row's fields by what they mean."""

from typing import Any

from finetune.data.forms.values import is_blank
from finetune.data.read.records import AmbiguousRow
from finetune.data.types import RowError
from finetune.field_names import PAIR_SIDE, fold, list_names, mapping_note, meaning_of

NOT_JSON = "The messages are text, but not JSON. Write them as a JSON list (in pandas, with json.dumps)."


class Fields:
    """It remembers which were never taken, to tell the user."""

    def __init__(self, row: dict[str, Any], columns: dict[str, str], notes: set[str]) -> None:
        self.row = row
        self.columns = columns
        self.notes = notes
        self.unused = {name for name, value in row.items() if not is_blank(value)}
        self.names: dict[str, list[str]] = {}  # a meaning: the row's names that have it
        for name in row:
            meaning = meaning_of(name, columns)
            if meaning:
                self.names.setdefault(meaning, []).append(name)
        self.mapped = set()  # the meanings whose field `data.columns` names
        for meaning, names in self.names.items():
            chosen = [name for name in names if fold(name) == fold(columns.get(meaning, ""))]
            if chosen:
                self.names[meaning] = chosen
                self.mapped.add(meaning)
        self.answer_is_named = "completion" in self.mapped or PAIR_SIDE in row
        if PAIR_SIDE in row:  # any other answer is a third one; reasoning and a label may be a judge's
            self.names["completion"] = [PAIR_SIDE]
            for meaning in {"reasoning", "label"} - self.mapped:
                self.names.pop(meaning, None)

    def has(self, meaning: str) -> bool:
        return any(not is_blank(self.row[name]) for name in self.names.get(meaning, ()))

    def take(self, meaning: str) -> Any:
        """None if the field is missing or blank."""
        if meaning in self.mapped:
            self.notes.add(mapping_note(meaning, self.columns[meaning]))
        names = [name for name in self.names.get(meaning, ()) if not is_blank(self.row[name])]
        if any(self.row[name] != self.row[names[0]] for name in names[1:]):
            raise AmbiguousRow(
                f"Both `{names[0]}` and `{names[-1]}` could be the {meaning}. Name one in `data.columns`."
            )
        self.unused.difference_update(names)
        return self.row[names[0]] if names else None

    @property
    def is_pair(self) -> bool:
        """Whether there are fields for a prompt and for its answer, filled or not."""
        return "completion" in self.names and ("prompt" in self.names or "input" in self.names)

    def unknown_form(self) -> RowError:
        seen = list_names(self.row)
        if any(fold(name) in ("input_ids", "token_ids", "tokens_ids") for name in self.row):
            cause = "The row holds token ids, which are not read. Give the text that they were made from."
            return RowError(cause, seen)
        lacks = "no `messages`, no `prompt` with a `completion`, and no `text`"
        if PAIR_SIDE in self.row:
            lacks = "no prompt, and its answers are not whole conversations"
        return AmbiguousRow(f"The row has {lacks}. Name its fields in `data.columns`.", seen)
